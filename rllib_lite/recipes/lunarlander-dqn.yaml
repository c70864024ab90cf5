# DQN on LunarLander. Needs the extra box2d.
iterations: 781
env:
  id: LunarLander-v3
rollout:
  steps: 128
model:
  normalize_observations: false
algorithm:
  type: dqn
  learning_rate: 6.3e-4
  minibatch_size: 128
  replay_steps: 50000
  updates_per_step: 1
  target_every: 256
  epsilon: 0.1
  epsilon_steps: 12000
  gamma: 0.99
  n_step: 3
evaluation:
  every: 39
  episodes: 16
