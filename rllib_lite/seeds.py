"""Every random stream of a run, derived from its seed and a position.

No generator lives longer than a stage, so none has to be saved for a run to resume exactly.
"""

import hashlib

# Reset seeds stay below 2**31, which every seeding API takes. Training has the lower half and
# evaluation the upper, so the two never meet.
_HALF = 2**30
# Odd, so that multiplying by it permutes the half: a run repeats no seed in 2**30 episodes.
_STRIDE = 663_608_943


def derive_seed(seed: int, purpose: str, *position: int | str) -> int:
    """A 63-bit seed for one purpose at one position, such as (iteration, rank)."""
    text = "/".join(map(str, (seed, purpose, *position)))
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest()) >> 1


def training_seed(seed: int, number: int) -> int:
    """The reset seed of training episode or group `number`."""
    return (derive_seed(seed, "training") + number * _STRIDE) % _HALF


def evaluation_seed(seed: int, number: int) -> int:
    """The reset seed of evaluation episode `number`."""
    return _HALF + (derive_seed(seed, "evaluation") + number * _STRIDE) % _HALF
