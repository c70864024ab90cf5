# A2C, from a2c.py, on CartPole.
iterations: 200
env:
  id: CartPole-v1
rollout:
  envs: 16
  steps: 64
algorithm:
  type: a2c:A2C
  learning_rate: 2e-3
evaluation:
  every: 50
