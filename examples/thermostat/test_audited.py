from pathlib import Path

import pytest
from audited import audited_training

from rllib_lite import load_policy

CONFIG = str(Path(__file__).with_name("thermostat.yaml"))
pytestmark = pytest.mark.usefixtures("rllib_lite_services")


def test_a_failed_audit_stops_the_run_and_the_next_call_continues_it(tmp_path):
    with pytest.raises(ValueError, match="the heater is on"):
        audited_training(CONFIG, tmp_path, most_heating=0.1)
    assert [path.name for path in (tmp_path / "rollouts").iterdir()] == ["000001.arrow"]

    summary = audited_training(CONFIG, tmp_path)

    assert summary["status"] == "finished"
    assert summary["eval_return"] > 25
    policy = load_policy(tmp_path)
    assert policy.act([-2.0]) == 1
    assert policy.act([2.0]) == 0
