iterations: 8
env:
  id: thermostat:Thermostat
rollout:
  envs: 16
  steps: 60
algorithm:
  gamma: 0.8
  learning_rate: 3e-3
evaluation:
  every: null
  final_episodes: 25
