# SAC on Pendulum: a fifth of the steps that PPO needs.
iterations: 312
env:
  id: Pendulum-v1
algorithm:
  type: sac
  learning_rate: 1e-3
evaluation:
  every: 24
