# DQN on CartPole.
iterations: 195
env:
  id: CartPole-v1
rollout:
  steps: 256
algorithm:
  type: dqn
  learning_rate: 1e-3
  epsilon: 0.04
  epsilon_steps: 8000
  gamma: 0.99
  n_step: 3
evaluation:
  episodes: 20
