# Recurrent PPO on CartPole with both velocities hidden, which takes memory.
iterations: 390
env:
  id: rllib_lite.envs.no_velocity:cartpole
  success_return: 475
rollout:
  envs: 8
  steps: 32
model:
  memory: lstm
  memory_size: 64
  hidden: [64]
  activation: relu
  normalize_observations: true
algorithm:
  gamma: 0.99
  gae_lambda: 0.9
  epochs: 20
  minibatch_size: 256
  learning_rate: 1e-3
  learning_rate_schedule: linear
  clip_schedule: linear
  normalize_rewards: true
  center_rewards: false
evaluation:
  every: 30
