"""The names of the files in a run directory. docs/formats.md says what each holds."""

import re

CONFIG = "config.yaml"
JOURNAL = "journal.jsonl"
METRICS = "metrics.jsonl"
CURVE = "curve.png"
START = "start.safetensors"
CHECKPOINTS = "checkpoints"
ROLLOUTS = "rollouts"
EVALUATIONS = "evaluations"
IMAGINED = "imagined"
PROBLEMS = "problems"
OFFLINE = "offline"
HELD_OUT = f"{OFFLINE}/held-out"
SCRATCH = ".scratch"
OURS = {
    *(CONFIG, JOURNAL, METRICS, CURVE, START, CHECKPOINTS, ROLLOUTS, EVALUATIONS, IMAGINED),
    *(PROBLEMS, OFFLINE, SCRATCH, ".lock", "groups", "journal", "tensorboard", "wandb"),
}
"""Any other name in a run directory is a logger's, which may want to read it again."""
JOURNAL_PART = b'{"kind": "part"'
"""Begins a line of the journal that stands for the lines of another file."""
HISTORY, CHAMPION, CHAMPIONS, CANDIDATES = "history.json", "champion", "champions", "candidates"
"""Of a retraining job."""


def journal_part_name(digest: str) -> str:
    return f"journal/{digest[:32]}.jsonl"


def batch_name(iteration: int, round: int) -> str:
    return f"{ROLLOUTS}/{iteration:06}{f'-{round}' if round else ''}.arrow"


def logs_name(number: int, is_held_out: bool) -> str:
    return f"{HELD_OUT if is_held_out else f'{OFFLINE}/training'}-{number:06}.arrow"


def part_name(iteration: int, round: int, rank: int) -> str:
    return f"{SCRATCH}/{iteration:06}-{round}-{rank}.arrow"


def verdicts_name(iteration: int) -> str:
    return f"groups/{iteration:06}.parquet"


def state_name(iteration: int) -> str:
    return f"{CHECKPOINTS}/{iteration:06}/state.safetensors"


def behind_name(iteration: int) -> str:
    return f"{CHECKPOINTS}/{iteration:06}/behind.safetensors"


def fitted_name(iteration: int) -> str:
    return f"{SCRATCH}/{iteration:06}.safetensors"


def imagined_name(iteration: int) -> str:
    return f"{IMAGINED}/{iteration:06}.arrow"


def open_episodes_name(iteration: int, rank: int) -> str:
    return f"{CHECKPOINTS}/{iteration:06}/episodes-{rank}.arrow"


def results_name(iteration: int, label: str) -> str:
    return f"{EVALUATIONS}/{iteration:06}-{label}.parquet"


def iteration_of(name: str) -> int | None:
    """The iteration that a file or folder of ours belongs to, by its last name."""
    match = re.fullmatch(r"(\d{6,})((-\d+)*\.arrow|\.safetensors)?", name)
    return int(match[1]) if match else None
