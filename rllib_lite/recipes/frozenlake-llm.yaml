# A 135M language model learns to cross small frozen lakes, a move a turn. Runs on a CPU.
iterations: 20
env:
  id: rllib_lite.envs.text.frozen_lake:FrozenLake
  kwargs: {size: 3, holes: 2, view: words}
rollout:
  mode: groups
  envs: 256
  groups: 16
  group_size: 16
language:
  model: HuggingFaceTB/SmolLM2-135M-Instruct
  legal_only: true
  max_turns: 5
  history: 0
filter:
  metric: reward_variance
  ratio: 1.0
  include_zero: false
algorithm:
  estimator: grpo
  epochs: 1
  minibatch_size: 512
  learning_rate: 5e-4
  max_grad_norm: 1.0
  loss_average: episode
evaluation:
  every: 5
  episodes: 100
  final_episodes: 200
