"""The three places where a collector or a learner can run. Each is a `RoleGroup`.

`worker_process.py` hosts both roles in one child process, `ray_actors.py` has them on a cluster,
and `flow_process.py` runs one in the flow's own process. `workers/placement.py` chooses.
"""
