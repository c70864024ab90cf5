"""Which earlier weights a competitive run keeps as its pool of opponents."""

from rllib_lite.storage.records import Checkpoint, File


def pool_after(checkpoint: Checkpoint, size: int) -> dict[int, File]:
    """The pool of the checkpoint that follows `checkpoint`, by iteration. Empty if `size` is 0.

    Its members lie evenly over the whole run, from the first weights on. Whenever there would be
    more than `size`, every second one leaves, and new ones join half as often.
    """
    if not size:
        return {}
    spacing = 1
    while checkpoint.iteration // spacing >= size:
        spacing *= 2
    candidates = checkpoint.pool | {checkpoint.iteration: checkpoint.weights}
    return {number: weights for number, weights in candidates.items() if number % spacing == 0}
