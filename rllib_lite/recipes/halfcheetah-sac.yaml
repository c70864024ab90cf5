# SAC on MuJoCo's HalfCheetah. Needs the extra mujoco.
iterations: 1562
env:
  id: HalfCheetah-v5
model:
  normalize_observations: false
algorithm:
  type: sac
  learning_starts: 5000
  normalize_rewards: false
evaluation:
  every: 156
  episodes: 4
  final_episodes: 20
