# SAC on Pendulum: a fifth of the steps that PPO needs.
iterations: 312
env:
  id: Pendulum-v1
model:
  normalize_observations: false
algorithm:
  type: sac
  learning_rate: 1e-3
  normalize_rewards: false
evaluation:
  every: 24
