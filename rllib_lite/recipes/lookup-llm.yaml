# A 135M language model learns which tool answers a question. Start it --from lookup-warmup.
iterations: 30
env:
  id: rllib_lite.envs.text.prompts:Prompts
  problems: rllib_lite.envs.text.lookup:training
  kwargs: {reward: "rllib_lite.envs.text.lookup:is_right"}
rollout:
  mode: groups
  envs: 72
  groups: 9
  group_size: 8
language:
  model: HuggingFaceTB/SmolLM2-135M-Instruct
  system_prompt: You work in a warehouse.
  tools:
    - rllib_lite.envs.text.lookup:price
    - rllib_lite.envs.text.lookup:stock
    - rllib_lite.envs.text.lookup:shelf
  max_tool_rounds: 1
  max_new_tokens: 14
  unreadable_penalty: 0.1
algorithm:
  estimator: grpo
  epochs: 1
  minibatch_size: 4096
  learning_rate: 4e-4
  max_grad_norm: 1.0
  entropy_coef: 0.1  # Without it, one of the three tools may stop being tried.
evaluation:
  problems: rllib_lite.envs.text.lookup:held_out
  every: 10
  episodes: 100
