# PPO on 64 CartPoles at once: the workload of the speed benchmark.
iterations: 50
env:
  id: CartPole-v1
rollout:
  envs: 64
  steps: 128
algorithm:
  epochs: 4
  minibatch_size: 2048
  learning_rate: 2e-3
evaluation:
  every: null
