iterations: 2
env: {id: "shop:Shop", kwargs: {prices: prices.txt}}
model: {hidden: [8]}
rollout: {envs: 2, steps: 8, workers: 0}
learner: {workers: 0}
evaluation: {every: 1, episodes: 2, final_episodes: 4}
