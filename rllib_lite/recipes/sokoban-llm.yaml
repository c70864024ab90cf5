# A language model pushes a box, over several turns. Sized to run on a CPU, not to master it.
iterations: 5
env:
  id: rllib_lite.envs.text.sokoban:Sokoban
  kwargs: {size: 5, depth: 4}
rollout:
  mode: groups
  envs: 32
  groups: 4
  group_size: 8
language:
  model: HuggingFaceTB/SmolLM2-135M-Instruct
  legal_only: true
  actions_per_turn: 2
  max_turns: 3
algorithm:
  estimator: grpo
  epochs: 1
  minibatch_size: 256
  learning_rate: 3e-4
  max_grad_norm: 0.5
evaluation:
  every: null
  final_episodes: 25
