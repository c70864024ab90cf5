# Learns a model of CartPole from random play, and leaves the policy as it is.
iterations: 30
env:
  id: CartPole-v1
rollout:
  envs: 8
  steps: 125
dynamics:
  train_policy_on: nothing
  max_epochs: 5
evaluation:
  every: null
