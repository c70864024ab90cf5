iterations: 312
env:
  id: Pendulum-v1
model:
  normalize_observations: false
algorithm:
  type: td3:TD3
  learning_rate: 1e-3
  learning_starts: 1000
evaluation:
  every: 24
