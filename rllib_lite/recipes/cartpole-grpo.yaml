# GRPO on CartPole: no critic, groups of whole episodes, and a filter between them.
iterations: 38
env:
  id: CartPole-v1
rollout:
  mode: groups
  envs: 128
  groups: 16
  group_size: 8
filter:
  metric: reward_variance
  ratio: 0.75
  include_zero: false
model:
  normalize_observations: false
algorithm:
  estimator: grpo
  epochs: 2
  minibatch_size: 2048
  learning_rate: 1e-3
  loss_average: episode
  learning_rate_schedule: constant
evaluation:
  every: 5
