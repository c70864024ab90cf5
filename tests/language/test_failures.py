"""A reward function or an environment that raises never raises the score."""

import json

import pyarrow.parquet as pq
import pytest
from below_flow import evaluate, train
from graders import Brittle
from runs import IN_PROCESS, metrics
from talk import PROMPTS, EachSays, prompted
from tiny_models import text_collector, text_config

from rllib_lite.errors import EnvError

ONCE = "language.calls.retries=0"


def played(collector, says):
    policy = collector.player.policy
    policy.engine = EachSays(policy.chat, says)
    return collector.collect(1, 0)


def group_that_says(folder, says, *settings, reward="pays_unless_x"):
    sizes = ("rollout.groups=1", f"rollout.group_size={len(says)}")
    return played(prompted(folder, f"graders:{reward}", ONCE, *sizes, *settings), says)


@pytest.mark.parametrize(
    ("others", "score"),
    [(["1", "1"], 0), (["0", "1"], -1), (["0", "0"], -1), (["-10", "-10"], -11), (["5", "6"], 0)],
)
def test_a_failure_scores_below_its_group_and_at_most_0(tiny, others, score):
    batch = group_that_says(tiny(), ["x", *others])
    assert batch.rows["episode_return"].tolist() == [score, *map(float, others)]
    assert batch[0].steps["reward"].sum() == score
    assert "ValueError: cannot grade x" in batch.text["error"][0]
    assert json.loads(batch.text["transcript"][0])[-1]["content"] == "x"


def test_a_setting_gives_another_score(tiny):
    batch = group_that_says(tiny(), ["x", "1"], "language.failed_reward=-0.5")
    assert batch.rows["episode_return"].tolist() == [-0.5, 1]


def test_only_the_answer_that_crashes_a_groups_function_fails(tiny):
    batch = group_that_says(tiny(), ["1", "x", "2"], reward="group_pays_unless_x")
    assert batch.rows["episode_return"].tolist() == [3, 0, 4]  # Two were scored together.


def test_an_environment_fails_an_episode_only_if_it_raises_again(tiny, monkeypatch):
    monkeypatch.setattr(Brittle, "has_failed", False)
    config = text_config(tiny(), "rollout.groups=1", "language.max_turns=2", env="graders:Brittle")
    batch = played(text_collector(config), "aaa" + "yax")
    assert batch.rows["episode_return"].tolist() == pytest.approx([2 / 3, 2 / 3, 0])
    assert batch[2].steps["reward"].sum() == pytest.approx(0, abs=1e-6)
    assert list(batch.text["stop_reason"]) == ["turns", "turns", "failed"]


def run_on(folder, tmp_path, rows, *settings):
    problems = tmp_path / "a.jsonl"
    problems.write_text("\n".join(json.dumps({"prompt": "Go", **row}) for row in rows))
    given = (f"env.problems={problems}", "env.kwargs.reward=graders:pays_unless_bad")
    short = (*IN_PROCESS, ONCE, "iterations=1", "evaluation.every=null")
    return train(text_config(folder, *short, *given, *settings, env=PROMPTS), tmp_path / "run")


@pytest.mark.parametrize(
    ("pays", "setting", "episodes", "mean", "success"),
    [
        (True, "lowest", 4, 0.75, 0.75),
        (-2, "lowest", 4, -2, None),
        (True, -5, 4, -0.5, 0.75),
        (True, "exclude", 3, 1, 1),
    ],
)
def test_one_bad_problem_is_counted_and_does_not_stop_the_run(
    tiny, tmp_path, caplog, pays, setting, episodes, mean, success
):
    rows = [{"pays": pays}] * 3 + [{"bad": True}]
    settings = (f"language.failed_reward={setting}", "rollout.groups=1", "iterations=4")
    summary = run_on(tiny(), tmp_path, rows, *settings)
    assert (summary["status"], summary["failed_episodes"]) == ("finished", 1)
    assert sum(line.get("failed_episodes", 3) for line in metrics(tmp_path / "run")) == 3
    assert "KeyError: 'a bad problem'" in caplog.text

    scored = evaluate(tmp_path / "run")
    figures = [scored[key] for key in ("episodes", "mean_return", "success_rate")]
    assert (figures, scored["failed_episodes"]) == ([episodes, mean, success], 1)
    last = pq.read_table(scored["results"]).to_pylist()[-1]
    assert last["transcript"]
    assert "a bad problem" in last["error"]


def test_a_failure_has_the_worst_of_the_figure_that_a_run_is_judged_by(tiny, tmp_path):
    rows = [{"pays": {"score": 1, "acc": 1}}, {"bad": True}]
    summary = run_on(tiny(), tmp_path, rows, "evaluation.best_by=info.acc")
    assert summary["eval_info"]["info.acc"] == 0.5


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("rollout.groups=2", "6 of 6 episodes failed.*a bad problem"),
        ("rollout.groups=1", "failed for 3 iterations in a row"),
        ("evaluation.every=1", "4 of 4 evaluation episodes failed.*a bad problem"),
    ],
)
def test_a_grader_that_fails_on_everything_stops_the_run(tiny, tmp_path, setting, message):
    with pytest.raises(EnvError, match=f"(?s){message}"):
        run_on(tiny(), tmp_path, [{"bad": True}] * 4, setting, "iterations=9")
