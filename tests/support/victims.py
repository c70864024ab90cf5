"""A real `rllib-lite train` process, and the things that can happen to it."""

import contextlib
import json
import os
import signal
import subprocess
import time
from pathlib import Path

import psutil
from runs import COMMAND, eventually

from rllib_lite.storage.history import History

SUPPORT = Path(__file__).parent


def is_alive(process):
    with contextlib.suppress(psutil.Error):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE


class Victim(contextlib.AbstractContextManager):
    """One command, started again as often as it takes. `folder` holds its run and its logs."""

    def __init__(self, folder, arguments, env, run_dir=None):
        self.folder = folder
        self.run_dir = run_dir or folder / "run"
        self.arguments = ["train", *arguments, "--run-dir", str(self.run_dir), "--json"]
        self.env = os.environ | env
        self.env |= {"TRAP": str(folder / "trap"), "BOUNDARY": str(folder / "boundary")}
        self.env["PYTHONPATH"] = os.pathsep.join([os.environ["PYTHONPATH"], str(SUPPORT / "hooks")])
        self.process = None
        self.family = set()
        folder.mkdir(parents=True, exist_ok=True)

    def start(self):
        with (self.folder / "out").open("w") as out, (self.folder / "err").open("a") as err:
            self.process = subprocess.Popen(
                [*COMMAND, *self.arguments],
                stdout=out,
                stderr=err,
                env=self.env,
                start_new_session=True,
            )
        self.started_at = self.iteration

    @property
    def said(self):
        return (self.folder / "err").read_text()

    @property
    def iteration(self):
        with contextlib.suppress(FileNotFoundError):
            return (self.run_dir / "metrics.jsonl").read_bytes().count(b"\n")
        return 0

    def summary(self):
        return History.of(self.run_dir).summary()

    def reach(self, iteration):
        """Wait until it is training, and at `iteration` or later."""
        if self.process is None or self.process.poll() is not None:
            self.start()
        goal = max(iteration, self.started_at + 1)
        eventually(lambda: self.iteration >= goal or self.process.poll() is not None, 300)
        assert self.process.poll() is None, self.said
        self.descendants()

    def descendants(self):
        children = psutil.Process(self.process.pid).children(recursive=True)
        self.family.update(children)
        return children

    def child(self, title):
        """The process whose command has `title`. The worker process stands for either role."""
        for process in self.descendants():
            with contextlib.suppress(psutil.Error, IndexError):
                command = process.cmdline()
                hosts_role = title.startswith("ray::") and "child_main" in " ".join(command)
                if is_alive(process) and (title in command[0] or hosts_role):
                    return process
        raise LookupError(title)

    def order(self, name, text):
        """Leave `text` in the file `name`, whole, for the trap or the boundary hook."""
        (self.folder / "order").write_text(text)
        (self.folder / "order").replace(self.folder / name)

    def kill(self):
        self.descendants()
        self.process.kill()
        self.process.wait()

    def stop_with(self, stop):
        """Check that `stop()` ends it in 10 s, resumably, and leaves no process."""
        family = self.descendants()
        started = time.monotonic()
        stop()
        self.process.wait(10)
        eventually(lambda: not any(map(is_alive, family)), 10 - (time.monotonic() - started))
        assert json.loads((self.folder / "out").read_text())["status"] == "interrupted"
        assert "Traceback" not in self.said, self.said

    def finish(self):
        if self.process is None or self.process.poll() not in (None, 0):
            self.start()
        assert self.process.wait(600) == 0, self.said
        summary = json.loads((self.folder / "out").read_text())
        lines = (self.run_dir / "metrics.jsonl").read_bytes().splitlines()
        expected = list(range(1, summary["iteration"] + 1))
        assert [json.loads(line)["iteration"] for line in lines] == expected
        return summary

    def leaves_nothing(self):
        """After kill -9 of a driver, Ray's agents take a minute to go."""
        eventually(lambda: not any(map(is_alive, self.family)), 90)

    def __exit__(self, *_):
        if self.process and self.process.poll() is None:
            self.kill()
        for process in filter(is_alive, self.family):
            with contextlib.suppress(psutil.Error):
                process.send_signal(signal.SIGKILL)
