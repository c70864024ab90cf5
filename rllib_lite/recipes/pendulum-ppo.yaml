# PPO on Pendulum, with continuous actions.
iterations: 97
env:
  id: Pendulum-v1
rollout:
  envs: 16
  steps: 64
model:
  normalize_observations: true
algorithm:
  gamma: 0.95
  gae_lambda: 0.9
  epochs: 10
  minibatch_size: 128
  learning_rate: 2e-3
  learning_rate_schedule: linear
  normalize_rewards: true
