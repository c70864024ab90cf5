version: 2
name: run
seed: 0
iterations: 2
env:
  id: none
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
  envs: 8
  steps: 128
  groups: 8
  group_size: 8
  overlap: false
offline:
  data: logs
  data_encoding: null
  columns:
    episode: null
    step: null
    obs:
    - day
    - signal
    action: null
    reward: null
    terminated: null
    truncated: null
    done: null
    next_obs: null
  observation_space: null
  action_space: null
  holdout: 0.1
  estimate: true
  memory_mib: 1024
filter: null
model:
  id: null
  kwargs: {}
  hidden:
  - 16
  activation: relu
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
algorithm:
  type: bc
  window: 32
  minibatch_size: 128
  learning_rate: 0.005
  updates: 150
dynamics: null
learner:
  workers: 0
  device: auto
  bf16: false
  micro_batch_size: null
  threads: null
  fast_path: true
evaluation:
  every: null
  episodes: 10
  final_episodes: 2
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
