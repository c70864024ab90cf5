"""Importing this turns Prefect's usage reports off. Prefect reads the switches on import."""

import os

os.environ.setdefault("DO_NOT_TRACK", "1")
os.environ.setdefault("PREFECT_SERVER_ANALYTICS_ENABLED", "false")
