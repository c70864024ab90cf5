# The best settings of the search in this folder, which rewrites this file.
version: 2
name: brief
seed: 0
iterations: 9
env:
  id: small_tasks.hill:Hill
  kwargs:
    x: 2.4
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
  steps: 1
  groups: 8
  group_size: 8
  overlap: false
offline: null
filter: null
model: {}
language: null
algorithm:
  type: ppo
  epochs: 1
dynamics: null
learner:
  workers: 0
  device: auto
  bf16: false
  micro_batch_size: null
  threads: null
  fast_path: true
evaluation:
  every: 9
  episodes: 1
  final_episodes: 2
  problems: null
  problems_encoding: null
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
  retries: 0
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
