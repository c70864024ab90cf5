# All weights of a 7B model learn Countdown, on eight 80 GB GPUs. It has not been run on any.
# Six GPUs train, and two run the vLLM servers that docs/gpus.md shows how to start.
iterations: 200
env:
  id: rllib_lite.envs.text.countdown:Countdown
  kwargs: {numbers: 4}
rollout: {gpus: own, groups: 64, group_size: 8}
language:
  model: Qwen/Qwen2.5-7B-Instruct
  lora_rank: null
  engine: vllm
  vllm:
    url: ["http://127.0.0.1:8000", "http://127.0.0.1:8001"]
  think: true
  max_turns: 1
  max_new_tokens: 1024
  max_context: 2048
  token_budget: 4096
  gradient_checkpointing: true
algorithm:
  minibatch_size: 131072
  learning_rate: 1e-6
learner: {workers: 6, sharding: fsdp, device: cuda, bf16: true}
cluster: {gpus: 6}
evaluation: {every: 20, episodes: 200, final_episodes: 500}
