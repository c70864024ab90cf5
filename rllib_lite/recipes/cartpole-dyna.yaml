# Learns a model of CartPole from random play, and leaves the policy as it is.
iterations: 30
env:
  id: CartPole-v1
rollout:
  envs: 8
  steps: 125
model:
  normalize_observations: false
dynamics:
  train_policy_on: nothing
  max_epochs: 5
algorithm:
  learning_rate: 3e-4
  learning_rate_schedule: constant
  epochs: 4
  minibatch_size: 256
  gamma: 0.99
  gae_lambda: 0.95
  normalize_rewards: false
evaluation:
  every: null
