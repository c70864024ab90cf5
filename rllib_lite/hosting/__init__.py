"""The Prefect server, serving deployments, supervising flow runs, and the workarounds for them."""

import rllib_lite.telemetry  # noqa: F401
