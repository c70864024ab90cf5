version: 1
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
  data: v2/sac
  data_encoding: null
  columns:
    episode: null
    step: null
    obs: null
    action: null
    reward: null
    terminated: null
    truncated: null
    done: null
    next_obs: null
  observation_space: null
  action_space: null
  holdout: 0.25
  memory_mib: 1024
filter: null
model:
  id: null
  kwargs: {}
  hidden:
  - 4
  activation: relu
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
  type: iql
  window: 32
  minibatch_size: 16
  learning_rate: 0.0003
  updates: 4
  gamma: 0.99
  critic_hidden:
  - 4
  tau: 0.005
  expectile: 0.7
  sharpness: 3.0
dynamics: null
learner:
  workers: 0
  device: auto
  bf16: false
  micro_batch_size: null
  threads: null
evaluation:
  every: null
  episodes: 10
  final_episodes: 2
  problems: null
  problems_encoding: null
  holdout: null
  deterministic: true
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
  keep_checkpoints: 1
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
