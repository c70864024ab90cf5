"""The small references that pass between stages and are kept in the journal."""

import json
from collections.abc import Sequence
from typing import Annotated, Any, Literal, NamedTuple, Self

from pydantic import BaseModel, ConfigDict, Field, JsonValue
from typing_extensions import TypedDict  # Pydantic refuses typing's before Python 3.12.

from rllib_lite.base.spaces import Spaces, space_from_json
from rllib_lite.config.sections.evaluation import Yardstick

Status = Literal["running", "interrupted", "finished", "stopped", "failed"]
Metrics = dict[str, int | float | bool | None]
Notices = dict[str, str]
"""Warnings by their subject. A process gives only the first on each."""
MonitorState = dict[str, Any]
"""What an agent's `Monitor` carries from one iteration to the next, as JSON."""
Resolved = dict[str, int | str]
"""What the config leaves open, and yet decides how a result rounds: threads, device and so on."""


def line_of(value: object) -> bytes:
    return json.dumps(value).encode() + b"\n"


class Record(BaseModel):
    model_config = ConfigDict(frozen=True)


class File(Record):
    path: str
    """Relative to the run directory, which can therefore be moved."""
    digest: str
    """SHA-256."""
    size: int
    original: str | None = Field(None, exclude=True, repr=False)
    """Where the same bytes lie while a copy to `path` may still be under way."""


class ProblemSet(Record):
    """A data set, or one side of its split, as the run directory keeps it."""

    file: File
    count: int
    integer_ids: bool


class RunData(Record):
    """The problems of a run, and its logged steps."""

    digests: dict[str, str] = {}
    """The digests of the user's own files, by the setting that names them."""
    training: ProblemSet | None = None
    evaluation: ProblemSet | None = None
    logs: tuple[File, ...] = ()
    columns: dict[str, list[str]] = {}
    """If the logs are tables, the columns of the `obs` and of the `action`, in order."""

    @property
    def files(self) -> tuple[File, ...]:
        return (*{own.file: None for own in (self.training, self.evaluation) if own}, *self.logs)


class Steer(Record):
    """A change of steering settings, or of the number of iterations that schedules span."""

    iteration: int
    """The first with the new values."""
    before: dict[str, JsonValue]
    """The values until then, by dotted key."""


class Baseline(Record):
    """What `evaluation.baseline` named when the run was last opened."""

    name: str
    digest: str
    """Of a rule's code, or of another run's weights."""
    weights: File | None = None
    """Our copy of those weights."""


class RunInputs(Record):
    """What a run depends on beside its config."""

    model_config = ConfigDict(populate_by_name=True)

    origin: Annotated[str | None, Field(alias="from")] = None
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
    pruned: int = 0
    """Up to this iteration, batches were removed under an earlier `storage.keep_rollouts`."""
    steering: tuple[Steer, ...] = ()
    unset: tuple[str, ...] = ()
    """The settings that the user left to the defaults. A command that leaves them too gets the
    values that the run began with."""

    @property
    def both_spaces(self) -> Spaces | None:
        if not (own := self.spaces):
            return None
        return space_from_json(own["observation_space"]), space_from_json(own["action_space"])


class Checkpoint(Record):
    """The manifest of a run's state after `iteration` iterations: which files hold what."""

    iteration: int
    weights: File
    """The policy with its observation statistics. Acting needs no other file."""
    learner: tuple[File, ...] = ()
    """The algorithm's state, such as optimisers and critics, which only training reads."""
    open_episodes: tuple[File, ...] = ()
    """One file for each collector, in steps mode."""
    weights_digest: str
    rounds: int = 0
    """Rounds collected so far, and so in groups mode the position in the data."""
    behind: File | None = None
    """With `rollout.overlap`, the weights before these, which collect the next batch."""
    first_batch: int = 1
    """Training reads no batch of an earlier iteration than this, because one of them was lost."""

    @property
    def next_iteration(self) -> int:
        return self.iteration + 1

    @property
    def state(self) -> tuple[File, ...]:
        """The files that a learner loads."""
        return (self.weights, *self.learner)

    @property
    def files(self) -> tuple[File, ...]:
        return (*self.state, *self.open_episodes, *([self.behind] if self.behind else []))

    def for_collectors(self) -> "Checkpoint":
        """What the next batch depends on, and nothing else."""
        return Checkpoint(
            iteration=self.iteration,
            weights=self.behind or self.weights,
            open_episodes=self.open_episodes,
            weights_digest="",
            rounds=self.rounds,
        )

    def with_state(self, trained: "Trained") -> "Checkpoint":
        """This checkpoint with the weights and the learner's state that an update gave."""
        changes = {
            "weights": trained.weights,
            "learner": trained.learner,
            "weights_digest": trained.weights_digest,
        }
        return self.model_copy(update=changes)

    def after(self, collected: Sequence["Collected"], **changes: object) -> "Checkpoint":
        """One iteration on, as far as its collections decide that."""
        own = {
            "iteration": self.next_iteration,
            "open_episodes": collected[-1].open_episodes if collected else (),
            "rounds": self.rounds + len(collected),
        }
        return self.model_copy(update=own | changes)


class RolloutStatistics(Record):
    """Sums over a batch. Episodes count where they end."""

    steps: int = 0
    episodes: int = 0
    return_sum: float = 0
    return_squares: float = 0
    length_sum: int = 0
    rewarded_steps: int = 0
    """Steps whose reward is not zero."""
    judged: int = 0
    """Episodes of which it is known whether they succeeded."""
    successes: float = 0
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
    open_episodes: File | None
    statistics: RolloutStatistics
    seconds: float
    """The time that it played for."""
    notices: Notices
    threads: int


class Result(Record):
    """What a stage returns."""

    key: str = ""
    """The cache key that it was made under."""
    cached: bool = Field(False, exclude=True)
    seconds: float = 0
    work_seconds: float = 0
    """The part of it in which a worker played or computed, and did not read, write or wait."""
    notices: Notices = {}
    resolved: Resolved = Field({}, exclude=True)

    @property
    def files(self) -> tuple[File, ...]:
        """What must be intact for the result to be used again."""
        raise NotImplementedError


class Measured(Result):
    """A result with figures for its iteration's line of metrics."""

    metrics: Metrics = {}


class Collected(Result):
    iteration: int
    round: int
    parts: tuple[File, ...]
    """Each collector's rows, in scratch files."""
    open_episodes: tuple[File, ...]
    statistics: RolloutStatistics

    @property
    def files(self) -> tuple[File, ...]:
        return self.parts + self.open_episodes


class Persisted(Result):
    batch: File

    @property
    def files(self) -> tuple[File, ...]:
        return (self.batch,)


class Selection(Measured):
    verdicts: File | None = None
    """Every group's score and verdict. Without it, the whole batch is trained on."""
    enough: bool = True
    """False if another round should be collected."""
    why_empty: str | None = None
    """Set if no group was kept."""

    @property
    def files(self) -> tuple[File, ...]:
        return (self.verdicts,) if self.verdicts else ()


class Remade(Result):
    batch: File | None
    """None if collecting again gave another batch than the one that was lost."""

    @property
    def files(self) -> tuple[File, ...]:
        return (self.batch,) if self.batch else ()


class Trained(Measured):
    weights: File
    learner: tuple[File, ...] = ()
    weights_digest: str

    @property
    def files(self) -> tuple[File, ...]:
        return (self.weights, *self.learner)


class Imagined(Measured):
    batch: File

    @property
    def files(self) -> tuple[File, ...]:
        return (self.batch,)


class Evaluation(Result):
    episodes: int
    mean_return: float
    return_interval: tuple[float, float] | None
    """Student's 95% interval for the mean."""
    success_rate: float | None
    info: dict[str, float] = {}
    """The mean of each `info.NAME`, over the episodes that had it."""
    failed_episodes: int = 0
    """Those whose reward function or environment failed."""
    results: File

    @property
    def files(self) -> tuple[File, ...]:
        return (self.results,)


class Compared(TypedDict):
    """Our policy against one reference, on the same episodes."""

    score: float
    """The reference's mean."""
    difference_interval: list[float] | None
    """The 95% interval for our mean less the reference's. None if the episodes are too few."""
    result: Literal["better", "worse", "unclear"]
    """Of our policy."""


class Cause(TypedDict):
    """A likely reason why a run did not learn."""

    cause: str
    text: str
    setting: str | None
    """An override to try, as KEY=VALUE."""


class Verdict(Result):
    """Whether a policy is better than its references: `start`, `random` and `baseline`."""

    figure: str = "return"
    compared_with: dict[str, Compared] = {}
    results: dict[str, File] = {}
    """Each reference's episodes."""
    diagnosis: list[Cause] = []

    @property
    def against_untrained(self) -> Compared | None:
        """The comparison that shows whether the run learned: with `start`, or else `random`."""
        return self.compared_with.get("start") or self.compared_with.get("random")

    @property
    def files(self) -> tuple[File, ...]:
        return tuple(self.results.values())


class Best(Record):
    """The best periodic evaluation so far, under one way of evaluating."""

    yardstick: Yardstick
    iteration: int
    score: float
    """The mean of `evaluation.best_by`, which is the return by default."""
    stale_evaluations: int = 0
    """Periodic evaluations in a row that have not beaten it."""


class Ending(Record):
    """A point at which the run was reported as finished or stopped. It may have gone on since."""

    iteration: int
    weights_digest: str
    reason: str | None
    met_stop_rules: dict[str, Any] | None
    """The section `stop` of its config, if the run ended before `iterations` were done."""
    flow_run_id: str | None


class Progress(Record):
    """All that a run needs to go on from the end of an iteration."""

    checkpoint: Checkpoint
    batches: tuple[File, ...] = ()
    env_steps: int = 0
    train_seconds: float = 0
    skips: int = 0
    """Iterations in a row, up to this one, in which no group was kept."""
    stop_reason: str | None = None
    monitor: MonitorState = {}
    eval_return: float | None = None
    eval_success: float | None = None
    yardstick: Yardstick | None = None
    """How the latest periodic evaluation was scored."""
    bests: tuple[Best, ...] = ()
    """One for each way of evaluating that the run has had. The latest way comes last."""
    eval_seconds: float = 0
    start: Metrics = {}
    """At iteration 0, the first weights' evaluation, which goes into the first line of metrics."""
    resolved: Resolved = {}

    @property
    def iteration(self) -> int:
        return self.checkpoint.iteration

    def best_under(self, yardstick: Yardstick) -> Best | None:
        return next((best for best in self.bests if best.yardstick == yardstick), None)


class Pin(TypedDict):
    """A checkpoint that pruning keeps, and why."""

    iteration: int
    reasons: list[str]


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
    """Those of the final evaluation whose reward function or environment failed."""
    compared_with: dict[str, Compared]
    compared_by: str
    """The figure that `compared_with` is of: the return, unless `evaluation.best_by` is set."""
    diagnosis: list[Cause]
    held_out_loss: float | None
    columns: dict[str, list[str]]
    weights_digest: str | None
    pinned: list[Pin]
    run_dir: str


class EvaluationSummary(TypedDict):
    """What `evaluate` returns and prints."""

    iteration: int
    episodes: int
    mean_return: float
    return_interval: list[float] | None
    success_rate: float | None
    info: dict[str, float]
    failed_episodes: int
    compared_with: dict[str, Compared]
    compared_by: str
    results: str
    video: str | None
