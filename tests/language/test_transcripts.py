"""Reading what the model said."""

import json

import graders
import pytest
from below_flow import train
from runs import IN_PROCESS, cli, small
from talk import PROMPTS
from tiny_models import text_config

from rllib_lite.errors import InputError
from rllib_lite.jobs.evaluation import open_evaluation
from rllib_lite.jobs.transcripts import Search, find_transcripts
from rllib_lite.reports.html.comparison import write_report
from rllib_lite.storage.history import History

PROBLEMS = [
    {"id": "cheap", "prompt": "Say <b>Hello</b>", "pays": 1},
    {"id": "dear", "prompt": "Wave \x1b[2J", "pays": 5},
    {"id": "broken", "prompt": "Fall", "bad": True},
]


@pytest.fixture(scope="module")
def run_dir(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("said")
    (folder / "a.jsonl").write_text("\n".join(map(json.dumps, PROBLEMS)))
    settings = (
        f"env.problems={folder / 'a.jsonl'}",
        "env.kwargs.reward=graders:pays_unless_bad",
        "language.calls.retries=0",
        "iterations=2",
        "rollout.groups=3",
    )
    train(text_config(tiny(), *IN_PROCESS, *settings, env=PROMPTS), folder / "run")
    return folder / "run"


def found(run_dir, rendered=False, **search):
    return find_transcripts(History.of(run_dir), Search(**search), 99, rendered)["episodes"]


@pytest.mark.parametrize(
    ("search", "problems", "iterations"),
    [
        ({}, {"cheap", "dear", "broken"}, [2] * 9 + [1] * 9),
        ({"iteration": 1, "problem": "dear"}, {"dear"}, [1] * 3),
        ({"min_reward": 1, "max_reward": 2}, {"cheap"}, [2] * 3 + [1] * 3),
        ({"failed": True, "evaluation": True}, {"broken"}, [2, 0]),
        ({"failed": True, "evaluation": True, "latest": True}, {"broken"}, [2]),
        ({"text": "hello", "iteration": 0}, {"cheap"}, [0]),
    ],
)
def test_a_search(run_dir, search, problems, iterations):
    episodes = found(run_dir, **search)
    assert {episode["problem_id"] for episode in episodes} == problems
    assert [episode["iteration"] for episode in episodes] == iterations


@pytest.mark.parametrize("evaluation", [False, True])
def test_the_rendered_prompt_is_exact(run_dir, evaluation):
    episode = found(run_dir, rendered=True, problem="cheap", evaluation=evaluation)[0]
    prompt = "<s>user\nSay <b>Hello</b></s>\n<s>assistant\n"
    assert episode["rendered"][0].startswith(prompt + episode["messages"][1]["content"])


def test_the_command_prints_text_that_cannot_steer_a_terminal_or_json(run_dir):
    shown = cli("transcripts", run_dir, "--problem", "dear", "--limit", 1).stdout
    assert "training, iteration 2, group" in shown
    assert r"user      Wave \x1b[2J" in shown
    assert "There are more" in shown
    listed = json.loads(cli("transcripts", run_dir, "--failed", "--json").stdout)
    assert (len(listed["episodes"]), listed["more"]) == (6, False)
    assert "a bad problem" in listed["episodes"][0]["error"]


def test_what_has_no_transcripts_is_named(run_dir, tmp_path):
    with pytest.raises(InputError, match="no iteration 7; its last is 2"):
        found(run_dir, iteration=7)
    train(small("iterations=0"), tmp_path)
    with pytest.raises(InputError, match="no run of a language model"):
        found(tmp_path)


def test_the_report_shows_the_same_problems_before_and_after(run_dir, tmp_path):
    write_report([run_dir], tmp_path / "report.html")
    page = (tmp_path / "report.html").read_text()
    assert page.count('<div class="pair">') == 3
    assert "Before: return 5</p>" in page
    assert "After: return 0, failed</p>" in page
    assert "Say &lt;b&gt;Hello" in page
    assert "1 episode of the final evaluation failed." in page


def test_the_first_weights_are_not_compared_with_themselves(run_dir):
    with open_evaluation(run_dir, workers=0, checkpoint="first") as job:
        assert job.score()["compared_with"] == {}


def test_an_evaluation_tells_a_reward_the_last_step_and_epoch(run_dir, tiny, tmp_path):
    problems = f"env.problems={run_dir.parent / 'a.jsonl'}"
    settings = (problems, "env.kwargs.reward=graders:any_trl", "iterations=3", "rollout.groups=2")
    train(text_config(tiny(), *IN_PROCESS, *settings, env=PROMPTS), tmp_path)
    state = graders.SEEN[-1]["trainer_state"]
    assert (state.global_step, state.epoch) == (3, 2)
