# The four deployments, for a work pool whose workers have rllib-lite installed.
#
#   prefect work-pool create rllib-lite --type process
#   RLLIB_LITE_PROJECT=$PWD prefect deploy --all --prefect-file infra/prefect.yaml
#   prefect worker start --pool rllib-lite --limit 1
name: rllib-lite

definitions:
  pool: &pool
    name: rllib-lite
    job_variables:
      # On the worker: configs and environments are looked for here, and runs go under runs/.
      # Left to itself a worker would use a temporary folder, and delete the run with it.
      working_dir: "{{ $RLLIB_LITE_PROJECT }}"

pull:
  - prefect.deployments.steps.set_working_directory:
      directory: "{{ $RLLIB_LITE_PROJECT }}"

deployments:
  - name: train
    entrypoint: rllib_lite.flows.deployments.train
    work_pool: *pool

  - name: evaluate
    entrypoint: rllib_lite.flows.deployments.evaluate
    work_pool: *pool

  - name: retrain
    entrypoint: rllib_lite.flows.deployments.retrain
    work_pool: *pool
    schedules:
      - slug: nightly
        cron: "0 2 * * *"
        timezone: UTC
        active: false
        parameters: {name: nightly, recipe: order-execution-ppo, skip_unchanged: true}

  - name: sweep
    entrypoint: rllib_lite.flows.deployments.sweep
    work_pool: *pool
  - name: tune
    entrypoint: rllib_lite.flows.deployments.tune
    work_pool: *pool
