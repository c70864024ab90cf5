# PPO on MuJoCo's HalfCheetah, for a million steps. Needs the extra mujoco.
# It relies on the default of centred rewards, without which it ends about a tenth lower.
iterations: 488
env:
  id: HalfCheetah-v5
rollout:
  envs: 8
  steps: 256
model:
  hidden: [256, 256]
  activation: relu
  initial_log_std: -1
  normalize_observations: true
algorithm:
  gamma: 0.98
  gae_lambda: 0.92
  epochs: 10
  minibatch_size: 256
  learning_rate: 3e-4
  learning_rate_schedule: linear
  entropy_coef: 0.0004
  max_grad_norm: 0.8
  normalize_rewards: true
evaluation:
  every: 50
  episodes: 8
  final_episodes: 25
