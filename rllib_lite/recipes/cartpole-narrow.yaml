# PPO on 8 CartPoles with many small updates: the narrow workload of the speed benchmark.
iterations: 390
env:
  id: CartPole-v1
rollout:
  envs: 8
  steps: 32
model:
  normalize_observations: false
algorithm:
  gamma: 0.98
  gae_lambda: 0.8
  epochs: 20
  minibatch_size: 256
  learning_rate: 1e-3
  learning_rate_schedule: linear
  clip_schedule: linear
  normalize_rewards: false
evaluation:
  every: null
