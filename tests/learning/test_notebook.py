"""In a real notebook kernel, `train` shows progress, and ends with the curve and the verdict."""

import sys

import pytest
from jupyter_client import KernelManager

CELL = """
from rllib_lite import load_config
from rllib_lite.flows import train

def rule(obs):
    return 2

config = load_config(
    {"env": {"id": "small_tasks.rules:Pay"}, "evaluation": {"baseline": "__main__:rule"}},
    "iterations=2", "rollout.steps=4", "rollout.workers=0", "learner.workers=0",
)
summary = train(config)
"""


@pytest.mark.slow
def test_a_cell_shows_progress_the_curve_and_the_verdict(tmp_path, prefect, monkeypatch):
    for name, value in prefect.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path / "ipython"))
    manager = KernelManager(transport="ipc", connection_file=str(tmp_path / "kernel.json"))
    manager.kernel_spec.argv[0] = sys.executable
    manager.start_kernel(cwd=tmp_path)
    client = manager.client()
    messages = []
    try:
        client.start_channels()
        client.wait_for_ready(timeout=120)
        reply = client.execute_interactive(CELL, timeout=300, output_hook=messages.append)
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)

    assert reply["content"]["status"] == "ok", reply["content"]
    shown = [message["content"]["data"] for message in messages if "data" in message["content"]]
    assert "Task run" not in str(shown)
    *progress, curve, verdict = [one for one in shown if "Flow run" not in one["text/plain"]]
    assert any(line["text/plain"].startswith("1/2") for line in progress)
    assert "image/png" in curve
    assert "the baseline" in verdict["text/html"]
