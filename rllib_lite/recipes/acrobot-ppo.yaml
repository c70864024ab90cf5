# PPO on Acrobot, with normalised observations and rewards.
iterations: 122
env:
  id: Acrobot-v1
rollout:
  envs: 32
  steps: 128
model:
  normalize_observations: true
algorithm:
  gae_lambda: 0.94
  epochs: 4
  minibatch_size: 256
  learning_rate: 1e-3
  learning_rate_schedule: linear
  normalize_rewards: true
  gamma: 0.99
  center_rewards: false
evaluation:
  every: 20
