version: 1
name: run
seed: 0
iterations: 2
env:
  id: rllib_lite.envs.text.prompts:Prompts
  kwargs:
    reward: talk:slowly
  problems: chat.jsonl
  problems_encoding: null
  max_episode_steps: null
  success_return: null
  native_vector: true
  backend: gymnasium
  wrappers: []
  action_mask: false
rollout:
  mode: groups
  workers: 0
  envs: 5
  steps: 128
  groups: 2
  group_size: 2
  overlap: false
offline: null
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
  cnn: small
  memory: null
  memory_size: 64
  initial_log_std: 0.0
  normalize_observations: false
language:
  model: model
  engine: transformers
  vllm:
    url: http://127.0.0.1:8000
    adapter_dir: null
    wait_seconds: 600.0
  dtype: auto
  adapter: null
  lora_rank: 1
  lora_alpha: 16.0
  lora_modules: []
  system_prompt: null
  chat_template_kwargs: {}
  tools:
  - talk:f
  max_tool_rounds: 4
  max_result_chars: 4000
  calls:
    concurrency: 64
    timeout_seconds: 60.0
    retries: 2
  think: false
  actions_per_turn: 1
  legal_only: false
  unreadable_penalty: 0.1
  max_turns: 3
  max_new_tokens: 20
  max_context: null
  history: null
  temperature: 0.8
  top_p: 1.0
  stop: []
  mask_cut_answers: false
  invalid_reward: error
  kl_coef: 0.0
  token_budget: 512
  gradient_checkpointing: false
  share_prefixes: true
algorithm:
  type: ppo
  window: 32
  estimator: grpo
  gamma: 0.99
  gae_lambda: 0.95
  epochs: 1
  minibatch_size: 9999
  learning_rate: 0.0003
  learning_rate_schedule: constant
  warmup_iterations: 0
  ratio: sequence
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
  every: 2
  episodes: 2
  final_episodes: 2
  problems: null
  problems_encoding: null
  holdout: null
  deterministic: true
  samples: 2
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
