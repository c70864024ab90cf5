# The task of lookup-llm, played by tool_loop.py. In this folder, run:
#   rllib-lite train lookup-warmup --run-dir runs/warmup
#   rllib-lite train tool_loop.yaml --from runs/warmup
iterations: 30
env:
  id: rllib_lite.envs.text.programs:Program
  problems: rllib_lite.envs.text.lookup:training
  kwargs:
    function: tool_loop:solve
    reward: tool_loop:grade
  success_return: 1
rollout: {groups: 9, group_size: 8}
language:
  model: HuggingFaceTB/SmolLM2-135M-Instruct
  max_new_tokens: 14
algorithm:
  minibatch_size: 4096
  learning_rate: 4e-4
  entropy_coef: 0.1  # Without it, one of the three tools may stop being tried.
evaluation:
  problems: rllib_lite.envs.text.lookup:held_out
  every: 10
  episodes: 100
