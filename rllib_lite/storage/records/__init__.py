"""The small records that pass between the stages of a run and are kept in its journal.

They hold counts and references to files. A reference may carry the bytes of a small file, which are
never part of the journal. Field names are keys of the stored JSON, so renaming one takes a
migration in `migrations.py`.
"""

import json
from collections.abc import Sequence
from typing import Annotated, Any, Literal, NamedTuple, Self

from pydantic import BaseModel, ConfigDict, Field, JsonValue
from typing_extensions import TypedDict  # Pydantic refuses typing's before Python 3.12.

from rllib_lite.base.spaces import Spaces, space_from_json
from rllib_lite.config.sections.evaluation import Yardstick

Status = Literal["running", "interrupted", "finished", "stopped", "failed"]
ComparisonResult = Literal["better", "worse", "unclear"]
"""How a policy or a setting did against another."""
Metrics = dict[str, int | float | bool | None]
Notices = dict[str, str]
"""Warnings by their subject. A process gives only the first warning on each subject."""
MonitorState = dict[str, Any]
"""What an agent's `Monitor` carries from one iteration to the next, as JSON."""
Resolved = dict[str, int | str]
"""What the config leaves open, and yet decides how a result rounds: threads, device and so on."""


def line_of(value: object) -> bytes:
    """`value` as one line of a JSON Lines file."""
    return json.dumps(value).encode() + b"\n"


class Record(BaseModel):
    """The base of all records, which are immutable."""

    model_config = ConfigDict(frozen=True, defer_build=True)


class File(Record):
    """A reference to a file of a run, with what it takes to check its contents."""

    path: str
    """The name relative to the run directory, which can therefore be moved."""
    digest: str
    """The SHA-256 of the contents, in hexadecimal."""
    size: int
    """The size in bytes."""
    shards: tuple["File", ...] = Field((), exclude_if=lambda shards: not shards, repr=False)
    """If sharded learners wrote this checkpoint file, the files that have the rows of each."""
    original: str | None = Field(None, exclude=True, repr=False)
    """Where the same bytes lie while a copy to `path` may still be under way."""
    content: bytes | None = Field(None, exclude=True, repr=False)
    """The bytes of a small file that may not have been written yet. See `held.py`."""

    def __eq__(self, other: object) -> bool:
        """Compare the names and the digests, wherever the bytes are at present."""
        return isinstance(other, File) and (self.path, self.digest) == (other.path, other.digest)

    def __hash__(self) -> int:
        return hash((self.path, self.digest))

    @property
    def parts(self) -> tuple["File", ...]:
        """This file and its shards."""
        return (self, *self.shards)

    def without_content(self) -> "File":
        """A reference that keeps no bytes in memory."""
        return self.model_copy(update={"content": None})


class ProblemSet(Record):
    """A data set, or one side of its split, as the run directory keeps it."""

    file: File
    count: int
    """The number of problems."""
    integer_ids: bool
    """Whether the problems' ids are integers."""


class RunData(Record):
    """The problems of a run, and its logged steps."""

    digests: dict[str, str] = {}
    """The digests of the user's own files, by the setting that names them."""
    training: ProblemSet | None = None
    evaluation: ProblemSet | None = None
    logs: tuple[File, ...] = ()
    """The files of logged steps that an offline run learns from."""
    columns: dict[str, list[str]] = {}
    """If the logs are tables, the columns of the `obs` and of the `action`, in order."""

    @property
    def training_count(self) -> int:
        """How many problems are trained on. 0 without a data set."""
        return self.training.count if self.training else 0

    @property
    def files(self) -> tuple[File, ...]:
        """All files of the problems and of the logged steps, each once."""
        problem_files = []
        for problems in (self.training, self.evaluation):
            if problems and problems.file not in problem_files:
                problem_files.append(problems.file)
        return (*problem_files, *self.logs)


class Steer(Record):
    """A change of steering settings, or of the number of iterations that schedules span."""

    iteration: int
    """The first iteration with the new values."""
    before: dict[str, JsonValue]
    """The values until then, by dotted key."""


class Baseline(Record):
    """What `evaluation.baseline` named when the run was last opened."""

    name: str
    digest: str
    """The digest of a rule's code, or of another run's weights."""
    weights: File | None = None
    """The run's copy of the other run's weights. None for a rule."""


class RunInputs(Record):
    """What a run depends on beside its config."""

    model_config = ConfigDict(populate_by_name=True)

    origin: Annotated[str | None, Field(alias="from")] = None
    """What `--from` named when the run was started. It is stored as `from`."""
    start: File | None = None
    """The weights that the run was started from, with `--from`."""
    data: RunData = RunData()
    code: dict[str, str] = {}
    """The digests of the user's modules, and of what they defined in a notebook."""
    named_files: File | None = None
    """The list of the files that the arguments of the user's code name, with their digests."""
    judged_with: str = ""
    """A digest of the user's files that only evaluation depends on."""
    baseline: Baseline | None = None
    spaces: dict[str, Any] | None = None
    """The `observation_space` and the `action_space`, as JSON."""
    pruned: int = 0
    """Up to this iteration, batches were removed under an earlier `storage.keep_rollouts`."""
    steering: tuple[Steer, ...] = ()
    """The changes of settings that were made while the run was under way."""
    unset: tuple[str, ...] = ()
    """The settings that the user left to the defaults. A command that leaves them too gets the
    values that the run began with."""

    @property
    def env_spaces(self) -> Spaces | None:
        """The observation space and the action space, if the run has recorded them."""
        if not self.spaces:
            return None
        observation_space = space_from_json(self.spaces["observation_space"])
        action_space = space_from_json(self.spaces["action_space"])
        return observation_space, action_space


class Update(Record):
    """What one iteration's update read."""

    batches: tuple[File, ...]
    verdicts: File | None = None
    """Which groups of the batches the filter kept."""


class Rebuild(Record):
    """How to make a learner's state that was not written: repeat the updates since one that was."""

    iteration: int
    """The iteration of the last checkpoint that has the learner's state."""
    state: tuple[File, ...]
    """The weights and the learner's state that were written after `iteration`."""
    updates: tuple[Update, ...] = ()
    """The update of each iteration since."""

    @property
    def files(self) -> tuple[File, ...]:
        """All that the rebuilding reads, each file once, and the large ones last."""
        files: list[File] = []
        for update in self.updates:
            files += update.batches
            if update.verdicts:
                files.append(update.verdicts)
        return (*dict.fromkeys(files), *_with_shards(self.state))


def _with_shards(files: Sequence[File]) -> tuple[File, ...]:
    return tuple(part for file in files for part in file.parts)


class Checkpoint(Record):
    """The manifest of a run's state after `iteration` iterations: which files hold what."""

    iteration: int
    weights: File
    """The policy with its observation statistics. Acting needs no other file."""
    learner: tuple[File, ...] = ()
    """The algorithm's state, such as optimisers and critics, which only training reads."""
    rebuild: Rebuild | None = Field(None, exclude_if=lambda rebuild: rebuild is None)
    """Stands in for `learner`, if that is large and was not due to be written."""
    open_episodes: tuple[File, ...] = ()
    """The episodes that are still under way: one file for each collector, in steps mode."""
    weights_digest: str
    """The digest of the policy's tensors alone, which the file's metadata does not affect."""
    rounds: int = 0
    """Rounds collected so far, and so in groups mode the position in the data."""
    behind: File | None = None
    """With `rollout.overlap`, the weights before these, which collect the next batch."""
    pool: dict[int, File] = Field({}, exclude_if=lambda pool: not pool)
    """In a competitive run, the earlier weights that are kept as opponents, by their iterations."""
    first_batch: int = 1
    """Training reads no batch of an earlier iteration than this, because one of them was lost."""

    @property
    def next_iteration(self) -> int:
        """The iteration that starts from this checkpoint."""
        return self.iteration + 1

    @property
    def first_opponent(self) -> File:
        """A competitive run's first weights, which never leave its pool."""
        return self.pool[0] if self.iteration else self.weights

    @property
    def state(self) -> tuple[File, ...]:
        """The files that a learner loads."""
        return (self.weights, *self.learner)

    @property
    def own_files(self) -> tuple[File, ...]:
        """The files that were written for this checkpoint."""
        files = self.state + self.open_episodes
        if self.behind:
            files += (self.behind,)
        return _with_shards(files)

    @property
    def files(self) -> tuple[File, ...]:
        """All files that a run needs in order to go on from this checkpoint."""
        files = self.own_files + tuple(self.pool.values())
        return files + (self.rebuild.files if self.rebuild else ())

    def rebuild_after(self, update: Update) -> Rebuild:
        """How to make the learner's state that `update` leads to from this checkpoint."""
        earlier = self.rebuild or Rebuild(iteration=self.iteration, state=self.state)
        return earlier.model_copy(update={"updates": (*earlier.updates, update)})

    def for_collectors(self) -> "Checkpoint":
        """This checkpoint, reduced to what the collection of the next batch depends on."""
        return Checkpoint(
            iteration=self.iteration,
            weights=self.behind or self.weights,
            open_episodes=self.open_episodes,
            weights_digest="",
            rounds=self.rounds,
            pool=self.pool,
        )

    def with_state(self, trained: "Trained") -> "Checkpoint":
        """This checkpoint with the weights and the learner's state that an update gave."""
        changes = {
            "weights": trained.weights,
            "learner": trained.learner,
            "rebuild": trained.rebuild,
            "weights_digest": trained.weights_digest,
        }
        return self.model_copy(update=changes)

    def after(self, collected: Sequence["Collected"], **changes: object) -> "Checkpoint":
        """The next iteration's checkpoint, as far as its rounds of collection decide it.

        `changes` sets further fields.
        """
        advanced = {
            "iteration": self.next_iteration,
            "open_episodes": collected[-1].open_episodes if collected else (),
            "rounds": self.rounds + len(collected),
        }
        return self.model_copy(update=advanced | changes)


class RolloutStatistics(Record):
    """Sums over a batch. An episode counts in the batch in which it ends."""

    steps: int = 0
    episodes: int = 0
    return_sum: float = 0
    return_squares: float = 0
    """The sum of the squared returns, for their standard deviation."""
    length_sum: int = 0
    rewarded_steps: int = 0
    """Steps whose reward is not zero."""
    judged: int = 0
    """Episodes of which it is known whether they succeeded."""
    successes: float = 0
    """The sum of the successes of the `judged` episodes."""
    info: dict[str, tuple[float, int]] = {}
    """For each `info.NAME`, its sum and the number of episodes that had it."""
    restarted: int = 0
    """Open episodes that could not be restored and were replaced by fresh ones."""
    counts: dict[str, int | float] = {}
    """Sums that only this kind of agent has, by name. Its `Monitor` makes and reads them."""

    @classmethod
    def total(cls, parts: Sequence[Self]) -> Self:
        """The sums over several batches, such as those of all collectors."""
        if len(parts) == 1:
            return parts[0]
        info: dict[str, tuple[float, int]] = {}
        counts: dict[str, float] = {}
        for part in parts:
            for name, (total, episodes) in part.info.items():
                total_before, episodes_before = info.get(name, (0, 0))
                info[name] = (total_before + total, episodes_before + episodes)
            for name, count in part.counts.items():
                counts[name] = counts.get(name, 0) + count
        names = cls.model_fields.keys() - {"info", "counts"}
        sums = {name: sum(getattr(part, name) for part in parts) for name in names}
        return cls(info=info, counts=counts, **sums)


class Part(NamedTuple):
    """One collector's share of a batch."""

    rows: File
    """The file with the collector's trajectory segments."""
    open_episodes: File | None
    statistics: RolloutStatistics
    seconds: float
    """The time that the collector played for."""
    notices: Notices
    threads: int
    """The number of threads that the collector used."""


class Result(Record):
    """What a stage returns."""

    key: str = ""
    """The cache key that the stage ran under."""
    cached: bool = Field(False, exclude=True)
    """Whether the result came from the journal, and the stage did not run again."""
    seconds: float = 0
    """How long the stage took."""
    work_seconds: float = 0
    """The part of `seconds` in which a worker played or computed, without I/O or waiting."""
    notices: Notices = {}
    resolved: Resolved = Field({}, exclude=True)

    @property
    def files(self) -> tuple[File, ...]:
        """What must be intact for the result to be used again."""
        raise NotImplementedError

    def without_contents(self) -> Self:
        """This result, once its files have been written and need not be held in memory."""
        return self.model_validate(self.model_dump() | {"resolved": self.resolved})


class Measured(Result):
    """A result with metrics for its iteration's line in metrics.jsonl."""

    metrics: Metrics = {}


class Collected(Result):
    """The result of one round of collection."""

    iteration: int
    round: int
    """The round within the iteration, from 0. Another follows if too few groups were kept."""
    parts: tuple[File, ...]
    """Each collector's trajectory segments, in scratch files."""
    open_episodes: tuple[File, ...]
    statistics: RolloutStatistics

    @property
    def files(self) -> tuple[File, ...]:
        """The collectors' parts and their open episodes."""
        return self.parts + self.open_episodes


class Persisted(Result):
    """The result of storing the collectors' parts as one batch."""

    batch: File

    @property
    def files(self) -> tuple[File, ...]:
        """The batch."""
        return (self.batch,)


class Selection(Measured):
    """The result of choosing which groups of a batch are trained on."""

    verdicts: File | None = None
    """Every group's score and verdict. Without it, the whole batch is trained on."""
    enough: bool = True
    """False if another round should be collected."""
    why_empty: str | None = None
    """Why no group was kept, if none was."""

    @property
    def files(self) -> tuple[File, ...]:
        """The verdicts, if there are any."""
        return (self.verdicts,) if self.verdicts else ()


class Remade(Result):
    """The result of collecting a damaged batch again."""

    batch: File | None
    """None if collecting again gave another batch than the one that was lost."""

    @property
    def files(self) -> tuple[File, ...]:
        """The batch, if it could be remade."""
        return (self.batch,) if self.batch else ()


class Trained(Measured):
    """The result of an update. Its fields are those of `Checkpoint` with the same names."""

    weights: File
    learner: tuple[File, ...] = ()
    rebuild: Rebuild | None = Field(None, exclude_if=lambda rebuild: rebuild is None)
    weights_digest: str

    @property
    def state(self) -> tuple[File, ...]:
        """The weights and the learner's state."""
        return (self.weights, *self.learner)

    @property
    def files(self) -> tuple[File, ...]:
        """The files of `state`, with their shards."""
        return _with_shards(self.state)


class Imagined(Measured):
    """The result of rolling the policy out in DYNA's learned model."""

    batch: File

    @property
    def files(self) -> tuple[File, ...]:
        """The imagined batch."""
        return (self.batch,)


class Evaluation(Result):
    """The result of playing evaluation episodes with one checkpoint."""

    episodes: int
    mean_return: float
    return_interval: tuple[float, float] | None
    """Student's 95% interval for the mean."""
    success_rate: float | None
    info: dict[str, float] = {}
    """The mean of each `info.NAME`, over the episodes that had it."""
    failed_episodes: int = 0
    """The number of episodes whose reward function or environment failed."""
    results: File
    """The table of the episodes."""

    @property
    def files(self) -> tuple[File, ...]:
        """The table of the episodes."""
        return (self.results,)


class Compared(TypedDict):
    """Our policy against one reference, on the same episodes."""

    score: float
    """The reference's mean."""
    difference_interval: list[float] | None
    """The 95% interval for our mean less the reference's. None if the episodes are too few."""
    result: ComparisonResult
    """How our policy did against the reference."""


class Cause(TypedDict):
    """A likely reason why a run did not learn."""

    cause: str
    """The cause's short name."""
    text: str
    """The explanation for the user."""
    setting: str | None
    """An override to try, as KEY=VALUE."""


class Tournament(Record):
    """How the members of a competitive run's pool, and its last weights, do against each other."""

    iterations: list[int]
    episodes: int
    """The episodes that each pair has played, every one from all sides."""
    leads: list[list[float]]
    """How far the mean return of each member, by row, lies above that of each other one."""


class Verdict(Result):
    """Whether a policy is better than its references: `start`, `random` and `baseline`."""

    figure: str = "return"
    """The metric that is compared."""
    compared_with: dict[str, Compared] = {}
    """The comparison with each reference, by the reference's name."""
    results: dict[str, File] = {}
    """Each reference's episodes. An opponent has none, since it plays in the run's evaluation."""
    diagnosis: list[Cause] = []
    """The likely reasons, if the run did not learn."""
    tournament: Tournament | None = Field(None, exclude_if=lambda tournament: tournament is None)

    @property
    def reference_returns(self) -> dict[str, float]:
        """The mean return of each reference that has played in the policy's place."""
        if self.figure != "return":
            return {}
        return {name: self.compared_with[name]["score"] for name in self.results}

    @property
    def against_untrained(self) -> Compared | None:
        """The comparison that shows whether the run learned: with `start`, or else `random`."""
        return self.compared_with.get("start") or self.compared_with.get("random")

    @property
    def files(self) -> tuple[File, ...]:
        """The tables of the references' episodes."""
        return tuple(self.results.values())


class Best(Record):
    """The best periodic evaluation so far, under one way of evaluating."""

    yardstick: Yardstick
    """The evaluation settings under which scores can be compared with this one."""
    iteration: int
    score: float
    """The mean of `evaluation.best_by`, which is the return by default."""
    stale_evaluations: int = 0
    """The number of periodic evaluations in a row that have not beaten this score."""


class Ending(Record):
    """A point at which the run was reported as finished or stopped. It may have gone on since."""

    iteration: int
    weights_digest: str
    reason: str | None
    met_stop_rules: dict[str, Any] | None
    """The section `stop` of its config, if the run ended before `iterations` were done."""
    flow_run_id: str | None
    """The id of the Prefect flow run in which the run ended, if there was one."""


class Progress(Record):
    """All that a run needs to go on from the end of an iteration."""

    checkpoint: Checkpoint
    batches: tuple[File, ...] = ()
    """The batches that this iteration collected, one for each round."""
    env_steps: int = 0
    """The environment steps of the whole run so far."""
    train_seconds: float = 0
    skips: int = 0
    """Iterations in a row, up to this one, in which no group was kept."""
    stop_reason: str | None = None
    """Why the run cannot go on, if too many iterations in a row have kept no group."""
    monitor: MonitorState = {}
    eval_return: float | None = None
    """The mean return of the latest periodic evaluation."""
    eval_success: float | None = None
    """The success rate of the latest periodic evaluation."""
    yardstick: Yardstick | None = None
    """How the latest periodic evaluation was scored."""
    bests: tuple[Best, ...] = ()
    """The best evaluation under each way of evaluating that the run has had, the latest last."""
    eval_seconds: float = 0
    """The time spent in periodic evaluations so far."""
    start: Metrics = {}
    """At iteration 0, the first weights' evaluation, which goes into the first line of metrics."""
    resolved: Resolved = {}

    @property
    def iteration(self) -> int:
        """The number of finished iterations."""
        return self.checkpoint.iteration

    def best_under(self, yardstick: Yardstick) -> Best | None:
        """The best evaluation so far with the evaluation settings `yardstick`, if there is one."""
        return next((best for best in self.bests if best.yardstick == yardstick), None)


class Pin(TypedDict):
    """A checkpoint that pruning keeps, and why."""

    iteration: int
    reasons: list[str]


EstimateSummary = TypedDict(
    "EstimateSummary",
    {
        "return": float | None,
        "interval": list[float] | None,
        "logged_return": float | None,
        "outside_log": float | None,
        "result": ComparisonResult,
        "difference_interval": list[float] | None,
        "episodes": int,
        "trusted": bool,
        "reason": str | None,
        "baseline_reason": str | None,
    },
)
"""A policy's estimate from a log, as the commands' JSON has it. docs/estimates.md has the keys."""


class Summary(TypedDict):
    """What `train` returns and `show` prints."""

    status: Status
    reason: str | None
    iteration: int
    iterations: int
    env_steps: int
    train_seconds: float
    eval_return: float | None
    eval_interval: list[float] | None
    eval_success: float | None
    eval_info: dict[str, float]
    failed_episodes: int
    """The episodes of the final evaluation whose reward function or environment failed."""
    estimate: EstimateSummary | None
    compared_with: dict[str, Compared]
    compared_by: str
    """The metric in `compared_with`: the return, unless `evaluation.best_by` is set."""
    diagnosis: list[Cause]
    held_out_loss: float | None
    columns: dict[str, list[str]]
    """If the run's logged steps are tables, the columns of the `obs` and of the `action`."""
    weights_digest: str | None
    pinned: list[Pin]
    run_dir: str


class EvaluationSummary(TypedDict):
    """What `evaluate` returns and prints."""

    iteration: int
    episodes: int
    mean_return: float | None
    """None if the policy was estimated from a log."""
    return_interval: list[float] | None
    success_rate: float | None
    info: dict[str, float]
    failed_episodes: int
    estimate: EstimateSummary | None
    compared_with: dict[str, Compared]
    compared_by: str
    results: str | None
    """The path or address of the table of episodes."""
    video: str | None
