# PPO on Atari's Pong from pixels, for ten million steps. Needs the extra atari.
iterations: 9765
env:
  id: ALE/Pong-v5
  kwargs: {frameskip: 1, obs_type: grayscale}
  wrappers:
    - rllib_lite.envs.atari:preprocess
    - gymnasium.wrappers:ClipReward: {min_reward: -1, max_reward: 1}
rollout:
  envs: 8
  steps: 128
model:
  cnn: nature
  hidden: []
algorithm:
  epochs: 4
  minibatch_size: 256
  learning_rate: 2.5e-4
  learning_rate_schedule: linear
  clip_low: 0.1
  clip_high: 0.1
  clip_schedule: linear
  entropy_coef: 0.01
  gamma: 0.99
  gae_lambda: 0.95
  normalize_rewards: false
evaluation:
  every: 250
  episodes: 8
  final_episodes: 16
  env:
    wrappers: [rllib_lite.envs.atari:preprocess]
