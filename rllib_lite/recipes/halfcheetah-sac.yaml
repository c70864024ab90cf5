# SAC on MuJoCo's HalfCheetah. Needs the extra mujoco.
iterations: 1562
env:
  id: HalfCheetah-v5
algorithm:
  type: sac
  learning_starts: 5000
evaluation:
  every: 156
  episodes: 4
  final_episodes: 20
