# Teaches a 135M language model the form of a tool call, for lookup-llm to start from.
iterations: 4
offline:
  data: rllib_lite.envs.text.lookup:examples
language:
  model: HuggingFaceTB/SmolLM2-135M-Instruct
  system_prompt: You work in a warehouse.
  tools:
    - rllib_lite.envs.text.lookup:price
    - rllib_lite.envs.text.lookup:stock
    - rllib_lite.envs.text.lookup:shelf
algorithm:
  type: bc
  updates: 6
  minibatch_size: 8
  learning_rate: 1e-3
