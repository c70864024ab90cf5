"""The guide in docs/estimates.md, by its commands, with a kill while the model is fitted."""

import json
import re
import runpy
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
from runs import cli

from rllib_lite.config.schedules import load_schedules

pytestmark = pytest.mark.slow
GUIDE = (Path(__file__).parents[2] / "docs" / "estimates.md").read_text()


def result_of(*arguments):
    done = cli(*arguments, "--json", cwd=Path.cwd())
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def test_a_csv_file_becomes_a_nightly_job_and_an_onnx_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, text in re.findall(r"(?s)[Ss]ave this as\s`(.*?)`.*?```\w+\n(.*?)```", GUIDE):
        Path(name).write_text(text)
    runpy.run_path("make_log.py")

    command = ["train", "shop.yaml", "--run-dir", "runs/shop"]
    with subprocess.Popen(
        [sys.executable, "-m", "rllib_lite", *command], stderr=subprocess.PIPE
    ) as first:
        assert any(b"Fitting a model of the log" in line for line in first.stderr)
        first.kill()
    estimate = result_of(*command)["estimate"]
    assert estimate["result"] == "better"

    tick = result_of("retrain", "shop.yaml", "--job-dir", "runs/nightly")
    assert (tick["event"], tick["verdict"]["against"]) == ("promoted", "log")
    assert (
        tick["verdict"]["candidate_return"] == estimate["return"]
    )  # As if it had not been killed.
    assert [each.name for each in load_schedules(Path("schedules.yaml"))] == ["nightly"]

    result_of("export", "runs/nightly/champion", "policy.onnx")
    session = onnxruntime.InferenceSession("policy.onnx")
    (orders,) = session.run(None, {session.get_inputs()[0].name: np.float32([[25]])})
    assert orders.tolist() == [0]
