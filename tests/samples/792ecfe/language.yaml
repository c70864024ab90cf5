iterations: 2
env:
  id: rllib_lite.envs.text.prompts:Prompts
  problems: talker:questions
  kwargs: {reward: "talker:length"}
language: {model: model, lora_rank: 1, lora_modules: [v_proj]}
rollout: {mode: groups, groups: 1, group_size: 2, workers: 0}
learner: {workers: 0, threads: 1}
evaluation: {every: null}
