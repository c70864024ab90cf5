iterations: 4
env: {id: "shop:Shop"}
model: {hidden: [8]}
algorithm: {type: sac, critic_hidden: [8], learning_starts: 8, minibatch_size: 8}
rollout: {envs: 2, steps: 8, workers: 0}
learner: {workers: 0}
evaluation: {every: 1, episodes: 2, final_episodes: 4}
