"""A run that is killed at the boundaries of its writes."""

import json
import subprocess
import sys

import pytest

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    "recipe",
    ["cartpole-ppo", "cartpole-novel-lstm", "cartpole-grpo", "pendulum-dyna dynamics.rollouts=4"],
)
def test_kill_9_before_any_write_changes_nothing_and_repeats_no_finished_stage(tmp_path, recipe):
    output = subprocess.check_output(
        [sys.executable, "-m", "boundaries", tmp_path, *recipe.split()]
    )
    *killed, undisturbed = json.loads(output)
    assert len(killed) > 50
    assert undisturbed["most runs of a stage"] == 1
    for boundary, outcome in enumerate(killed):
        assert outcome == undisturbed, f"killed before write {boundary}"
