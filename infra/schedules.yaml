# rllib-lite serve infra/schedules.yaml
version: 1
schedules:
  - name: nightly                  # the champion is runs/nightly/champion
    config: order-execution-ppo    # a recipe, or a file from this file's folder
    cron: "0 2 * * *"
    timezone: Europe/Berlin
    skip_unchanged: true
    keep_runs: 14

  - name: cartpole
    config: cartpole-ppo
    overrides: [iterations=20]
    interval: 6h
    confidence: 0.99
