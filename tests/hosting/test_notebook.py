"""Calling a flow from a notebook."""

import subprocess
import sys

import pytest

SCRIPT = """
import asyncio, sys
from runs import small
from rllib_lite.flows import train

async def cell():  # Jupyter runs a cell inside its event loop.
    print(train(small("iterations=1"), sys.argv[1])["status"])

asyncio.run(cell())
"""


@pytest.mark.slow
def test_training_under_an_event_loop_prints_no_warning(tmp_path):
    done = subprocess.run([sys.executable, "-c", SCRIPT, tmp_path], capture_output=True, text=True)
    assert done.stdout == "finished\n"
    assert "warning" not in done.stderr.lower()
