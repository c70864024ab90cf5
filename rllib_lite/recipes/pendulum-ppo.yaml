# PPO on Pendulum, with continuous actions.
# It relies on the default gamma of 0.98. With 0.97, about one seed in ten learns only in part.
iterations: 50
env:
  id: Pendulum-v1
rollout:
  envs: 10
  steps: 200
model:
  normalize_observations: true
algorithm:
  gae_lambda: 0.9
  epochs: 10
  minibatch_size: 100
  learning_rate: 2e-3
  learning_rate_schedule: linear
  normalize_rewards: true
