"""The Prefect server, serving deployments, supervising flow runs, and the workarounds for them."""

import rllib_lite.base.telemetry  # noqa: F401
