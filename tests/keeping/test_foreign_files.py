"""We delete or replace only files that we wrote."""

import json
import shutil
from pathlib import Path

import pytest
from below_flow import retrain, train
from runs import brief, cli, files_in, offline

from rllib_lite.errors import InputError
from rllib_lite.jobs.champions import Job
from rllib_lite.jobs.exports import export_run
from rllib_lite.jobs.outputs import replacing
from rllib_lite.jobs.sweeps import members_of, report_path, sweep_storage
from rllib_lite.reports.html.comparison import write_report

CONFIG = brief("CartPole-v1")


def plant(folder, files):
    """Write the user's `files`, and give their contents by path."""
    for name, text in files.items():
        Path(folder, name).parent.mkdir(parents=True, exist_ok=True)
        Path(folder, name).write_text(text)
    return {Path(folder, name): text.encode() for name, text in files.items()}


@pytest.mark.parametrize(
    "files",
    [
        {"journal.jsonl": '{"day": 1}\n', "config.yaml": "mine", "checkpoints/000001/a.pt": "a"},
        {"journal.jsonl": '{"day": 1}\n'},
        {"journal.jsonl": "", "config.yaml": "mine", "metrics.jsonl": "mine"},
        {"journal.jsonl": '{"kind": "run", "distance": 5}\n', "config.yaml": "mine"},
        {"journal.jsonl": '{"kind": "run", "version": 1, "config": {}}\n'},
        {"journal.jsonl": '{"kind": "status", "status": "tired"}\n'},
        {"journal.jsonl": "no newline"},
        {".scratch/notes.txt": "mine"},
        {".lock": "mine"},
    ],
    ids=str,
)
def test_a_folder_of_the_users_is_no_run(files):
    planted = plant("mine", files)
    with pytest.raises(InputError):
        train(CONFIG, "mine")
    assert files_in("mine") == planted


@pytest.mark.parametrize("journal", ["", '{"kind": "ru', '{"kind": "run", "time": 1'])
def test_a_run_that_was_killed_before_its_first_line_is_ours(journal):
    plant("run", {"journal.jsonl": journal, ".scratch/0123456789abcdef.tmp": "half"})
    assert train(CONFIG, "run")["status"] == "finished"


INSIDE_A_RUN = dict.fromkeys(
    [
        "checkpoints/000001/policy.onnx",
        "checkpoints/000000/notes.txt",
        "checkpoints/000001/backup/state.safetensors",
        "checkpoints/000001.safetensors",
        "checkpoints/0000001/notes.txt",
        "rollouts/000001.safetensors",
        "rollouts/000001.csv",
        "imagined/000001/notes.txt",
        "offline/notes.txt",
        ".scratch/notes.txt",
        "history.json",
    ],
    "mine",
)


def test_pruning_leaves_the_users_files_in_a_run():
    train(brief("CartPole-v1", "iterations=1", "evaluation.every=null"), "run")
    planted = plant("run", INSIDE_A_RUN)
    cli("unpin", "run", "1")
    train(brief("CartPole-v1", "iterations=6", "storage.keep_rollouts=1"), "run")
    assert files_in("run").items() >= planted.items()
    assert not Path("run/checkpoints/000001/state.safetensors").exists()
    assert json.loads(cli("show", "run", "--json").stdout)["iteration"] == 6


def test_reading_logs_again_leaves_the_users_files():
    train(CONFIG, "logs")
    train(offline("logs"), "run")
    planted = plant("run", {"offline/notes.txt": "mine"})
    Path("run/offline/training-000001.arrow").unlink()
    assert train(offline("logs", "iterations=3"), "run")["iteration"] == 3
    assert files_in("run").items() >= planted.items()


@pytest.mark.parametrize(
    "files",
    [
        {"history.json": '{"version": 1, "loss": [0.5]}'},
        {"history.json": '{"version": 1, "history": []}', "champion/model.pt": "mine"},
        {"history.json": "[1, 2]"},
        {"champion/model.pt": "mine"},
        {".history.lock": "mine"},
    ],
    ids=str,
)
def test_a_folder_of_the_users_is_no_job(files):
    planted = plant("mine", files)
    with pytest.raises(InputError):
        retrain(CONFIG, "mine")
    assert files_in("mine") == planted


@pytest.mark.parametrize("name", ["champion/model.pt", "champion"])
def test_what_the_user_put_in_place_of_the_champions_link_stays(name):
    retrain(CONFIG, "job")
    Path("job/champion").unlink()
    plant("job", {name: "mine"})
    before = files_in("job")
    for command in (lambda: retrain(CONFIG, "job"), lambda: Job.of("job").roll_back(1)):
        with pytest.raises(InputError, match="holds something else"):
            command()
    assert files_in("job") == before


def test_a_copy_that_followed_the_link_ticks_on_unless_the_user_added_to_it():
    retrain(CONFIG, "job")
    shutil.copytree("job", "copy")
    planted = plant("copy", {"champion/notes.txt": "mine"})
    with pytest.raises(InputError, match="holds something else"):
        retrain(CONFIG, "copy")
    next(iter(planted)).unlink()
    assert retrain(CONFIG, "copy")["tick"] == 2
    assert Path("copy/champion").is_symlink()


def test_keep_runs_deletes_only_our_files_and_a_tick_avoids_the_users_folder():
    retrain(CONFIG, "job")
    names = ["000001/notes.txt", "000001/checkpoints/000002/policy.pt2", "000002/data.csv"]
    planted = plant("job/candidates", dict.fromkeys(names, "mine"))
    assert retrain(CONFIG, "job", keep_runs=1)["tick"] == 3
    left = files_in("job/candidates")
    assert {path: left[path] for path in left if "000003" not in path.parts} == planted


def test_a_sweep_writes_its_report_beside_the_users():
    plant("sweep", {"report.html": "mine"})
    sweep_storage(Path("sweep"))
    members = members_of(CONFIG, {}, [0], Path("sweep"))
    train(CONFIG, members[0].run_dir)
    for is_shared in (True, False, True):
        out = report_path(Path("sweep"), members, is_shared=is_shared)
        assert out.name == "report-2.html"
        write_report([Path("sweep")], out)


@pytest.mark.parametrize("name", ["policy.pt2", "policy.onnx", "report.html"])
def test_an_output_replaces_only_its_like_unless_forced(name):
    def write(force=False):
        if name == "report.html":
            write_report([Path("run")], Path(name), force)
        else:
            export_run("run", Path(name), force=force)

    train(CONFIG, "run")
    Path(name).write_text("mine")
    with pytest.raises(InputError, match="add --force"):
        write()
    assert Path(name).read_text() == "mine"
    write(force=True)
    write()
    assert Path(name).stat().st_size > 1000


def test_an_exported_folder_replaces_only_the_files_of_an_earlier_export():
    def export(files, force=False):
        with replacing(Path("model").absolute(), force) as draft:
            plant(draft, files)

    export({"shard-1": "old", "shard-2": "old"})
    plant("model", {"README.md": "mine"})
    export({"shard-1": "new"})
    contents = {path.name: content for path, content in files_in("model").items()}
    assert contents.keys() == {"shard-1", "README.md", "rllib-lite-export.json"}
    with pytest.raises(InputError, match=r"README.md exists"):
        export({"README.md": "ours"})
    Path("model/rllib-lite-export.json").unlink()
    with pytest.raises(InputError, match="model exists"):
        export({"shard-1": "newer"})
    export({"shard-1": "newer"}, force=True)
    assert Path("model/README.md").read_text() == "mine"
