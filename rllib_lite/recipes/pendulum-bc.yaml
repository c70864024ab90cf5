# Behaviour cloning on Pendulum. Set offline.data to a run's folder, or to your logs.
iterations: 40
env:
  id: Pendulum-v1
offline:
  data: runs/pendulum
model:
  normalize_observations: false
algorithm:
  type: bc
  learning_rate: 1e-3
