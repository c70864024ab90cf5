version: 1
name: warm-up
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
  data: talk:calls_of_f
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
  holdout: 0.1
  memory_mib: 1024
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
  max_turns: 10
  max_new_tokens: 64
  max_context: null
  history: null
  temperature: 1.0
  top_p: 1.0
  stop: []
  mask_cut_answers: false
  invalid_reward: error
  kl_coef: 0.0
  token_budget: 512
  gradient_checkpointing: false
  share_prefixes: true
algorithm:
  type: bc
  window: 32
  minibatch_size: 4
  learning_rate: 0.01
  updates: 2
dynamics: null
learner:
  workers: 0
  device: auto
  bf16: false
  micro_batch_size: null
  threads: null
evaluation:
  every: 10
  episodes: 10
  final_episodes: 100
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
