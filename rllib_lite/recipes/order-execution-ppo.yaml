# PPO sells orders over a day of synthetic bars. The return is basis points gained on TWAP.
iterations: 40
env:
  id: rllib_lite.envs.order_execution:OrderExecution
  problems: rllib_lite.envs.order_execution:synthetic_orders
rollout:
  mode: groups
  envs: 64
  groups: 256
  group_size: 1
model:
  normalize_observations: true
  initial_log_std: -1.5
algorithm:
  gamma: 1.0
  gae_lambda: 0.9
  minibatch_size: 512
  learning_rate: 1e-3
  learning_rate_schedule: linear
  normalize_rewards: true
  epochs: 4
  center_rewards: false
evaluation:
  holdout: 0.2
  episodes: 200
