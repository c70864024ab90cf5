"""OpenAI's SDKs against the endpoint, and the three examples. `test_on_loopback.py` runs this."""

import json
import re
import time
from pathlib import Path

import pytest
from below_flow import retrain, train
from program_runs import collected, program_config
from runs import IN_PROCESS, cli, metrics

from rllib_lite import load_config
from rllib_lite.envs.text import lookup
from rllib_lite.jobs.exports import export_run
from rllib_lite.storage.history import History

EXAMPLES = Path(__file__).parents[2] / "examples/programs"
ALONE = ("rollout.groups=1", "rollout.group_size=1")


def says(prompt):
    if "Slowly" in prompt:
        time.sleep(2.5)
    return 'CALL f(x="a")' if "f(x: str)" in prompt and "Result" not in prompt else "Yes"


@pytest.mark.parametrize(
    ("program", "answer", "calls", "sequences"),
    [
        ("streams_and_gathers", [{"x": "a"}, 14, ["Yes", "Yes"], ["MODEL"]], 3, 2),
        ("times_out_once", "Yes", 1, 1),
        ("catches_errors", ["context_length_exceeded", "invalid_api_key"], 0, 1),
        ("streams_an_agent", ["Yes", "Yes"], 3, 2),
    ],
)
def test_what_the_sdks_make_of_the_endpoint(tiny, program, answer, calls, sequences):
    batch, _ = collected(program_config(tiny(), f"sdk_programs:{program}", *ALONE), say=says)
    assert batch.text["error"][-1] is None, batch.text["error"][-1]
    given = batch.text["answer"][-1].replace(tiny().name, "MODEL")
    assert given == (answer if isinstance(answer, str) else json.dumps(answer))
    assert (batch.rows["info", "model_calls"][-1], len(batch)) == (calls, sequences)


@pytest.fixture
def example(tiny, monkeypatch):
    """Gives an example's config, with a tiny model and few episodes."""
    monkeypatch.chdir(EXAMPLES)
    small = ("rollout={groups: 2, group_size: 4}", "evaluation={final_episodes: 2}", *IN_PROCESS)
    model = f"language.model={tiny()}"
    return lambda name, *overrides: load_config(f"{name}.yaml", model, *small, *overrides)


def knows_the_warehouse(prompt):
    result = re.search(r"Result: (\d+)", prompt)
    return (
        result[1] if result else 'CALL price(item="{}")'.format(re.search(r"[A-Z]\d\d", prompt)[0])
    )


@pytest.mark.parametrize("name", ["tool_loop", "sdk_agent"])
def test_an_example_with_tools_scores_a_model_that_uses_them(example, name):
    config = example(name, "language.max_new_tokens=30")
    batch, engine = collected(config, [next(lookup.training())], knows_the_warehouse)
    assert batch.rows["episode_return"].tolist() == [1] * 8  # With one sequence each.
    assert batch.rows["info", "tool_calls"].tolist() == [1] * 8
    assert "price(item: str): The price of an item." in engine.rounds[0][0]


@pytest.mark.parametrize("name", ["tool_loop", "sdk_agent", "plain_command"])
def test_an_example_trains(example, tmp_path, name):
    config = example(name, "iterations=2", "env.kwargs.reward=agent_programs:letters")
    train(config, tmp_path)
    for line in metrics(tmp_path):
        assert line["failed_episodes"] == 0
        assert line["grad_norm"] > 0
        assert line["log_prob_gap"] < 1e-3


def test_the_guides_agent_is_scored_trained_and_exported(tiny, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    guide = (EXAMPLES.parents[1] / "docs" / "programs.md").read_text()
    for name, text in re.findall(r"(?s)Save this as `(.*?)`.*?```\w+\n(.*?)```", guide):
        Path(name).write_text(text)
    small = ("rollout={groups: 2, group_size: 2}", "evaluation.final_episodes=2", "iterations=1")
    config = load_config("agent.yaml", f"language.model={tiny()}", *small, *IN_PROCESS)
    train(load_config(config, "iterations=0"), "untrained")
    assert (
        "Now give only the number."
        in cli("transcripts", "untrained", "--evaluation", cwd=tmp_path).stdout
    )
    summary = train(config)
    assert (summary["eval_info"]["info.model_calls"], summary["failed_episodes"]) == (2, 0)
    export_run(summary["run_dir"], Path("my-model"))
    assert Path("my-model/model.safetensors").exists()


def test_a_program_is_filtered_judged_and_retrained(tiny, tmp_path, caplog):
    rows = [{"id": number, "fields": {"temperature": 0}} for number in range(30)]
    problems = tmp_path / "problems.jsonl"
    problems.write_text("\n".join(map(json.dumps, rows)))
    settings = (f"env.problems={problems}", "evaluation.holdout=0.3", "filter.ratio=0.5")
    settings += ("iterations=2", *IN_PROCESS)
    for tick, program in enumerate(("one_call", "everything"), 1):
        config = program_config(tiny(), program, *settings, reward="agent_programs:letters")
        entry = retrain(config, tmp_path / "job")
        assert (entry["tick"], entry["verdict"]["champion_return"] is None) == (tick, tick == 1)
        assert [line["groups_kept"] for line in metrics(Path(entry["run"]))] == [1, 1]
        assert "start" in History.of(entry["run"]).summary()["compared_with"]
    assert sum("temperature" in record.getMessage() for record in caplog.records) == 1
