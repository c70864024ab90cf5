"""Weights that were a result are kept."""

import json
import re
import shutil
from pathlib import Path

import pytest
from below_flow import evaluate, retrain, train, train_to
from runs import brief, cli, files_in, small

from rllib_lite import load_policy
from rllib_lite.errors import InputError
from rllib_lite.jobs.exports import export_run
from rllib_lite.jobs.unpinning import unpin
from rllib_lite.pipeline.evaluation import Scorer
from rllib_lite.storage.checkpoints import weights_digest
from rllib_lite.storage.history import History


def cartpole(*overrides):
    return brief("CartPole-v1", *overrides)


def digest_of(run_dir, checkpoint=None):
    return weights_digest(load_policy(run_dir, checkpoint=checkpoint).state_dict())


def pins(run_dir):
    return {pin["iteration"]: pin["reasons"] for pin in History.of(run_dir).summary()["pinned"]}


def kept(run_dir):
    return sorted(int(path.name) for path in Path(run_dir, "checkpoints").iterdir())


@pytest.fixture
def best_at(monkeypatch):
    """Gives a function that makes the evaluation of one iteration the best of all."""
    score = Scorer.score

    def choose(best):
        def scripted(self, plan):
            of_the_run = re.search(r"\b(\d{6})-", plan.results)
            if not of_the_run:
                return score(self, plan)
            iteration = int(of_the_run[1])
            mean = 100.0 - abs(iteration - best)
            return score(self, plan).model_copy(update={"mean_return": mean})

        monkeypatch.setattr(Scorer, "score", scripted)

    return choose


def test_the_first_the_best_and_every_end_stay(best_at):
    best_at(4)
    started = train_to(0, cartpole(), "run")
    first = train(cartpole(), "run")
    last = train(cartpole("iterations=9"), "run")
    assert pins("run") == {
        0: ["first weights"],
        2: ["finished here"],
        4: ["best by return over 2 episodes"],
        9: ["finished here"],
    }
    assert kept("run") == [0, 2, 4, 7, 8, 9]
    assert [path.name for path in Path("run/checkpoints/000000").iterdir()] == ["state.safetensors"]
    assert digest_of("run", "first") == started["weights_digest"]
    assert digest_of("run", 2) == digest_of("run", "2") == first["weights_digest"]
    assert digest_of("run", "last") == last["weights_digest"]
    assert evaluate("run", 2, checkpoint="best")["iteration"] == 4
    assert export_run("run", Path("policy.pt2"), 2)["iteration"] == 2


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"checkpoint": 1}, "does not have the checkpoint of iteration 1. It has .* 0, 4, 5, 6"),
        ({"checkpoint": 99}, "does not have the checkpoint of iteration 99"),
        ({"checkpoint": "latest"}, "give first, best, last or an iteration"),
        ({"checkpoint": -1}, "give first, best, last or an iteration"),
        ({"checkpoint": "first", "best": True}, "give one"),
        ({"checkpoint": "best"}, "holds no checkpoint that a periodic evaluation found best"),
    ],
)
def test_a_checkpoint_that_is_not_there_is_explained(options, message):
    train(cartpole("iterations=6", "evaluation.every=null"), "run")
    with pytest.raises(InputError, match=message):
        load_policy("run", **options)


def test_the_user_sees_the_pins_and_releases_one(best_at):
    best_at(6)
    train(cartpole(), "run")
    train(cartpole("iterations=6"), "run")
    assert "pinned      0 (first weights); 2 (finished here); 6 (best" in cli("show", "run").stdout
    assert json.loads(cli("unpin", "run", "2", "--json").stdout)["deleted"]
    assert kept("run") == [0, 4, 5, 6]
    with pytest.raises(InputError, match=r"5 is not pinned. Pinned in .*: 0, 6"):
        unpin("run", 5)
    assert not unpin("run", "last")["deleted"]
    assert History.of("run").summary()["status"] == "finished"
    train(cartpole("iterations=6", "evaluation.final_episodes=3"), "run")
    train(cartpole("iterations=9"), "run")
    assert kept("run") == [0, 7, 8, 9]


@pytest.mark.parametrize(
    "change",
    [
        "evaluation.samples=2",
        "evaluation.episodes=3",
        "evaluation.deterministic=false",
        "evaluation.best_by=success",
        "evaluation.lower_is_better=true",
        "evaluation.env.max_episode_steps=5",
    ],
)
def test_another_way_of_evaluating_keeps_the_old_best_and_the_stop_rule(best_at, change):
    best_at(2)
    stopping = ("iterations=12", "stop.patience=4")
    first = train(cartpole(*stopping), "run")
    best = digest_of("run", "best")
    again = train(cartpole(*stopping, change), "run")
    assert (first["iteration"], again["iteration"]) == (6, 6)
    assert (again["status"], again["reason"]) == ("finished", first["reason"])
    assert digest_of("run", "best") == best

    best_at(9)
    train(cartpole("iterations=12", change), "run")
    assert digest_of("run", 2) == best
    assert History.of("run").checkpoint("best").iteration > 6
    train(cartpole("iterations=12"), "run")
    assert digest_of("run", "best") == best


def test_a_command_with_nothing_to_do_deletes_nothing():
    train(cartpole("iterations=8", "storage.keep_checkpoints=20"), "run")
    before = files_in("run").keys()
    for change in ("seed=0", "storage.keep_rollouts=1", "evaluation.final_episodes=3"):
        assert train(cartpole("iterations=8", change), "run")["status"] == "finished"
        assert files_in("run").keys() >= before


def test_a_finished_run_needs_no_rollouts(caplog):
    summary = train(small(), "run")
    shutil.rmtree("run/rollouts")
    before = files_in("run")
    assert train(small(), "run") == summary
    assert files_in("run") == before
    assert "5 later files in that folder too. The run does not need that" in caplog.text
    assert train(small("iterations=7"), "run")["iteration"] == 7
    assert digest_of("run", 6) == summary["weights_digest"]


def test_going_back_never_writes_over_a_result():
    summary = train(cartpole(), "run")
    Path("run/checkpoints/000002/learner.safetensors").unlink()
    assert train(cartpole(), "run") == summary
    before = files_in("run")
    with pytest.raises(InputError, match=r"would write over the weights.*rllib-lite unpin"):
        train(cartpole("iterations=3"), "run")
    assert files_in("run") == before
    unpin("run", 2)
    assert train(cartpole("iterations=3"), "run")["iteration"] == 3


def test_a_champion_keeps_the_checkpoint_that_was_judged_and_the_true_best(best_at):
    best_at(1)
    tick = retrain(cartpole("iterations=6"), "job")
    judged = digest_of(tick["run"])
    best = digest_of(tick["run"], "best")
    retrain(cartpole("algorithm.learning_rate=1e-9"), "job", keep_runs=1)
    assert not Path(tick["run"]).exists()
    champion = "job/champions/000001"
    assert (digest_of(champion), digest_of(champion, "best")) == (judged, best)
    assert pins(champion) == {
        0: ["first weights"],
        1: ["best by return over 2 episodes"],
        6: ["finished here"],
    }
    with pytest.raises(InputError, match="a champion, which never changes"):
        unpin(champion, 1)
