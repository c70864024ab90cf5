# A language model writes arithmetic to reach a target. Sized to run on a CPU, not to master it.
iterations: 5
env:
  id: rllib_lite.envs.text.countdown:Countdown
  kwargs: {numbers: 2}
rollout:
  mode: groups
  envs: 32
  groups: 4
  group_size: 8
language:
  model: HuggingFaceTB/SmolLM2-135M-Instruct
  system_prompt: "Answer with an expression alone. For the numbers 2, 5 and the target 7: 2 + 5"
  max_turns: 1
  max_new_tokens: 12
algorithm:
  estimator: grpo
  epochs: 1
  minibatch_size: 512
  learning_rate: 3e-4
  max_grad_norm: 0.5
evaluation:
  every: null
  final_episodes: 25
