"""The fault campaign on a run in a bucket, and machines that vanish. `make s3` runs it."""

import contextlib
import fnmatch
import itertools
import os
import random
import re
import shutil
import signal
import time

import pytest
from below_flow import train
from faults import FAULTS, ONLY_ON_RAY
from ray_nodes import RayNodes
from runs import IN_PROCESS, SMALL, cli, eventually
from served import Served
from stores.objects import client, contents
from stores.servers import SECRET, Proxy, error
from victims import Victim

from rllib_lite import load_config
from rllib_lite.storage.history import History
from rllib_lite.storage.places import place

pytestmark = pytest.mark.slow
RUN = (
    *("cartpole-ppo", *SMALL, "env.id=toy_envs:Trapped", "env.kwargs.id=CartPole-v1"),
    *(
        "faults.collect_seconds=20",
        "faults.train_seconds=20",
        "faults.evaluate_seconds=20",
        "faults.backoff_seconds=0.5",
    ),
    # So that a length which is chosen at the end changes nothing before it.
    *("algorithm.learning_rate_schedule=constant", "algorithm.clip_schedule=constant"),
)


class Machine(Victim):
    """A run on a simulated machine, which has its own cache and its own proxy to the bucket."""

    def __init__(self, folder, arguments, env, address, port):
        self.proxy = Proxy(port)
        variables = self.proxy.variables | {"RLLIB_LITE_CACHE_DIR": str(folder / "cache")}
        super().__init__(folder, arguments, env | variables, place(address))

    @property
    def iteration(self):
        with contextlib.suppress(FileNotFoundError):
            journal = (self.run_dir / "journal.jsonl").read_bytes()
            iterations = re.findall(
                rb'"kind": "iteration", "time": [\d.]+, "iteration": (\d+)', journal
            )
            if iterations:
                self.seen = int(iterations[-1])
        return getattr(self, "seen", 0)

    def signal_all(self, number):
        for process in self.descendants():
            with contextlib.suppress(Exception):
                process.send_signal(number)
        self.process.send_signal(number)

    def __exit__(self, *error):
        super().__exit__()
        self.proxy.__exit__()


@pytest.fixture
def machine(tmp_path, prefect, bucket, s3_port, monkeypatch):
    monkeypatch.setenv("TRAP", str(tmp_path / "never set"))
    with contextlib.ExitStack() as stack:
        yield lambda name, *arguments: stack.enter_context(
            Machine(tmp_path / name, arguments, prefect, bucket, s3_port)
        )


def undisturbed(folder, *arguments):
    return train(load_config(*arguments, *IN_PROCESS), folder / "local")["weights_digest"]


def meddled(how, seconds):
    def fault(victim):
        process = victim.process
        with victim.proxy.meddling(how):
            time.sleep(seconds)
        victim.reach(victim.iteration + 2)
        assert victim.process is process

    return fault


def at_request(pattern, when):
    def fault(victim):
        def killing(request, forward):
            if victim.process.poll() is not None:
                return None
            if not fnmatch.fnmatch(f"{request.command} {request.path}", pattern):
                return forward()
            if when == "after":
                forward()
            victim.signal_all(signal.SIGKILL)

        if ".scratch" in pattern:  # Of quick iterations, only an attempt's first writes one.
            # A gentler stop might record the collection under way, which then is not repeated.
            victim.signal_all(signal.SIGKILL)
            victim.process.wait()
            victim.start()
        with victim.proxy.meddling(killing):
            assert victim.process.wait(60) == -signal.SIGKILL

    return fault


def damaging(what, how):
    def fault(victim):
        victim.signal_all(signal.SIGKILL)
        victim.process.wait()
        progress = History.of(victim.run_dir).progress()
        store = client(victim.run_dir)
        file = progress.batches[-1] if what == "batch" else progress.checkpoint.weights
        if how == "deleted":
            store.delete(file.path)
        else:
            store.put(file.path, bytes(store.get(file.path).bytes())[:-9] + b"123456789")
        victim.reach(0)
        assert file.path in victim.said

    return fault


LUCK = random.Random(0)
WRITES = {
    "a part": "PUT */.scratch/0*",
    "the batch": "PUT */rollouts/*",
    "the checkpoint": "PUT */state.safetensors",
    "the journal": "PUT */journal.jsonl",
}
IN_A_BUCKET = {
    **{
        name: FAULTS[name]
        for name in FAULTS
        if not re.search("writing|pruning|disk|batch|checkp", name)
    },
    "an outage longer than the lease": meddled(lambda request, forward: None, 35),
    "throttling": meddled(lambda _, on: on() if LUCK.random() < 0.5 else error(503, "SlowDown"), 5),
    "lost answers": meddled(lambda _, on: [on(), None][LUCK.random() < 0.4], 5),
    "kill -9 before deleting": at_request("POST *delete*", "before"),
    **{
        f"kill -9 {when} writing {what}": at_request(WRITES[what], when)
        for what, when in itertools.product(WRITES, ("before", "after"))
    },
    **{
        f"{what} {how}": damaging(what, how)
        for what, how in itertools.product(("batch", "checkpoint"), ("altered", "deleted"))
    },
}


@pytest.mark.parametrize("place", ["one process", "Ray"])
def test_campaign(machine, tmp_path, monkeypatch, place):
    arguments = (*RUN, "rollout.workers=2" if place == "Ray" else "rollout.envs=1")
    victim = machine("only", *arguments, "iterations=99999")
    names = [name for name in IN_A_BUCKET if place == "Ray" or name not in ONLY_ON_RAY]
    monkeypatch.setenv("RLLIB_LITE_CACHE_DIR", victim.env["RLLIB_LITE_CACHE_DIR"])
    for name in random.Random(os.environ.get("CHAOS_SEED", 0)).sample(names, len(names)):
        victim.reach(victim.iteration + 1)
        iteration = victim.iteration
        started = time.monotonic()
        IN_A_BUCKET[name](victim)
        print(
            f"\n  {name}, after iteration {iteration}: {time.monotonic() - started:.0f} s", end=""
        )
    if victim.process.poll() is None:
        FAULTS["SIGTERM"](victim)
    length = f"iterations={History.of(victim.run_dir).furthest + 5}"
    victim.arguments.append(length)
    assert victim.finish()["weights_digest"] == undisturbed(tmp_path, *arguments, length)
    assert "Traceback" not in victim.said
    assert SECRET not in victim.said
    assert not any(SECRET.encode() in content for content in contents(victim.run_dir).values())


def test_of_two_that_race_one_wins(machine, tmp_path):
    arguments = (*RUN, "iterations=2000")
    pair = [machine(name, *arguments) for name in "ab"]
    for racer in pair:
        racer.start()
    loser = eventually(
        lambda: next((racer for racer in pair if racer.process.poll() is not None), None), 120
    )
    assert (loser.process.returncode, "is in use by process" in loser.said) == (2, True)
    pair.remove(loser)
    assert pair[0].finish()["weights_digest"] == undisturbed(tmp_path, *arguments)


def test_a_frozen_owner_wakes_after_a_takeover(machine, tmp_path):
    arguments = (*RUN, "iterations=1000")
    old, new = (machine(name, *arguments) for name in ("old", "new"))
    old.reach(10)
    old.signal_all(signal.SIGSTOP)
    started = time.monotonic()
    new.reach(0)
    took = time.monotonic() - started
    print(f"\n  it trains again {took:.0f} s after the freeze")
    assert took < 60
    old.proxy.log.clear()
    old.signal_all(signal.SIGCONT)
    assert (old.process.wait(90), "was taken over by" in old.said) == (1, True), old.said
    changed = [
        path
        for verb, path, status in old.proxy.log
        if verb in ("PUT", "POST", "DELETE") and status < 300
    ]
    assert not [path for path in changed if re.search("delete|journal.jsonl|lock", path)]
    assert new.finish()["weights_digest"] == undisturbed(tmp_path, *arguments)
    assert "warning" not in new.said.partition("is alive.")[2]


def test_two_nodes_that_share_nothing_are_lost_with_all_they_hold(
    tmp_path, prefect, bucket, s3_port, monkeypatch
):
    project = tmp_path / "local/project"
    project.mkdir(parents=True)
    (project / "mine.py").write_text(
        "import gymnasium\ndef pole(): return gymnasium.make('CartPole-v1')\n"
    )
    monkeypatch.chdir(project)
    arguments = ("cartpole-ppo", *SMALL, "iterations=300", "env.id=mine:pole")
    arguments += ("rollout.workers=2", "learner.workers=2", "learner.device=cpu")
    for is_last in (False, True):
        with (
            RayNodes() as nodes,
            Machine(
                tmp_path / "local/flow", arguments, prefect | nodes.client_env, bucket, s3_port
            ) as victim,
        ):
            nodes.env["RLLIB_LITE_CACHE_DIR"] = str(tmp_path / "local/cache")
            nodes.head(cpus=0)
            # Each sees a `local` of its own, and has room for half of the workers.
            workers = [nodes.worker(cpus=1, hiding=tmp_path / "local") for _ in range(2)]
            victim.arguments.append(f"cluster.address=ray://127.0.0.1:{nodes.client_port}")
            victim.reach(20)
            assert all(nodes.runs(node, "ray::learner") for node in workers)
            if is_last:
                digest = victim.finish()["weights_digest"]
        shutil.rmtree(tmp_path / "local/flow")
    with Victim(tmp_path / "on a disk", arguments, prefect) as local:
        assert local.finish()["weights_digest"] == digest


def test_serve_keeps_its_runs_in_a_bucket(tmp_path, bucket):
    with Served(tmp_path, "--runs-dir", bucket) as served:
        quick = {"overrides": [*SMALL, *IN_PROCESS]}
        for deployment, fields in (
            ("train", quick | {"name": "first"}),
            ("evaluate", {"episodes": 2}),
        ):
            assert served.api.ended(served.api.start(deployment, **fields))["type"] == "COMPLETED"
    assert "finished" in cli("show", f"{bucket}/first").stdout
    assert any(name.startswith("first/evaluations/evaluate-") for name in contents(bucket))
