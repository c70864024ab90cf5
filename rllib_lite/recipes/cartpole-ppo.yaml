# PPO on CartPole, the smallest complete example.
iterations: 97
env:
  id: CartPole-v1
rollout:
  envs: 16
  steps: 64
model:
  normalize_observations: false
algorithm:
  gamma: 0.98
  gae_lambda: 0.8
  epochs: 10
  minibatch_size: 256
  learning_rate: 1e-3
  learning_rate_schedule: linear
  clip_schedule: linear
  normalize_rewards: false
