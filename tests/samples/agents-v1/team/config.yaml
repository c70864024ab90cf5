version: 2
name: speaker-listener-mappo
seed: 0
iterations: 2
env:
  id: mpe/simple_speaker_listener-v4
  kwargs: {}
  problems: null
  problems_encoding: null
  max_episode_steps: null
  success_return: null
  native_vector: true
  backend: gymnasium
  wrappers: []
  inner_action_bounds: true
  action_mask: false
rollout:
  mode: steps
  workers: 0
  gpus: shared
  envs: 2
  steps: 7
  groups: 8
  group_size: 8
  overlap: false
offline: null
filter: null
model:
  id: null
  kwargs: {}
  hidden:
  - 4
  activation: tanh
  channels:
  - 16
  - 32
  - 32
  cnn: small
  memory: null
  memory_size: 64
  initial_log_std: 0.0
  normalize_observations: true
language: null
multi_agent:
  policies: {}
  critic: central
  opponents: []
  teams: []
  pool_size: 8
algorithm:
  type: ppo
  window: 32
  estimator: gae
  gamma: 0.95
  gae_lambda: 0.9
  epochs: 8
  minibatch_size: 512
  learning_rate: 0.002
  learning_rate_schedule: linear
  warmup_iterations: 0
  ratio: step
  max_importance: 2.0
  clip_low: 0.2
  clip_high: 0.2
  clip_schedule: constant
  value_coef: 0.5
  entropy_coef: 0.01
  entropy_schedule: constant
  max_grad_norm: 0.5
  target_kl: null
  loss_average: step
  normalize_advantages: true
  normalize_rewards: true
  center_rewards: true
dynamics: null
learner:
  workers: 0
  sharding: none
  device: auto
  gpu_gib: 79.0
  bf16: false
  micro_batch_size: null
  threads: null
  fast_path: true
evaluation:
  every: null
  episodes: 50
  final_episodes: 5
  problems: null
  problems_encoding: null
  holdout: null
  deterministic: true
  samples: 1
  max_episode_steps: null
  env:
    id: null
    kwargs: {}
    wrappers: null
    max_episode_steps: null
    success_return: null
  baseline: null
  best_by: return
  lower_is_better: false
stop:
  eval_return: null
  eval_success: null
  seconds: null
  patience: null
storage:
  keep_checkpoints: 1
  keep_rollouts: null
  checkpoint_share: 0.1
  compression: auto
faults:
  retries: 4
  backoff_seconds: 0.5
  provision_seconds: 600.0
  collect_seconds: 1800.0
  train_seconds: 1800.0
  evaluate_seconds: 1800.0
cluster:
  address: null
  cpus: null
  gpus: null
  kuberay: null
loggers: []
