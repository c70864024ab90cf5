# DQN on CartPole. Its score swings, so take the best checkpoint: evaluate --best.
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
evaluation:
  episodes: 20
