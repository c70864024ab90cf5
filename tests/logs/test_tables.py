"""Each messy table gives the clean one's transitions, or a message with a count and a row."""

import csv
import json
import random
from datetime import datetime, timedelta

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from gymnasium import spaces
from hypothesis import given, settings
from hypothesis import strategies as st

from rllib_lite.config.sections.offline import OfflineConfig
from rllib_lite.data import Batch
from rllib_lite.data.fields import End
from rllib_lite.errors import InputError
from rllib_lite.offline import logs_of
from rllib_lite.offline.base import LogRequirements
from rllib_lite.offline.importing import import_logs
from rllib_lite.storage import storage_at

SPACES = spaces.Box(-1e3, 1e3, (2,)), spaces.Box(-1, 1, (1,))
CLEAN = [
    ([10, 11, 12, 13, 13], "TERMINATED", 46),
    ([20, 21, 22, 23], "TRUNCATED", 86),
    ([30, 31, 32, 33, 33], "TERMINATED", 126),
]


def table():
    """An observation and its reward are 10 times the episode, plus the step."""
    return [
        {
            "episode": episode,
            "step": step,
            "obs_0": 10 * episode + step,
            "obs_1": 0.5,
            "action": step / 4,
            "reward": 10 * episode + step,
            "terminated": step == 3 and episode != 2,
            "truncated": step == 3 and episode == 2,
        }
        for episode in (1, 2, 3)
        for step in range(4)
    ]


def without(rows, *names):
    return [{key: value for key, value in row.items() if key not in names} for row in rows]


def save(rows, path):
    if path.suffix == ".parquet":
        pq.write_table(pa.Table.from_pylist(rows), path)
    elif path.suffix == ".jsonl":
        path.write_text("".join(json.dumps(row, default=str) + "\n" for row in rows))
    else:
        with path.open("w", newline="") as file:
            writer = csv.DictWriter(file, rows[0])
            writer.writeheader()
            writer.writerows(rows)
    return path


def batch_from(path, both=SPACES, **settings):
    (run := path.parent / "run").mkdir(exist_ok=True)
    config = OfflineConfig(data=str(path), holdout=0, **settings)
    files = import_logs(storage_at(run), config, LogRequirements(both, masks=False, rewards=True))
    return Batch.concat([Batch.read(run / file.path) for file in files])


def pieces(path, **settings):
    """Each one's observations with the last, its end and its episode's return."""
    batch = batch_from(path, **settings)
    seen, rows = batch.steps["obs"][:, 0].split(batch.lengths.tolist()), batch.rows
    each = zip(seen, rows["final_obs"], rows["end"], rows["episode_return"].tolist(), strict=True)
    return [
        ([*own.tolist(), float(last[0])], End(int(end)).name, None if np.isnan(total) else total)
        for own, last, end, total in each
    ]


@pytest.fixture
def read(tmp_path):
    return lambda rows, name="log.csv", **settings: pieces(save(rows, tmp_path / name), **settings)


@pytest.mark.parametrize("name", ["log.csv", "log.jsonl", "log.parquet"])
@pytest.mark.parametrize(
    "form", ["plain", "shuffled", "lists", "times", "text ids", "no step", "no episode", "done"]
)
def test_other_forms_give_the_clean_result(read, caplog, name, form):
    rows = table()
    if form == "lists":
        rows = without(
            [row | {"Observation": [row["obs_0"], 0.5]} for row in rows], "obs_0", "obs_1"
        )
    for row in rows if form == "times" else ():
        row["timestamp"] = datetime(2026, 1, row["episode"]) + timedelta(minutes=row.pop("step"))
    for row in rows if form == "text ids" else ():
        row["Episode ID"] = f"run-{row.pop('episode')}"
    for row in rows if form == "done" else ():
        row["done"] = int(row.pop("terminated") or row["truncated"])
    if form.startswith("no "):
        rows = without(rows, form[3:])
    elif form != "plain":
        random.Random(0).shuffle(rows)
    assert read(rows, name) == CLEAN
    assert ("has no column episode" in caplog.text) if form == "no episode" else not caplog.text


@pytest.mark.parametrize(
    "form", ["%d.%m.%Y %H:%M", "%m/%d/%Y %I:%M %p", "%Y/%m/%d %H:%M", "%d %b %Y %H:%M"]
)
def test_times_are_spelled_in_any_way_that_is_clear(read, form):
    first = datetime(2026, 1, 30, 22)
    rows = [row | {"step": f"{first + timedelta(hours=row['step']):{form}}"} for row in table()]
    assert read(rows[::-1]) == CLEAN


def test_a_spreadsheets_csv(tmp_path):
    text = (
        save(table(), tmp_path / "log.csv").read_text().upper().replace(",", ";").replace(".", ",")
    )
    (tmp_path / "log.csv").write_text(f"Plant log\n\n{text}\n\n", "utf-16")
    assert pieces(tmp_path / "log.csv") == CLEAN


def test_columns_are_mapped_by_name_and_by_pattern(read):
    names = {"episode": "Batch No", "obs_0": "sensor_2", "obs_1": "sensor_10", "action": "valve"}
    rows = [{names.get(key, key): value for key, value in reversed(row.items())} for row in table()]
    assert (
        read(rows, columns={"episode": "Batch No", "obs": "sensor_*", "action": ["valve"]}) == CLEAN
    )
    with pytest.raises(InputError, match=r"no column obs; say in offline\.columns\.obs.*sensor_10"):
        read(rows)
    with pytest.raises(InputError, match=r"columns\.obs is sensr_2, .* Did you mean sensor_2"):
        read(rows, columns={"obs": "sensr_2"})
    with pytest.raises(InputError, match="has 1 numbers, in sensor_2, and its space 2"):
        read(rows, columns={"obs": "sensor_2", "action": "valve"})


def test_the_last_observation_comes_from_next_obs_or_from_a_row_of_its_own(read, caplog):
    expected = [([*own[:4], own[3] + 1], end, total) for own, end, total in CLEAN]
    following = [row | {"next_obs_0": row["obs_0"] + 1, "next_obs_1": 0.5} for row in table()]
    assert read(following) == expected
    empty = dict.fromkeys(("action", "reward", "terminated", "truncated"))
    closing = [row | empty | {"step": 4, "obs_0": row["obs_0"] + 1} for row in table()[3::4]]
    assert (read(table() + closing), caplog.text) == (expected, "")
    del following[1]
    assert read(without(following, "step"))[:2] == [
        ([10, 11], "CUT", None),
        ([12, 13, 14], "TERMINATED", None),
    ]
    assert "1 row whose next_obs is not the next row's obs, first at" in caplog.text


def test_no_transition_spans_a_gap(read, caplog):
    rows = table()
    assert read(rows[:2] + rows[3:8] + rows[9:]) == [
        ([10, 11], "CUT", None),
        ([13, 13], "TERMINATED", None),
        CLEAN[1],
        ([31, 32, 33, 33], "TERMINATED", None),
    ]
    assert "2 gaps in the steps of an episode, first at" in caplog.text
    assert "log.csv, line 4." in caplog.text


def test_an_episode_with_no_end_is_cut(read, caplog):
    assert read(table()[:3] + table()[4:]) == [([10, 11, 12], "CUT", None), *CLEAN[1:]]
    assert "1 episode with no end, first at" in caplog.text


@pytest.mark.parametrize("name", ["log.csv", "log.parquet"])
@pytest.mark.parametrize("column", ["obs_1", "action", "reward", "step", "episode"])
@pytest.mark.parametrize("value", [None, float("nan")])
def test_a_row_with_a_missing_value_is_left_out(read, caplog, name, column, value):
    rows = table()
    rows[2][column] = value
    before = [10, 11, 12] if column in ("action", "reward") else [10, 11]
    assert read(rows, name) == [(before, "CUT", None), ([13, 13], "TERMINATED", None), *CLEAN[1:]]
    assert "1 row with a missing or infinite value, first at" in caplog.text
    assert ("line 4." if name == "log.csv" else "row 3.") in caplog.text


def test_actions_beyond_their_bounds_are_clipped_and_counted(tmp_path, caplog):
    rows = table()
    rows[1]["action"], rows[5]["action"] = 7, -1.5
    actions = batch_from(save(rows, tmp_path / "log.csv")).steps["action"][:, 0]
    assert actions[[1, 5]].tolist() == [1, -1]
    assert "2 steps with an action beyond its bounds, first at" in caplog.text
    assert "line 3." in caplog.text
    with pytest.raises(InputError, match=r"8 steps with an action that is not in Discrete.*line 3"):
        batch_from(tmp_path / "log.csv", (SPACES[0], spaces.Discrete(2)))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda rows: rows + rows[4:6], r"2 rows with the episode and the step of another.*line 6"),
        (
            lambda rows: without(rows[::2] + rows[1::2], "step"),
            r"3 rows apart from the rest.*line 8",
        ),
        (
            lambda rows: without([rows[0], rows[2], rows[1]], "episode"),
            r"1 row out of order.*line 4",
        ),
        (
            lambda rows: [rows[0] | {"terminated": True}, *rows[1:]],
            "after whose end the episode goes on",
        ),
        (
            lambda rows: [*rows[:3], rows[3] | {"reward": "high"}],
            "line 5: reward is 'high'; give a number",
        ),
        (
            lambda rows: [row | {"step": "01/02/2026"} for row in rows],
            "a time whose month is clear",
        ),
        (lambda rows: [row | {"reward": "(1.5)"} for row in rows], "reward is '.1.5.'; give a"),
        (lambda rows: [row | {"reward": None} for row in rows], "12 rows with a value missing"),
        (
            lambda rows: [row | {"state": 1} for row in rows],
            "both obs_0 and state .* could be the obs",
        ),
        (lambda rows: rows[::4], "no step whose outcome is known"),
    ],
)
def test_what_is_ambiguous_is_refused(read, change, message):
    with pytest.raises(InputError, match=message):
        read(change(table()))


def test_a_missing_flag_joins_no_episodes_and_a_blank_one_is_false(read, caplog):
    rows = without(table(), "episode", "step")
    assert read([row | {"terminated": row["terminated"] or None} for row in rows]) == CLEAN
    rows[3]["terminated"] = None
    assert read(rows) == [([10, 11, 12, 13], "CUT", None), (*CLEAN[1][:2], None), CLEAN[2]]
    assert "1 row with a missing or infinite value" in caplog.text


def test_no_terminal_reward_is_lost(tmp_path, caplog):
    rows = [row | {"next_obs_0": row["obs_0"] + 1, "next_obs_1": 0.5} for row in table()[:4]]
    rows[3] |= {"next_obs_0": None, "next_obs_1": None}
    assert (pieces(save(rows, tmp_path / "log.csv")), caplog.text) == (CLEAN[:1], "")
    rows = table()[:4]
    rows[3]["action"] = None
    assert batch_from(save(rows, tmp_path / "log.csv")).steps["reward"].tolist() == [10, 11, 25]
    assert "1 row with a reward and no action" in caplog.text


def test_what_may_be_another_column_is_not_taken_in_silence(read, caplog):
    with pytest.raises(InputError, match=r"column t of .* may or may not be the time"):
        read(without([row | {"T": 20.5 - row["step"]} for row in table()], "step"))
    assert read([row | {"obs_temp": 1} for row in table()]) == CLEAN
    assert "is without obs_temp" in caplog.text


def test_one_short_distance_makes_no_gaps_of_the_others(read):
    rows = [row | {"step": 5 * row["step"]} for row in table()]
    rows[3]["step"] = 11
    assert read(rows) == CLEAN


def test_the_tables_of_a_list_have_one_order_of_columns(tmp_path):
    rows = [{key.replace("obs_0", "obs_a"): value for key, value in row.items()} for row in table()]
    turned = [dict(reversed(row.items())) for row in rows]
    paths = [str(save(own, tmp_path / f"{at}.csv")) for at, own in enumerate((rows, turned))]
    both = logs_of(OfflineConfig(data=paths, columns={"obs": "obs_*"}))
    firsts = [
        next(own.pieces(LogRequirements(SPACES, False, True), tmp_path / "spill")) for own in both
    ]
    assert [piece.obs[0][0].tolist() for piece in firsts] == [[10, 0.5]] * 2


def test_an_episode_that_goes_on_in_the_next_file_has_no_return(tmp_path):
    (tmp_path / "logs").mkdir()
    for at in (0, 2):
        save(without(table()[at : at + 2], "step"), tmp_path / f"logs/{at}.csv")
    assert pieces(tmp_path / "logs") == [
        ([10, 11], "CUT", None),
        ([12, 13, 13], "TERMINATED", None),
    ]


def test_files_of_a_folder_are_not_joined_into_one_episode(tmp_path):
    (tmp_path / "logs").mkdir()
    for at in (0, 4):
        rows = without(table()[at : at + 3], "step", "terminated", "truncated")
        save([row | {"episode": 0} for row in rows], tmp_path / f"logs/{at}.csv")
    assert [own for own, *_ in pieces(tmp_path / "logs")] == [[10, 11, 12], [20, 21, 22]]


@settings(max_examples=40, derandomize=True, deadline=None, database=None)
@given(st.randoms())
def test_no_transition_ever_joins_two_episodes(tmp_path_factory, rng):
    rows = [row for row in table() if rng.random() < 0.8 or row["episode"] == 2]
    for row in rng.sample(rows, 2):
        row[rng.choice(list(row))] = None
    rng.shuffle(rows)
    try:
        found = pieces(save(rows, tmp_path_factory.mktemp("log") / "log.jsonl"))
    except InputError as error:
        assert "no step whose outcome" in str(error)
        return
    for seen, end, _ in found:
        assert set(np.diff(seen[:-1] if end == "TERMINATED" else seen)) <= {1}


def test_spaces_come_from_the_values_or_the_config(tmp_path, caplog):
    def spaces_of(rows, **settings):
        path = save(rows, tmp_path / "log.csv")
        return logs_of(OfflineConfig(data=str(path), **settings))[0].spaces()

    assert spaces_of(table()) == (spaces.Box(-np.inf, np.inf, (2,)), spaces.Box(0, 0.75))
    assert "If not, set offline.action_space" in caplog.text
    choices = [row | {"action": row["step"]} for row in table()]
    assert spaces_of(choices)[1] == spaces.Discrete(4)
    assert spaces_of(choices, action_space={"low": -5, "high": [5]})[1] == spaces.Box(-5, 5)
    assert spaces_of(choices, action_space={"n": 9})[1] == spaces.Discrete(9)
