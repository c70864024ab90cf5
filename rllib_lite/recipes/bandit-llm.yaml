# A 135M language model learns which of two named arms pays more. Runs on a CPU.
iterations: 16
env:
  id: rllib_lite.envs.text.bandit:Bandit
  problems: rllib_lite.envs.text.bandit:training_names
rollout:
  mode: groups
  envs: 512
  groups: 8
  group_size: 64
language:
  model: HuggingFaceTB/SmolLM2-135M-Instruct
  legal_only: true
  max_turns: 1
algorithm:
  estimator: dr_grpo
  epochs: 1
  minibatch_size: 512
  learning_rate: 5e-4
  max_grad_norm: 1.0
evaluation:
  problems: rllib_lite.envs.text.bandit:unseen_names
  every: 8
  episodes: 32
