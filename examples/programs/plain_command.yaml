# Teaches the model behind plain_command.py to give a number alone. In this folder, run:
#   rllib-lite train plain_command.yaml
iterations: 10
env:
  id: rllib_lite.envs.text.programs:Program
  problems: sums:problems
  kwargs:
    command: [python3, plain_command.py]
    reward: sums:reward
language:
  model: HuggingFaceTB/SmolLM2-135M-Instruct
  max_new_tokens: 24
