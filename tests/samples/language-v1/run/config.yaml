version: 1
name: run
seed: 0
iterations: 2
env:
  id: tiny_models:Doors
  kwargs: {}
  problems: null
  max_episode_steps: null
  success_return: null
  native_vector: true
  backend: gymnasium
rollout:
  mode: groups
  workers: 0
  envs: 5
  steps: 128
  groups: 2
  group_size: 3
  overlap: false
filter: null
model:
  id: null
  kwargs: {}
  hidden:
  - 64
  - 64
  activation: tanh
  channels:
  - 16
  - 32
  - 32
  memory: null
  memory_size: 64
  initial_log_std: 0.0
  normalize_observations: false
language:
  model: model
  lora_rank: 2
  lora_alpha: 16.0
  lora_modules: []
  system_prompt: null
  think: false
  actions_per_turn: 1
  legal_only: false
  unreadable_penalty: 0.1
  max_turns: 3
  max_new_tokens: 6
  max_context: null
  history: null
  temperature: 0.8
  invalid_reward: error
  kl_coef: 0.0
  token_budget: 512
  gradient_checkpointing: false
  share_prefixes: true
algorithm:
  estimator: grpo
  gamma: 0.99
  gae_lambda: 0.95
  epochs: 1
  minibatch_size: 9999
  window: 32
  learning_rate: 0.0003
  learning_rate_schedule: constant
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
  every: null
  episodes: 10
  final_episodes: 2
  problems: null
  holdout: null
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
loggers: []
