"""A column has one role, and is matched by its name wherever it stands."""

import subprocess
import sys

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq
import pytest
from below_flow import train
from gymnasium import spaces
from runs import offline

from rllib_lite import load_policy
from rllib_lite.config.sections.offline import OfflineConfig
from rllib_lite.data import Batch
from rllib_lite.errors import InputError
from rllib_lite.offline import columns_of
from rllib_lite.offline.base import LogRequirements
from rllib_lite.offline.importing import import_logs
from rllib_lite.storage import storage_at

JANUARY = ("s_temp,s_flow,action,reward,terminated", "1,2,0,0,1")
FEBRUARY = ("action,S_Flow,s_temp,reward,terminated", "0,2,1,0,1")
TRAINED_ON = {"obs": ["s_temp", "s_flow"], "action": ["action"]}


@pytest.fixture
def columns_for(write):
    def find(header, policy_columns=None, **columns):
        path = write(header, ",".join("1" for _ in header.split(",")))
        return columns_of(OfflineConfig(data=path, columns=columns), policy_columns)

    return find


@pytest.mark.parametrize(
    ("header", "columns", "obs", "action"),
    [
        ("x_a,x_b,x_valve", {"obs": "x_*", "action": "x_valve"}, "x_a x_b", "x_valve"),
        ("x_a,x_gain,action", {"obs": "x_*", "reward": "x_gain"}, "x_a", "action"),
        ("episode,step,b,a,action,reward,done,timeouts", {"obs": "*"}, "b a", "action"),
        ("step,time,t,temp,action,episode_starts", {"obs": "*"}, "temp", "action"),
        ("step,s10,s2,action", {"obs": "s*"}, "s2 s10", "action"),
        ("s0,s_next_0,action", {"obs": "s*", "next_obs": "s_next_*"}, "s0", "action"),
        ("s_a,s_next_a,action", {"obs": "s*"}, "s_a", "action"),
        ("obs_0,next_obs_0,action", {"obs": "*obs*"}, "obs_0", "action"),
        ("x_a,x_u1,x_u2", {"obs": "x_*", "action": "x_u*"}, "x_a", "x_u1 x_u2"),
        ("x_s1,x_u", {"obs": "x_s*", "action": "x_*"}, "x_s1", "x_u"),
        ("x_a,x_valve,y_valve", {"obs": "x_*", "action": "*_valve"}, "x_a", "x_valve y_valve"),
        ("obs,actions,action_prob,action_logp", {"action": "action*"}, "obs", "actions"),
        ("obs,thrust,t,terminated", {"action": "t*"}, "obs", "thrust"),
        ("t,temp,action", {"obs": ["t*", "t"]}, "temp t", "action"),
        ("obs[1],obs[0],action", {"obs": ["obs[1]", "obs[0]"]}, "obs[1] obs[0]", "action"),
    ],
)
def test_a_pattern_takes_no_column_that_has_another_role(columns_for, header, columns, obs, action):
    assert columns_for(header, **columns) == {"obs": obs.split(), "action": action.split()}


def test_a_policy_cannot_read_its_action_from_its_observation(tmp_path):
    rng = np.random.default_rng(0)
    columns = {
        "episode": np.arange(400) // 10,
        "tank_level": rng.random(400),
        "tank_temp": rng.random(400),
        "tank_valve": rng.integers(2, size=400),
    }
    pq.write_table(pa.table(columns), tmp_path / "tank.parquet")
    config = offline(
        tmp_path / "tank.parquet",
        "offline.columns={obs: tank_*, action: tank_valve}",
        "algorithm.updates=100",
        "algorithm.learning_rate=0.01",
    )
    summary = train(config, tmp_path / "run")
    assert load_policy(tmp_path / "run").observation_space.shape == (2,)
    assert summary["held_out_loss"] == pytest.approx(np.log(2), abs=0.1)


def test_a_column_left_out_for_its_name_alone_is_named(write, read_pieces, caplog):
    read_pieces(write("step,time,a,next_a,action,reward,done", "0,5,1,2,0,0,1"), obs="*")
    assert "offline.columns.obs leaves out time, next_a of" in caplog.text


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"obs": ["a", "b"], "action": "B"}, "names b both as obs and as action"),
        ({"obs": "a", "terminated": "b", "truncated": "b"}, "both as terminated and as truncated"),
        ({"obs": ["a", "a"]}, "names a twice"),
        ({"obs": ["a", "action"]}, "action would be the action of .* but it is in the obs"),
        ({"obs": "act*"}, "matches only columns .* that have another role"),
        ({"obs": "?", "action": "?"}, "matches only columns .* that have another role"),
    ],
)
def test_two_roles_for_one_column_are_refused(columns_for, columns, message):
    with pytest.raises(InputError, match=message):
        columns_for("a,b,action", **columns)


def test_a_later_file_is_read_in_the_order_that_the_policy_was_trained_on(write, tmp_path):
    january = OfflineConfig(data=write(*JANUARY), columns={"obs": "s_*"})
    assert columns_of(january) == TRAINED_ON

    february = OfflineConfig(data=write(*FEBRUARY), columns={"obs": "s_*"}, holdout=0)
    assert columns_of(february)["obs"] == ["s_flow", "s_temp"]
    assert columns_of(february, TRAINED_ON) == TRAINED_ON

    wanted = LogRequirements(
        (spaces.Box(0, 9, (2,)), spaces.Discrete(2)), masks=False, rewards=True
    )
    (file,) = import_logs(storage_at(tmp_path), february, wanted, TRAINED_ON)
    assert Batch.read(tmp_path / file.path).steps["obs"].tolist() == [[1, 2]]


@pytest.mark.parametrize("columns", [{}, {"obs": "x*"}, {"obs": ["s_flow", "s_temp"]}])
def test_the_policys_columns_count_above_the_config(columns_for, columns):
    assert columns_for("obs,s_flow,s_temp,action", TRAINED_ON, **columns) == TRAINED_ON


def test_a_new_column_is_left_out_with_a_warning(write, read_pieces, caplog):
    path = write(
        "s_new,s_flow,s_temp,next_s_flow,next_s_new,next_s_temp,action,reward", "9,2,1,4,9,3,0,0"
    )
    (piece,) = read_pieces(path, TRAINED_ON, obs="s_*", next_obs="next_*")
    assert piece.obs[0].tolist() == [[1, 2], [3, 4]]
    assert "is read without s_new, because the policy's obs is s_temp, s_flow" in caplog.text


@pytest.mark.parametrize(
    ("header", "columns", "message"),
    [
        ("s_temp,s_rate,action", {"obs": "s_*"}, "has no column s_flow"),
        ("s_temp,s_flow,valve", {}, "has no column action"),
        ("s_temp,s_flow,action", {"obs": "s_temp"}, "but the policy was trained on s_temp, s_flow"),
        ("s_temp,s_flow,x,action", {"obs": ["s_*", "x"]}, "but the policy was trained on"),
        ("s_temp,s_flow,action", {"reward": "s_flow"}, "s_flow is the reward .* in its obs"),
    ],
)
def test_other_columns_than_the_policys_are_refused(columns_for, header, columns, message):
    with pytest.raises(InputError, match=message):
        columns_for(header, TRAINED_ON, **columns)


@pytest.mark.parametrize(
    ("following", "next_obs"),
    [
        ("next_s_flow,next_s_temp", "next_*"),
        ("s_next_flow,s_next_temp", "s_next_*"),
        ("s_flow_next,s_temp_next", ["s_flow_next", "s_temp_next"]),
        ("after_flow,after_temp", "after_*"),
        ("q,p", ["p", "q"]),
        ("next_obs_1,next_obs_0", None),
    ],
)
def test_next_obs_follows_the_order_of_obs(write, read_pieces, following, next_obs):
    path = write(f"s_temp,s_flow,{following},action,reward", "1,2,4,3,0,0")
    (piece,) = read_pieces(path, obs="s_*", next_obs=next_obs)
    assert piece.obs[0].tolist() == [[1, 2], [3, 4]]


def test_two_lists_pair_by_position_in_the_policys_order(write, read_pieces):
    path = write("s_flow,s_temp,q,p,action,reward", "2,1,4,3,0,0")
    (piece,) = read_pieces(path, TRAINED_ON, obs=["s_flow", "s_temp"], next_obs=["q", "p"])
    assert piece.obs[0].tolist() == [[1, 2], [3, 4]]


@pytest.mark.parametrize(
    ("header", "policy_columns"),
    [
        ("s_temp,s_flow,next_p,next_q,action", None),
        ("s_temp,s_flow,next_s_temp,action", None),
        ("s_flow,s_temp,next_0,next_1,action", TRAINED_ON),
    ],
)
def test_next_obs_that_cannot_be_paired_is_refused(columns_for, header, policy_columns):
    with pytest.raises(InputError, match=r"no next_obs column .* is named after .*s_flow"):
        columns_for(header, policy_columns, obs="s_*", next_obs="next_*")


def test_later_tables_of_a_list_are_matched_by_name(write, read_pieces, caplog):
    january = write(*JANUARY, name="january.csv")
    wider = write(FEBRUARY[0] + ",s_new", FEBRUARY[1] + ",9", name="wider.csv")
    pieces = read_pieces([january, wider], obs="s_*")
    assert [piece.obs[0][0].tolist() for piece in pieces] == [[1, 2], [1, 2]]
    assert "wider.csv is read without s_new" in caplog.text

    narrower = write("s_temp,action,reward", "1,0,0", name="narrower.csv")
    with pytest.raises(InputError, match=r"narrower\.csv has no column s_flow"):
        columns_of(OfflineConfig(data=[january, narrower], columns={"obs": "s_*"}))


def save_as(ending, csv_path):
    """Replace a CSV file with the same table in another format."""
    table = pyarrow.csv.read_csv(csv_path)
    csv_path.unlink()
    path = csv_path.with_suffix(ending)
    if ending == ".parquet":
        pq.write_table(table, path)
    elif ending == ".jsonl":
        path.write_text("\n".join(map(str, table.to_pylist())).replace("'", '"'))
    else:
        pyarrow.csv.write_csv(table, path)


@pytest.mark.parametrize("ending", [".csv", ".jsonl", ".parquet"])
def test_the_files_of_a_folder_are_matched_by_name(write, read_pieces, tmp_path, ending):
    write(*JANUARY, name="logs/a.csv")
    write(FEBRUARY[0] + ",note", FEBRUARY[1] + ",unread", name="logs/b.csv")
    save_as(ending, tmp_path / "logs/b.csv")
    pieces = read_pieces(str(tmp_path / "logs"), obs="s_*")
    assert [piece.obs[0][0].tolist() for piece in pieces] == [[1, 2], [1, 2]]


@pytest.mark.parametrize("ending", [".csv", ".jsonl", ".parquet"])
@pytest.mark.parametrize("column", ["s_flow", "action", "reward", "terminated"])
def test_a_file_that_lacks_a_column_is_refused(write, read_pieces, tmp_path, ending, column):
    write(JANUARY[0], "1,2,0,0,0", JANUARY[1], name="logs/a.csv")
    write(JANUARY[0].replace(column, "other"), JANUARY[1], name="logs/b.csv")
    save_as(ending, tmp_path / "logs/b.csv")
    with pytest.raises(InputError, match=rf"b\{ending} has no column {column}, which other files"):
        read_pieces(str(tmp_path / "logs"), obs="s_*")


def test_json_may_give_a_flag_only_where_it_is_true(write, read_pieces, tmp_path):
    step = '{"obs": 1, "action": 0, "reward": 0}'
    write(step, step.replace("}", ', "terminated": true}'), name="logs/a.jsonl")
    write(step, step, name="logs/b.jsonl")
    assert [piece.end for piece in read_pieces(str(tmp_path / "logs"))] == ["terminated", "cut"]


def test_data_without_a_table_has_no_columns(write, tmp_path):
    write("{}", name="data/metadata.json")
    assert columns_of(OfflineConfig(data=str(tmp_path)), TRAINED_ON) == {}


def test_finding_the_columns_imports_no_torch(write):
    script = (
        "import sys\n"
        "from rllib_lite.config.sections.offline import OfflineConfig\n"
        "from rllib_lite.offline import columns_of\n"
        "assert columns_of(OfflineConfig(data=sys.argv[1]))\n"
        "assert 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", script, write("obs,action", "1,0")], check=True)
