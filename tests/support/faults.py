"""Each fault that the campaign can inflict. A fault returns once the run has met it."""

import contextlib
import json
import os
import signal
import subprocess
import time

from prefect import get_client
from prefect.states import Cancelling
from runs import cli, eventually

from rllib_lite.storage.history import History
from rllib_lite.storage.store import GROUP_SECONDS


def flow_run_id(victim):
    return History.of(victim.run_dir).status["flow_run_id"]


def flow_run_state(flow_run):
    with get_client(sync_client=True) as client:
        return client.read_flow_run(flow_run).state_name


def rides_out(victim, action, warning):
    """Check that after `action()` the run prints `warning`, and goes on in the same process."""
    process = victim.process
    before = victim.said.count(warning)
    action()
    eventually(lambda: victim.said.count(warning) > before or process.poll() is not None, 120)
    assert victim.said.count(warning) > before, victim.said
    victim.reach(victim.iteration + 1)
    assert victim.process is process


def kill_9(victim):
    dead = flow_run_id(victim)
    victim.kill()
    assert victim.summary()["status"] == "interrupted"
    victim.reach(0)
    eventually(lambda: flow_run_state(dead) == "Crashed")


def ctrl_c(victim):
    victim.stop_with(lambda: os.killpg(victim.process.pid, signal.SIGINT))


def sigterm(victim):
    victim.stop_with(victim.process.terminate)


def cancel(victim):
    flow_run = flow_run_id(victim)
    with get_client(sync_client=True) as client:
        victim.stop_with(lambda: client.set_flow_run_state(flow_run, Cancelling()))
    assert flow_run_state(flow_run) == "Cancelled"


def second_process(victim):
    refused = cli(*victim.arguments, env=victim.env)
    assert (refused.returncode, "is in use by process" in refused.stderr) == (2, True)


def killing(title):
    return lambda victim: rides_out(victim, victim.child(title).kill, "was lost")


def freezing(title):
    return lambda victim: rides_out(victim, victim.child(title).suspend, "gave no answer")


def kill_9_inside_a_group(victim):
    """Kill the run halfway between two commits, when finished iterations are only in memory."""
    victim.reach(victim.iteration + 1)
    victim.reach(victim.iteration + 1)
    time.sleep(GROUP_SECONDS / 2)
    kill_9(victim)


def springing(what, warning):
    return lambda victim: rides_out(victim, lambda: victim.order("trap", what), warning)


def at_write(pattern, when):
    def order(victim):
        victim.descendants()
        victim.order("boundary", json.dumps([pattern, when, victim.process.pid]))

    def strikes_new_attempt(victim):
        victim.kill()
        victim.start()
        order(victim)
        too_late = victim.started_at + 3
        eventually(lambda: victim.process.poll() is not None or victim.iteration > too_late, 300)
        return victim.process.poll() is not None

    def fault(victim):
        if ".scratch" in pattern:
            # Of quick iterations, only an attempt's first writes one, and not even that if the
            # attempt before has collected for it.
            assert any(strikes_new_attempt(victim) for _ in range(3)), victim.said
        else:
            order(victim)
        assert victim.process.wait(300) == -signal.SIGKILL, victim.said
        (victim.folder / "boundary").unlink()

    return fault


def damaging(folder, how):
    def fault(victim):
        victim.kill()
        progress = History.of(victim.run_dir).progress()
        file = progress.batches[-1] if folder == "batch" else progress.checkpoint.weights
        path = victim.run_dir / file.path
        data = path.read_bytes()
        path.unlink()
        if how != "deleted":
            path.write_bytes(data[:-9] if how == "truncated" else data[:-9] + b"123456789")
        victim.reach(0)
        assert file.path in victim.said

    return fault


def full_disk(victim):
    """Needs the run directory on a small file system of its own."""
    filler = victim.run_dir.parent / "filler"
    deadline = time.monotonic() + 60
    while victim.process.poll() is None and time.monotonic() < deadline:
        with contextlib.suppress(OSError), filler.open("ab", buffering=0) as file:
            while True:
                file.write(bytes(2**20))
    assert victim.process.wait(1) == 1
    assert "error: the disk is full" in victim.said
    filler.unlink()


@contextlib.contextmanager
def small_disk(folder):
    folder.mkdir(parents=True)
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=200m", "none", folder], check=True)
    try:
        yield
    finally:
        subprocess.run(["umount", "--lazy", folder], check=True)


FAULTS = {
    "kill -9": kill_9,
    "kill -9 inside a group": kill_9_inside_a_group,
    "Ctrl-C": ctrl_c,
    "SIGTERM": sigterm,
    "Cancel": cancel,
    "second process": second_process,
    "collector killed": killing("ray::collector"),
    "learner killed": killing("ray::learner"),
    "collector frozen": freezing("ray::collector"),
    "learner frozen": freezing("ray::learner"),
    "raylet killed": killing("raylet/raylet"),
    "GCS killed": killing("gcs_server"),
    "environment raises": springing("raise", "the simulator hiccuped"),
    "environment gives NaN": springing("nan", "reward holds NaN"),
    "simulator crashes its process": springing("crash", "was lost"),
    "simulator freezes in native code": springing("freeze", "gave no answer"),
    "disk full": full_disk,
    **{
        f"{what} {how}": damaging(what, how)
        for what in ("batch", "checkpoint")
        for how in ("truncated", "altered", "deleted")
    },
    **{
        f"kill -9 {when} writing {what}": at_write(pattern, when)
        for when in ("before", "after")
        for what, pattern in {
            "a collector's part": "*/.scratch/*.arrow",
            "open episodes": "*/episodes-*.arrow",
            "the batch": "*/rollouts/*",
            "the verdicts": "*/groups/*",
            "the checkpoint": "*/state.safetensors",
            "the learner's state": "*/learner.safetensors",
            "an evaluation": "*/evaluations/*",
            "the journal": "*/journal.jsonl",
            "the metrics": "*/metrics.jsonl",
        }.items()
    },
    "kill -9 while pruning": at_write("*/checkpoints/??????", "before"),
}
ONLY_ON_RAY = ("learner killed", "learner frozen", "raylet killed", "GCS killed")
"""In the worker process, the learner's fate is the collector's."""
