"""With their defaults, the algorithms find known answers in any units."""

import numpy as np
import pytest
from below_flow import train
from builders import config_for
from runs import IN_PROCESS, cli, metrics

TASKS = "small_tasks.known_answers"
QUICK = ("evaluation.every=null", "model.hidden=[32, 32]", "learner.threads=1", *IN_PROCESS)
DQN = ("algorithm={type: dqn, learning_rate: 0.001, epsilon_steps: 2000}", "rollout.steps=512")
SMALL_CRITICS = ("algorithm.critic_hidden=[32, 32]", "algorithm.learning_rate=0.003")
SHORT_RUNS = {
    "ppo": ("iterations=4", "rollout.steps=32"),
    "sac": ("iterations=8", "algorithm.minibatch_size=64", *SMALL_CRITICS),
    "dqn": ("iterations=4", "rollout.steps=512", "algorithm.learning_rate=0.003"),
    "iql": ("iterations=1", "algorithm.minibatch_size=64", *SMALL_CRITICS),
}


def random_units(seed):
    """Odd seeds scale rewards up and observations down, and even ones the reverse."""
    rng = np.random.default_rng(seed)
    sign = 1 if seed % 2 else -1
    return {
        "scale": float(10 ** (-sign * rng.uniform(3, 6))),
        "shift": float(rng.uniform(-1000, 1000)),
        "reward_scale": 10_000.0**sign,
        "reward_shift": float(rng.choice([0, -300, 1000])),
    }


@pytest.mark.parametrize(("seed", "is_fast"), [(0, True), (1, True), (2, False)])
@pytest.mark.parametrize("algorithm", SHORT_RUNS)
def test_the_units_do_not_matter(tmp_path, algorithm, seed, is_fast):
    def sign_task(*overrides):
        units = random_units(seed)
        given = (*QUICK, f"seed={seed}", f"learner.fast_path={is_fast}", *overrides)
        return config_for(f"{TASKS}:Sign", *given, continuous=algorithm == "sac", **units)

    data = []
    if algorithm == "iql":
        train(sign_task("iterations=1", "evaluation.final_episodes=1"), tmp_path / "random play")
        data = [f"offline.data={tmp_path / 'random play'}"]
    config = sign_task(f"algorithm.type={algorithm}", *SHORT_RUNS[algorithm], *data)
    assert train(config, tmp_path / "run")["eval_info"]["info.right"] >= 0.97


def test_dqn_learns_the_mean_reward_and_not_the_typical_one(tmp_path):
    summary = train(config_for(f"{TASKS}:Lottery", *QUICK, *DQN, "iterations=10"), tmp_path)
    assert summary["eval_return"] > 4


def test_dqn_does_not_charge_exploration_to_the_best_action(tmp_path):
    summary = train(config_for(f"{TASKS}:Plank", *QUICK, *DQN, "iterations=20"), tmp_path)
    assert summary["eval_return"] == 1


def test_whole_numbers_are_standardised(tmp_path):
    summary = train(config_for(f"{TASKS}:Count", *QUICK, *DQN, "iterations=10"), tmp_path)
    assert summary["eval_return"] >= 0.98


def test_a_wrapper_that_hides_the_bounds_keeps_the_scale(tmp_path):
    given = ("env.wrappers=gymnasium.wrappers:ClipAction", "iterations=8", "rollout.steps=64")
    assert train(config_for(f"{TASKS}:Valve", *QUICK, *given), tmp_path)["eval_return"] > -6


def test_iql_learns_large_rewards_at_once_and_reports_them_as_they_are(tmp_path):
    rows = ["episode,obs,action,reward,terminated"]
    for episode in range(200):
        waits = int(episode % 4 == 0)
        rows.append(f"{episode},0,{waits},{5000 * (1 - waits)},False")
        rows.append(f"{episode},{1 + waits},{episode // 4 % 2},{10_000 * waits},True")
    (tmp_path / "deals.csv").write_text("\n".join(rows))
    given = (f"offline.data={tmp_path / 'deals.csv'}", "algorithm.tau=0.02", "iterations=2")
    config = config_for(f"{TASKS}:Patience", *QUICK, "algorithm.type=iql", *SMALL_CRITICS, *given)
    assert train(config, tmp_path / "run")["eval_return"] == 10_000
    assert 2500 < metrics(tmp_path / "run")[-1]["value"] < 10_000


def test_a_dry_run_fails_with_the_traceback_of_an_environment_that_crashes(tmp_path):
    done = cli("train", f"env.id={TASKS}:BrokenValve", "--dry-run", cwd=tmp_path)
    assert done.returncode == 1
    assert "return 1 / 0" in done.stderr
    assert "rllib_lite/" not in done.stderr
