# PPO on 64 CartPoles at once: the workload of the speed benchmark.
iterations: 50
env:
  id: CartPole-v1
rollout:
  envs: 64
  steps: 128
model:
  normalize_observations: false
algorithm:
  epochs: 4
  minibatch_size: 2048
  learning_rate: 2e-3
  learning_rate_schedule: constant
  gamma: 0.99
  gae_lambda: 0.95
  normalize_rewards: false
evaluation:
  every: null
