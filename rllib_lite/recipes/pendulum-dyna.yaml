# DYNA on Pendulum: PPO learns in a learned model, from 10,000 real steps.
iterations: 100
env:
  id: Pendulum-v1
rollout:
  envs: 5
  steps: 20
model:
  normalize_observations: true
dynamics:
  rollouts: 400
  horizon: 15
  max_epochs: 10
algorithm:
  gamma: 0.97
  gae_lambda: 0.9
  epochs: 5
  minibatch_size: 300
  learning_rate: 2e-3
  learning_rate_schedule: linear
  normalize_rewards: true
  center_rewards: false
