version: 1
name: order-execution-ppo
seed: 0
iterations: 2
env:
  id: rllib_lite.envs.order_execution:OrderExecution
  kwargs: {}
  problems: orders.jsonl
  max_episode_steps: null
  success_return: null
  native_vector: true
rollout:
  mode: groups
  workers: 0
  envs: 2
  steps: 6
  groups: 3
  group_size: 1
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
  memory: null
  memory_size: 64
  initial_log_std: -1.5
  normalize_observations: true
algorithm:
  estimator: gae
  gamma: 1.0
  gae_lambda: 0.9
  epochs: 4
  minibatch_size: 512
  window: 32
  learning_rate: 0.001
  learning_rate_schedule: linear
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
  normalize_rewards: true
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
  final_episodes: 2
  problems: null
  holdout: 0.4
  deterministic: true
storage:
  keep_checkpoints: 1
  keep_rollouts: null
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
