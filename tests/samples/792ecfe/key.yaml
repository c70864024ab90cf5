iterations: 4
env: {id: "shop:Shop", kwargs: {choices: 3, api_key: sample-key-of-the-env}}
model: {id: "shop:Model", kwargs: {password: sample-key-of-the-model}}
rollout: {envs: 2, steps: 8, workers: 0}
learner: {workers: 0}
evaluation: {every: 1, episodes: 2, final_episodes: 4}
