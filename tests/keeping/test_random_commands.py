"""Random commands and settings, in folders that also hold the user's files.

No file of the user's changes, and every result that was reported as finished can still be loaded,
unless the user asked for its removal.
"""

import contextlib
import random
from pathlib import Path

import pytest
from below_flow import evaluate, retrain, train, train_to
from runs import brief, off_policy

from rllib_lite import load_config, load_policy
from rllib_lite.errors import InputError
from rllib_lite.jobs.champions import Job
from rllib_lite.jobs.exports import export_run
from rllib_lite.jobs.sweeps import members_of
from rllib_lite.jobs.unpinning import unpin
from rllib_lite.storage.checkpoints import weights_digest
from rllib_lite.storage.history import History

SETTINGS = {
    "storage.keep_checkpoints": [1, 2, 20],
    "storage.keep_rollouts": [1, 3, "null"],
    "evaluation.every": [1, 2],
    "evaluation.episodes": [1, 2],
    "evaluation.samples": [1, 2],
    "evaluation.lower_is_better": ["true", "false"],
    "stop.patience": [2, "null"],
    "algorithm.learning_rate": [0.01, 0.1],
    "seed": [0, 1],
}
FOLDERS = ["a", "b", "job", "sweep", "job/candidates/000001", "job/champions/000002"]
FILES = [
    *("notes.txt", "report.html", "policy.pt2", "history.json", "journal.jsonl", "config.yaml"),
    *("champion/model.pt", ".scratch/mine.tmp", "rollouts/000001.csv", "evaluations/mine.parquet"),
    *(f"checkpoints/00000{number}/notes.txt" for number in range(4)),
]
COMMANDS_PER_SEQUENCE = 40


class User:
    def __init__(self, seed):
        self.random = random.Random(seed)
        self.files = {}
        self.results = {}
        """The digest of each finished result, by its run directory and iteration."""
        self.unpinned = set()
        self.iterations = 1
        self.base = off_policy("dqn") if seed % 2 else brief("users_code:Prices", path="p.txt")
        Path("p.txt").write_text("1")

    def config(self):
        self.iterations += self.random.random() < 0.3
        keys = self.random.sample(sorted(SETTINGS), self.random.randrange(3))
        changes = [f"{key}={self.random.choice(SETTINGS[key])}" for key in keys]
        return load_config(self.base, f"iterations={self.iterations}", *changes)

    def run_dir(self):
        return self.random.choice(["a", "b", *sorted({folder for folder, _ in self.results})])

    def remember(self, run_dir):
        summary = History.of(run_dir).summary()
        assert summary["status"] == "finished"
        result = (summary["run_dir"], summary["iteration"])
        if result not in self.unpinned:
            self.results[result] = summary["weights_digest"]

    def train(self):
        self.remember(train(self.config(), self.random.choice(["a", "b", None]))["run_dir"])

    def train_and_kill(self):
        config = load_config(self.config(), "stop.patience=null")
        train_to(self.random.randrange(config.iterations), config, self.random.choice(["a", None]))

    def train_from(self):
        self.remember(train(self.config(), None, self.run_dir())["run_dir"])

    def retrain(self):
        keep_runs = self.random.choice([None, 1])
        tick = retrain(self.config(), "job", keep_runs=keep_runs)
        if keep_runs:  # The user has asked for the removal of older candidates.
            self.results = {k: v for k, v in self.results.items() if "candidates" not in k[0]}
        self.remember(tick["run"])
        self.remember(tick["champion_path"])

    def roll_back(self):
        Job.of("job").roll_back(None)

    def sweep(self):
        for member in members_of(self.config(), {}, [0], Path("sweep")):
            self.remember(train(member.config, member.run_dir)["run_dir"])

    def evaluate(self):
        evaluate(self.run_dir(), 1, checkpoint=self.random.choice(["first", "best", "last"]))

    def export_over_a_file(self):
        for path in [path for path in self.files if path.suffix == ".pt2"][:1]:
            export_run(self.run_dir(), path)

    def unpin(self):
        done = unpin(self.run_dir(), self.random.randrange(self.iterations + 1))
        result = (done["run_dir"], done["iteration"])
        self.unpinned.add(result)
        self.results.pop(result, None)

    def remove_rollouts(self):
        batches = sorted(Path(self.run_dir()).glob("rollouts/*.arrow"))
        for path in self.random.choice([batches, batches[:1], batches[-1:]]):
            path.unlink()

    def change_the_data(self):
        Path("p.txt").write_text(self.random.choice("12"))

    def add_a_file(self):
        folder = self.random.choice([*FOLDERS, self.run_dir(), self.run_dir()])
        path = Path(folder, self.random.choice(FILES))
        if not path.exists() and (Path(folder).exists() or self.random.random() < 0.2):
            path.parent.mkdir(parents=True, exist_ok=True)
            content = self.random.randbytes(9)
            path.write_bytes(content)
            self.files[path.resolve()] = content


@pytest.mark.parametrize(
    "seed", [0, 2, *(pytest.param(seed, marks=pytest.mark.slow) for seed in (1, 3, 4, 5))]
)
def test_nothing_is_lost(seed):
    user = User(seed)
    commands = [user.train] * 5 + [user.add_a_file] * 5 + [user.retrain] * 2
    commands += [user.train_and_kill, user.train_from, user.roll_back, user.sweep, user.evaluate]
    commands += [user.export_over_a_file, user.unpin, user.remove_rollouts, user.change_the_data]
    done = []
    for command in user.random.choices(commands, k=COMMANDS_PER_SEQUENCE):
        with contextlib.suppress(InputError):  # A refusal is always allowed.
            command()
            done.append(command.__name__)
        assert {path: path.read_bytes() for path in user.files} == user.files, done
        for (run_dir, iteration), digest in user.results.items():
            assert History.of(run_dir).checkpoint(iteration).weights_digest == digest, done
    for (run_dir, iteration), digest in user.results.items():
        assert weights_digest(load_policy(run_dir, checkpoint=iteration).state_dict()) == digest
    assert len(user.results) >= 3
    assert user.files
