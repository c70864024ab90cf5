# PPO on Taxi, taking only the actions that its mask allows.
iterations: 150
env:
  id: Taxi-v4
  action_mask: true
rollout:
  envs: 16
  steps: 128
model:
  normalize_observations: false
algorithm:
  learning_rate: 3e-3
  learning_rate_schedule: linear
  entropy_coef: 0.02
  normalize_rewards: true
  epochs: 4
  minibatch_size: 256
  gamma: 0.99
  gae_lambda: 0.95
  center_rewards: false
evaluation:
  every: 25
