from datetime import timedelta
from pathlib import Path

import pytest

from rllib_lite.config.schedules import load_schedules
from rllib_lite.errors import InputError
from rllib_lite.hosting.scheduling import prefect_schedule


def load(folder, *entries):
    lines = "".join(f"  - {{{entry}}}\n" for entry in entries)
    (folder / "schedules.yaml").write_text(f"schedules:\n{lines}")
    return [prefect_schedule(one) for one in load_schedules(folder / "schedules.yaml")]


def test_the_example_becomes_prefects_schedules():
    example = load_schedules(Path(__file__).parents[2] / "infra/schedules.yaml")
    nightly, often = map(prefect_schedule, example)
    assert (nightly.schedule.cron, nightly.schedule.timezone) == ("0 2 * * *", "Europe/Berlin")
    assert (nightly.parameters["keep_runs"], nightly.parameters["skip_unchanged"]) == (14, True)
    assert (often.schedule.interval, often.parameters["overrides"]) == (
        timedelta(hours=6),
        ["iterations=20"],
    )


@pytest.mark.parametrize(
    ("text", "seconds"), [("90", 90), ("30s", 30), ("15m", 900), ("1.5 hours", 5400), ("1d", 86400)]
)
def test_intervals_and_a_config_beside_the_file(tmp_path, text, seconds):
    (tmp_path / "mine.yaml").write_text("env: {id: CartPole-v1}")
    (found,) = load(tmp_path, f"name: a, config: mine.yaml, interval: {text}")
    assert found.schedule.interval.total_seconds() == seconds
    assert found.parameters["config_path"] == str(tmp_path / "mine.yaml")


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ("name: b", "give either cron"),
        ("name: b, interval: 1h, cron: '* * * * *'", "give either cron"),
        ("name: b, interval: 5ms", "such as 90s"),
        ("name: b, interval: 1M", "such as 90s"),
        ("name: b, interval: 0", "such as 90s"),
        ("name: b, cron: '0 25 * * *'", "give minute, hour"),
        ("name: b, cron: '0 0 30 2 *'", "give minute, hour"),
        ("name: b, cron: '0 0 2 * * *'", "give minute, hour"),
        ("name: b, cron: '0 2 * * *', timezone: Europe/Berln", "Did you mean Europe/Berlin"),
        ("name: A, interval: 1h", "schedule 2: the name A is taken"),
        ("name: ../b, interval: 1h", "use up to 80 letters"),
        ("name: b, intervall: 1h", "Did you mean interval"),
        ("name: b, interval: 1h, overrides: [seed=-1]", "schedule 2: seed is -1"),
    ],
)
def test_a_bad_schedule_is_named(tmp_path, entry, message):
    with pytest.raises(InputError, match=message):
        load(
            tmp_path, "name: a, config: cartpole-ppo, interval: 1", f"config: cartpole-ppo, {entry}"
        )
