# IQL on Pendulum. Set offline.data to a run's folder, or to your logs.
iterations: 40
env:
  id: Pendulum-v1
offline:
  data: runs/pendulum
model:
  normalize_observations: false
algorithm:
  type: iql
  learning_rate: 1e-3
  gamma: 0.97
  tau: 0.02
  normalize_rewards: false
