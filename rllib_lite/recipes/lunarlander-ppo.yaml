# PPO on LunarLander. Needs the box2d extra.
iterations: 244
env:
  id: LunarLander-v3
rollout:
  envs: 32
  steps: 128
model:
  normalize_observations: true
algorithm:
  gamma: 0.999
  gae_lambda: 0.98
  epochs: 4
  minibatch_size: 256
  learning_rate: 1e-3
  learning_rate_schedule: linear
  entropy_coef: 0.01
  normalize_rewards: true
  center_rewards: false
evaluation:
  every: 40
