"""The tutorials work as written: their files are saved, and their commands run, in page order."""

import json
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
from runs import IN_PROCESS, cli

pytestmark = pytest.mark.slow

DOCS = Path(__file__).parents[2] / "docs"
CODE_BLOCK = re.compile(
    r"(?:Save this as `(?P<file>[^`]+)`:\s+)?^```(?P<language>\w*)\n(?P<text>.*?)^```",
    re.DOTALL | re.MULTILINE,
)


def follow(page, folder, overrides, prefect):
    """Do in `folder` what `page` says. Returns each command's output, by the page's command.

    `train` gets the `overrides` of the keys that the page's command does not set itself.
    """
    outputs = {}
    for block in CODE_BLOCK.finditer((DOCS / page).read_text()):
        if block["file"]:
            (folder / block["file"]).write_text(block["text"])
            continue
        assert block["language"] == "sh", f"neither a file nor commands: {block['text']}"
        for line in block["text"].splitlines():
            words = shlex.split(line, comments=True)
            outputs[" ".join(words)] = run(words, folder, overrides, prefect)
    return outputs


def run(words, folder, overrides, prefect):
    program, *arguments = words
    if program == "python":
        done = subprocess.run(
            [sys.executable, *arguments],
            cwd=folder,
            env=os.environ | prefect,
            capture_output=True,
            text=True,
            timeout=600,
        )
    else:
        assert program == "rllib-lite"
        if arguments[0] == "train":
            stated_keys = {key_of(argument) for argument in arguments}
            arguments += [one for one in overrides if key_of(one) not in stated_keys]
        elif arguments[0] == "evaluate":
            arguments += ["--workers", "0"]
        done = cli(*arguments, cwd=folder, env=prefect)
    assert done.returncode == 0, f"{shlex.join(words)}\n{done.stderr}"
    return done.stdout


def key_of(override):
    return override.partition("=")[0]


def test_the_tutorial_on_a_simulator(tmp_path, prefect):
    overrides = ("iterations=2", "evaluation.final_episodes=10", *IN_PROCESS)
    outputs = follow("tutorial-simulator.md", tmp_path, overrides, prefect)

    summary = outputs["rllib-lite show runs/tower"]
    for expected in ("verdict", "baseline", "first", "random", "shortage_m3"):
        assert expected in summary
    assert (tmp_path / "runs/tower/curve.png").exists()
    pumped = re.match(r"Pump (\d+) ", outputs["python control.py"])
    assert 0 <= int(pumped[1]) <= 100
    assert "obs.level_m3" in outputs["rllib-lite export runs/tower tower.onnx"]
    assert (tmp_path / "tower.onnx").exists()


def test_the_tutorial_on_prompts(tmp_path, prefect, tiny):
    overrides = (f"language.model={tiny()}", "language.max_new_tokens=4", "iterations=2")
    outputs = follow("tutorial-prompts.md", tmp_path, (*overrides, *IN_PROCESS), prefect)

    assert "What is" in outputs["rllib-lite transcripts runs/untrained --evaluation --limit 5"]
    assert "What is" in outputs["rllib-lite transcripts runs/sums"]
    summary = json.loads(cli("show", "runs/sums", "--json", cwd=tmp_path).stdout)
    assert (summary["status"], summary["failed_episodes"]) == ("finished", 0)
    assert list(summary["compared_with"]) == ["start"]
    for path in ("report.html", "sums-model/config.json", "sums-lora/adapter_config.json"):
        assert (tmp_path / path).exists()
