"""The names of the files in a run directory, relative to it. docs/formats.md says what each holds.

Only names that `is_run_file` knows are ever deleted, so a new kind of file is added to the patterns
at the end of this module too.
"""

import re

CONFIG = "config.yaml"
JOURNAL = "journal.jsonl"
METRICS = "metrics.jsonl"
CURVE = "curve.png"
START = "start.safetensors"
CHECKPOINTS = "checkpoints"
WEIGHTS = "state.safetensors"
"""The file in a checkpoint's folder that holds the policy."""
LEARNER = "learner.safetensors"
"""The file in a checkpoint's folder that holds the algorithm's state."""
ROLLOUTS = "rollouts"
EVALUATIONS = "evaluations"
ESTIMATES = "estimates"
LOG_MODEL = f"{ESTIMATES}/model.safetensors"
IMAGINED = "imagined"
PROBLEMS = "problems"
OFFLINE = "offline"
HELD_OUT = f"{OFFLINE}/held-out"
INPUTS = "inputs"
SCRATCH = ".scratch"
OURS = {
    CONFIG,
    JOURNAL,
    METRICS,
    CURVE,
    START,
    CHECKPOINTS,
    ROLLOUTS,
    EVALUATIONS,
    ESTIMATES,
    IMAGINED,
    PROBLEMS,
    OFFLINE,
    INPUTS,
    SCRATCH,
    ".lock",
    "groups",
    "journal",
    "tensorboard",
    "wandb",
}
"""The names at the top of a run directory. Any other is a logger's, which may read it again."""
JOURNAL_PART = b'{"kind": "part"'
"""The start of a journal line that stands for the lines of another file."""

# The names in the folder of a retraining job.
HISTORY = "history.json"
CHAMPION = "champion"
CHAMPIONS = "champions"
CANDIDATES = "candidates"

# The names in the folder of a search. A sweep's has a report too.
SEARCH = "search.json"
BEST_CONFIG = "best.yaml"
REPORT = "report.html"


def journal_part_name(digest: str) -> str:
    """A file of older journal lines, in a run that has been in a bucket."""
    return f"journal/{digest[:32]}.jsonl"


def batch_name(iteration: int, round: int) -> str:
    """The batch of one round of collection. Round 0 has no suffix."""
    suffix = f"-{round}" if round else ""
    return f"{ROLLOUTS}/{iteration:06}{suffix}.arrow"


def logs_name(number: int, is_held_out: bool) -> str:
    """One file of the logged steps that an offline run trains on, or holds out."""
    prefix = HELD_OUT if is_held_out else f"{OFFLINE}/training"
    return f"{prefix}-{number:06}.arrow"


def is_held_out_log(name: str) -> bool:
    """Whether the file of logged steps called `name`, in whichever folder, is a held-out one."""
    return HELD_OUT in name


def part_name(iteration: int, round: int, rank: int) -> str:
    """The share of a batch that the collector `rank` has written."""
    return f"{SCRATCH}/{iteration:06}-{round}-{rank}.arrow"


def verdicts_name(iteration: int) -> str:
    """The score and the verdict of each group of an iteration."""
    return f"groups/{iteration:06}.parquet"


def checkpoint_folder(iteration: int) -> str:
    """The folder with the run's state after `iteration` iterations."""
    return f"{CHECKPOINTS}/{iteration:06}"


def weights_name(iteration: int) -> str:
    """The policy's weights in a checkpoint."""
    return f"{checkpoint_folder(iteration)}/{WEIGHTS}"


def state_names(iteration: int) -> tuple[str, str]:
    """The names of a checkpoint's weights and of its learner's state."""
    return weights_name(iteration), f"{checkpoint_folder(iteration)}/{LEARNER}"


def shard_name(name: str, rank: int) -> str:
    """The file beside the checkpoint file `name` that has the rows of the learner `rank`."""
    return f"{name.removesuffix('.safetensors')}.shard-{rank}.safetensors"


def is_weights(name: str) -> bool:
    """Whether the file `name` in a checkpoint holds its weights, or a shard of them."""
    return name.rpartition("/")[2].startswith(WEIGHTS.removesuffix("safetensors"))


def behind_name(iteration: int) -> str:
    """The weights before a checkpoint's, which collect the next batch with `rollout.overlap`."""
    return f"{CHECKPOINTS}/{iteration:06}/behind.safetensors"


def fitted_names(iteration: int) -> tuple[str, str]:
    """Like `state_names`, for the state between fitting DYNA's model and training the policy."""
    return f"{SCRATCH}/{iteration:06}.safetensors", f"{SCRATCH}/{iteration:06}-0.safetensors"


def imagined_name(iteration: int) -> str:
    """The batch that DYNA's model has imagined in an iteration."""
    return f"{IMAGINED}/{iteration:06}.arrow"


def open_episodes_name(iteration: int, rank: int) -> str:
    """The episodes that the collector `rank` had not finished at a checkpoint."""
    return f"{CHECKPOINTS}/{iteration:06}/episodes-{rank}.arrow"


def results_name(iteration: int, label: str) -> str:
    """The episodes of an evaluation. `label` tells evaluations of one checkpoint apart."""
    return f"{EVALUATIONS}/{iteration:06}-{label}.parquet"


def reference_name(reference: str, digest: str) -> str:
    """The evaluation episodes of a reference, such as `start`, `random` or `baseline`."""
    return f"{EVALUATIONS}/{reference}-{digest[:16]}.parquet"


def estimate_name(label: str) -> str:
    """The returns behind an estimate. `label` says whose they are."""
    return f"{ESTIMATES}/{label}.parquet"


def baseline_weights_name(digest: str) -> str:
    """The run's copy of the weights that `evaluation.baseline` names."""
    return f"{INPUTS}/baseline-{digest[:16]}.safetensors"


def named_files_name(digest: str) -> str:
    """A listing of the user's data files, with their digests."""
    return f"{INPUTS}/files-{digest[:16]}.json"


def written_name(digest: str) -> str:
    """A note that the user's code writes to one of the paths that the config names."""
    return f"{INPUTS}/written-{digest[:16]}.json"


def iteration_of(name: str) -> int | None:
    """The iteration in the base name of a file or folder of ours, or None if it has none."""
    match = re.fullmatch(r"([0-9]{6,})((-[0-9]+)*\.(arrow|safetensors))?", name)
    return int(match[1]) if match else None


_TENSORS = r"(\.shard-\d+)?\.safetensors"
_FILES_BEFORE_THE_JOURNAL = rf"""
    \.lock | start{_TENSORS}
    | {PROBLEMS}/(training|evaluation)\.arrow
    | {OFFLINE}/(training|held-out)-\d{{6,}}\.arrow
    | {INPUTS}/(files|written)-[0-9a-f]{{16}}\.json
    | {INPUTS}/baseline-[0-9a-f]{{16}}{_TENSORS}
    | \.scratch/(probe-)?[0-9a-f]{{16}}\.tmp
"""
_LATER_FILES = rf"""
    journal\.jsonl | journal/[0-9a-f]{{32}}\.jsonl | config\.yaml | metrics\.jsonl | curve\.png
    | {CHECKPOINTS}/\d{{6,}}/((state|learner|behind){_TENSORS}|episodes-\d+\.arrow)
    | {ROLLOUTS}/\d{{6,}}(-\d+)?\.arrow | {IMAGINED}/\d{{6,}}\.arrow | groups/\d{{6,}}\.parquet
    | {EVALUATIONS}/(evaluate-)?\d{{6,}}-\d+-(episodes|problems)[-\w]*\.(parquet|gif)
    | {EVALUATIONS}/champion-\d{{6,}}\.parquet
    | {EVALUATIONS}/\.[0-9a-f]{{16}}/(problems|(weights|start|baseline|own)({_TENSORS})?)
    | {EVALUATIONS}/(start|random|baseline|best|pool)-[0-9a-f]{{16}}\.parquet
    | {ESTIMATES}/(model\.safetensors|(evaluate-|champion-)?\d{{6,}}(-[0-9a-f]{{8}})?\.parquet)
    | {ESTIMATES}/\.[0-9a-f]{{16}}/(weights|baseline|model|{OFFLINE}/[-\w]+\.arrow)
    | \.scratch/\d{{6,}}(-\d+)*\.(arrow|safetensors)
    | tensorboard/events\.out\.tfevents\.\d+\.rllib-lite | loggers/\.?(mlflow|wandb|wandb-step)
    | wandb/.+
"""
_EARLY_FILE = re.compile(_FILES_BEFORE_THE_JOURNAL, re.VERBOSE | re.ASCII)
_RUN_FILE = re.compile(f"{_FILES_BEFORE_THE_JOURNAL} | {_LATER_FILES}", re.VERBOSE | re.ASCII)


def is_run_file(name: str) -> bool:
    """Whether a run writes a file of this name. Any other is the user's, and is never deleted."""
    return bool(_RUN_FILE.fullmatch(name))


def is_early_file(name: str) -> bool:
    """Whether a run writes a file of this name before the first line of its journal."""
    return bool(_EARLY_FILE.fullmatch(name))
