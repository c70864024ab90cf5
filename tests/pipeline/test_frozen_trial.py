"""A simulator that freezes in the trial, where no worker can be killed, still ends the run."""

import below_flow
import pytest
from runs import SMALL, cli, small

from rllib_lite.errors import RunError

TRAPPED = ("env.id=toy_envs:Trapped", "faults={provision_seconds: 0.5, collect_seconds: 0.5}")


@pytest.fixture
def trap(tmp_path, monkeypatch):
    monkeypatch.setenv("TRAP", str(tmp_path / "trap"))
    return tmp_path / "trap"


def test_a_trial_that_waits_for_ever_is_interrupted_and_frees_the_run(tmp_path, trap):
    trap.write_text("sleep")
    with pytest.raises(RunError, match=r"trial of the environment .* 1 s.*provision_seconds"):
        below_flow.train(small(*TRAPPED), tmp_path / "run")
    assert below_flow.train(small(TRAPPED[0]), tmp_path / "run")["status"] == "finished"


@pytest.mark.slow
def test_a_trial_that_freezes_in_native_code_ends_the_command_and_shows_where(tmp_path, trap):
    trap.write_text("freeze")
    done = cli("train", *SMALL, *TRAPPED, "--run-dir", tmp_path / "run")
    assert done.returncode == 1
    assert "Timeout (0:00:11)" in done.stderr
    assert "toy_envs.py" in done.stderr
