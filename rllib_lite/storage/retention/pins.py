"""Which checkpoints are pinned, so that pruning keeps them, and how a user names a checkpoint.

The first weights, the best checkpoints and those at which the run ended are pinned, until the user
unpins them. So are the weights in a competitive run's pool, while they are in it. Pins follow
from the journal, and have no record of their own.
"""

from collections.abc import Collection, Iterable
from typing import Literal

from rllib_lite.config.sections.evaluation import Yardstick
from rllib_lite.errors import InputError
from rllib_lite.storage.records import Progress

Choice = Literal["first", "best", "last"] | int
"""A checkpoint, by what it is or by its iteration."""
FIRST = "first weights"
"""The reason for which iteration 0 is pinned."""
OPPONENT = "opponent"
"""The reason for which the members of a competitive run's pool are pinned."""
WEIGHTS_ONLY = {FIRST, OPPONENT}
"""A checkpoint that is pinned for no other reasons keeps only its weights."""
FINISHED = "finished here"
"""The reason for which a checkpoint is pinned when the run ended there."""


def checkpoint_choice(checkpoint: str | int | None, best: bool = False) -> Choice:
    """The checkpoint that a user asks for by name or iteration, or with the switch `best`."""
    if checkpoint is None:
        return "best" if best else "last"
    name = str(checkpoint).strip().lower()
    if best and name != "best":
        raise InputError(f"both best and the checkpoint {name} are asked for; give one")
    match name:
        case "first" | "best" | "last":
            return name
    if not (name.isascii() and name.isdecimal() and len(name) < 20):
        raise InputError(f"the checkpoint is {name!r:.80}; give first, best, last or an iteration")
    return int(name)


def pin_reasons(
    progress: Progress, finished_at: Iterable[int], unpinned: Collection[int]
) -> dict[int, list[str]]:
    """For each pinned iteration, why it is pinned.

    `finished_at` are the iterations at which the run has ended, and `unpinned` those that the
    user has released.
    """
    reasons = {0: [FIRST]}
    for best in progress.bests:
        reasons.setdefault(best.iteration, []).append(f"best {describe_yardstick(best.yardstick)}")
    for iteration in finished_at:
        reasons.setdefault(iteration, []).append(FINISHED)
    reasons = {iteration: reasons[iteration] for iteration in reasons if iteration not in unpinned}
    for iteration in progress.checkpoint.pool:
        reasons.setdefault(iteration, []).append(OPPONENT)
    return reasons


def describe_yardstick(yardstick: Yardstick) -> str:
    """A way of evaluating in words, such as "by return over 10 episodes"."""
    lowest = "lowest " if yardstick["lower_is_better"] else ""
    text = f"by {lowest}{yardstick['best_by']} over {yardstick['episodes'] or 'all'} episodes"
    if yardstick["samples"] > 1:
        text += f" with {yardstick['samples']} samples each"
    elif not yardstick["deterministic"]:
        text += " with sampled actions"
    if yardstick["max_episode_steps"]:
        text += f" of at most {yardstick['max_episode_steps']} steps"
    if yardstick["env"]:
        text += " on evaluation.env"
    if "baseline" in yardstick:
        text += f" that include {yardstick['baseline']} as an opponent"
    return text
