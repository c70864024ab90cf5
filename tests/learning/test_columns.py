"""A policy that learned from a table knows its columns by name."""

import numpy as np
import pytest
from below_flow import train
from runs import IN_PROCESS

from rllib_lite import load_config, load_policy
from rllib_lite.cli.printing import summary_text
from rllib_lite.errors import InputError
from rllib_lite.jobs.exports import export_run

COLUMNS = {"obs": ["sensor_heat", "sensor_flow"], "action": ["action"]}


def cloning(path, sensors):
    """A config that clones a table in which the action is whether the heat is above 500."""
    rng = np.random.default_rng(0)
    lines = [",".join(["episode", *sensors, "action"])]
    for row in range(400):
        values = {name: rng.uniform(0, 1000) for name in sensors}
        action = int(values.get("sensor_heat", 0) > 500)
        lines.append(",".join(map(str, [row // 4, *values.values(), action])))
    path.write_text("\n".join(lines))
    offline = {"data": str(path), "columns": {"obs": "sensor_*"}, "action_space": {"n": 2}}
    algorithm = {"type": "bc", "learning_rate": 0.01, "updates": 50}
    return load_config({"offline": offline, "algorithm": algorithm}, "iterations=1", *IN_PROCESS)


def test_a_later_table_is_matched_by_name(tmp_path):
    january = load_config(cloning(tmp_path / "jan.csv", COLUMNS["obs"]), "model.hidden=[16]")
    first = train(january, tmp_path / "jan")
    assert "obs: sensor_heat, sensor_flow" in summary_text(first)

    february = cloning(tmp_path / "feb.csv", ["sensor_new", "sensor_flow", "sensor_heat"])
    assert train(february, tmp_path / "feb", tmp_path / "jan")["columns"] == COLUMNS
    policy = load_policy(tmp_path / "feb")
    assert [policy.act([900, 100]), policy.act([100, 900])] == [1, 0]
    assert policy.act({"sensor_flow": 100, "Sensor Heat": 900, "note": "hot"}) == 1
    assert policy.act({"sensor_flow": [100, 900], "sensor_heat": [900, 100]}).tolist() == [1, 0]
    with pytest.raises(InputError, match="no value for sensor_flow"):
        policy.act({"sensor_heat": 900})
    assert export_run(tmp_path / "feb", tmp_path / "policy.pt2")["columns"] == COLUMNS

    march = cloning(tmp_path / "mar.csv", ["sensor_new", "sensor_heat"])
    with pytest.raises(InputError, match="sensor_flow"):
        train(march, tmp_path / "mar", tmp_path / "jan")
