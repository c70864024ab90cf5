version: 1
name: ppo
seed: 0
iterations: 4
env:
  id: shop:Shop
  kwargs: {}
  problems: null
  problems_encoding: null
  max_episode_steps: null
  success_return: null
  native_vector: true
  backend: gymnasium
  wrappers: []
  action_mask: false
rollout:
  mode: steps
  workers: 0
  envs: 2
  steps: 8
  groups: 8
  group_size: 8
  overlap: false
offline: null
filter: null
model:
  id: null
  kwargs: {}
  hidden:
  - 8
  activation: tanh
  channels:
  - 16
  - 32
  - 32
  cnn: small
  memory: null
  memory_size: 64
  initial_log_std: 0.0
  normalize_observations: false
language: null
algorithm:
  type: ppo
  window: 32
  estimator: gae
  gamma: 0.99
  gae_lambda: 0.95
  epochs: 4
  minibatch_size: 256
  learning_rate: 0.3
  learning_rate_schedule: constant
  warmup_iterations: 0
  ratio: step
  max_importance: 2.0
  clip_low: 0.2
  clip_high: 0.2
  clip_schedule: constant
  value_coef: 0.5
  entropy_coef: 0.0
  entropy_schedule: constant
  max_grad_norm: 0.5
  target_kl: null
  loss_average: step
  normalize_advantages: true
  normalize_rewards: false
dynamics: null
learner:
  workers: 0
  device: auto
  bf16: false
  micro_batch_size: null
  threads: null
evaluation:
  every: 1
  episodes: 2
  final_episodes: 4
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
  best_by: return
  lower_is_better: false
stop:
  eval_return: null
  eval_success: null
  seconds: null
  patience: null
storage:
  keep_checkpoints: 3
  keep_rollouts: null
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
