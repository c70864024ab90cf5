"""Where the roles run, and how many collectors auto takes."""

import pytest
from below_flow import train, train_to
from runs import AUTO, off_policy, small

from rllib_lite import load_config
from rllib_lite.agents.base import StepCost, Traits
from rllib_lite.errors import InputError
from rllib_lite.pipeline.checks.dry_run import dry_run
from rllib_lite.pipeline.checks.placing import placement_of_run
from rllib_lite.pipeline.opening import open_run
from rllib_lite.storage.records import Checkpoint, File, Progress
from rllib_lite.workers import placement
from rllib_lite.workers.placement import choose_placement

CHEAP = StepCost(10e-6, 10e-6, 100)
COMPUTING = StepCost(1e-3, 1e-3, 100)
WAITING = StepCost(10e-3, 50e-6, 100)


@pytest.fixture(autouse=True)
def machine(monkeypatch):
    """Four cores, 16 GiB and no GPU."""
    monkeypatch.setattr(placement, "usable_cores", lambda: 4)
    monkeypatch.setattr(placement, "machine_memory", lambda: 16 * 2**30)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")


def placed(cost, *overrides, **options):
    return choose_placement(
        load_config({"env": {"id": "Pendulum-v1"}}, *overrides), cost, **options
    )


def counts(chosen):
    return "worker process" if chosen.in_worker_process else (chosen.collectors, chosen.learners)


@pytest.mark.parametrize(
    ("cost", "overrides", "expected"),
    [
        (CHEAP, [], "worker process"),
        (CHEAP, ["iterations=100000"], "worker process"),
        (None, [], "worker process"),
        (COMPUTING, [], (4, 1)),
        (COMPUTING, ["iterations=2", "evaluation.final_episodes=10"], "worker process"),
        (COMPUTING, ["iterations=0"], (4, 1)),  # The final evaluation has four chunks.
        (COMPUTING, ["rollout.envs=2", "iterations=200"], (2, 1)),
        (COMPUTING, ["cluster.cpus=2"], (2, 1)),
        (WAITING, [], (8, 1)),
        (WAITING, ["rollout.envs=200"], (20, 1)),  # Half of the memory.
        (WAITING, ["rollout.mode=groups", "rollout.groups=4"], (4, 1)),
        (CHEAP, ["rollout.overlap=true"], (1, 1)),
        (CHEAP, ["cluster.address=auto"], (1, 1)),
        (CHEAP, ["cluster.gpus=1"], (1, 1)),
        (CHEAP, ["cluster.gpus=1", "learner.device=cpu"], "worker process"),
        (CHEAP, ["learner.device=cuda"], (1, 1)),
        (CHEAP, ["learner.workers=2"], (1, 2)),
        (CHEAP, ["learner.workers=0"], (1, 0)),
        (WAITING, ["rollout.workers=3"], (3, 1)),
        (WAITING, ["rollout.workers=30"], (8, 1)),
        (WAITING, ["rollout.workers=0"], (0, 0)),
        (WAITING, ["rollout.workers=0", "cluster.address=auto"], (0, 1)),
    ],
)
def test_where_the_roles_run(cost, overrides, expected):
    assert counts(placed(cost, *overrides)) == expected


def test_ray_is_not_started_to_save_less_time_than_its_start_takes(monkeypatch):
    monkeypatch.setattr(placement, "usable_cores", lambda: 2)
    acrobot = StepCost(60e-6, 60e-6, 100)
    batch = ("rollout.envs=64", "rollout.steps=128")
    # A second collector saves at most a quarter of a second an iteration, and costs 8 s to start.
    assert counts(placed(acrobot, *batch, "iterations=25")) == "worker process"
    assert counts(placed(acrobot, *batch, "iterations=100")) == (2, 1)


def test_the_learner_joins_a_collector_only_if_nothing_calls_for_its_own_process():
    assert placed(WAITING).learner_joins_collector
    for override in ("rollout.overlap=true", "learner.workers=1", "cluster.gpus=1"):
        assert not placed(WAITING, override).learner_joins_collector


def test_only_the_iterations_that_are_left_count():
    chosen = placed(COMPUTING, "iterations=100", "evaluation.final_episodes=10", done=98)
    assert counts(chosen) == "worker process"


def test_a_kept_number_holds_whatever_the_trial_says():
    assert counts(placed(CHEAP, kept_collectors=3)) == (3, 1)
    assert counts(placed(WAITING, kept_collectors=1)) == "worker process"


def test_a_member_of_a_parallel_sweep_takes_one_core_on_ray():
    assert placed(WAITING, apart=True).in_worker_process


@pytest.mark.parametrize("value", ["many", "-1", "1.5", "true"])
def test_a_count_that_is_none_is_refused_in_one_line(value):
    with pytest.raises(InputError, match=r"rollout.workers is \S+; give auto, or a whole number"):
        load_config("cartpole-ppo", f"rollout.workers={value}")


def test_the_trial_times_the_environment_and_the_plan_says_why(tmp_path):
    config = load_config({"env": {"id": "toy_envs:Waiting"}})
    slow = dry_run(config, tmp_path, None)["workers"]
    assert (slow["collectors"], slow["uses_ray"]) == (8, True)
    assert "mostly waiting" in slow["reason"]
    cheap = dry_run(load_config("cartpole-wide"), tmp_path, None)["workers"]
    assert cheap["where"] == "one worker process, without Ray"


@pytest.mark.parametrize(
    ("memory", "has_numba", "collectors"),
    [("null", True, 8), ("lstm", True, 1), ("null", False, 1)],
)
def test_auto_keeps_the_first_number_only_if_it_alters_the_rounding(
    tmp_path, monkeypatch, memory, has_numba, collectors
):
    if not has_numba:
        monkeypatch.setattr("rllib_lite.fast_paths.why_unavailable", lambda _: "it is broken")
    config = small("env.id=toy_envs:Waiting", f"model.memory={memory}", "rollout.envs=8")
    config = load_config(config, "rollout.steps=2", "evaluation.every=null", "iterations=9999")
    train_to(1, config, tmp_path)
    with open_run(load_config(config, *AUTO), tmp_path) as run:
        assert run.workers.collector_count == collectors


def test_a_failed_trial_keeps_the_first_number_since_it_has_not_seen_the_images():
    checkpoint = Checkpoint(
        iteration=1, weights=File(path="", digest="", size=0), weights_digest=""
    )
    progress = Progress(checkpoint=checkpoint, resolved={placement.COLLECTORS: 4})
    config = load_config({"env": {"id": "toy_envs:Spot"}})
    assert counts(placement_of_run(config, Traits(), None, progress)) == (4, 1)


def test_the_environments_do_not_follow_the_collectors(tmp_path, caplog):
    config = load_config("pendulum-sac", "rollout.workers=3")
    assert config.rollout.envs == load_config("pendulum-sac").rollout.envs
    assert dry_run(config, tmp_path, None)["workers"]["collectors"] == config.rollout.envs
    assert "For more, raise rollout.envs" in caplog.text


def test_another_number_of_collectors_is_the_same_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    first = train(off_policy("dqn"))
    assert train(off_policy("dqn", "rollout.workers=2"))["run_dir"] == first["run_dir"]
