"""Prefect tasks: a few lines of retry and cache policy round each stage function."""

import os

# Prefect reads these on import. Without them its client and server send usage reports.
os.environ.setdefault("DO_NOT_TRACK", "1")
os.environ.setdefault("PREFECT_SERVER_ANALYTICS_ENABLED", "false")
