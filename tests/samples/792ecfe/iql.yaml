iterations: 4
env: {id: "shop:Shop"}
offline: {data: runs/extended}
model: {hidden: [8]}
algorithm: {type: iql, critic_hidden: [8], updates: 4, minibatch_size: 8}
rollout: {envs: 2, steps: 8, workers: 0}
learner: {workers: 0}
evaluation: {every: 1, episodes: 2, final_episodes: 4}
