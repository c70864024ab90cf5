"""Every random stream of a run, derived from its seed and a position.

No generator lives longer than a stage, so none has to be saved for a run to resume exactly.
"""

import hashlib

# Reset seeds stay below 2**31, which every seeding API takes. Training has the lower half and
# evaluation the upper, so the two never meet.
_HALF = 2**30
# Odd, so that multiplying by it permutes the half: a run repeats no seed in 2**30 episodes.
_STRIDE = 663_608_943
# Four rounds make a Feistel network a strong pseudorandom permutation (Luby and Rackoff).
_FEISTEL_ROUNDS = 4


def derive_seed(seed: int, purpose: str, *position: int | str) -> int:
    """A 63-bit seed for one purpose at one position, such as (iteration, rank)."""
    text = "/".join(map(str, (seed, purpose, *position)))
    digest = hashlib.blake2b(text.encode(), digest_size=8).digest()
    return int.from_bytes(digest) >> 1


def training_seed(seed: int, number: int) -> int:
    """The reset seed of training episode or group `number`."""
    return (derive_seed(seed, "training") + number * _STRIDE) % _HALF


def evaluation_seed(seed: int, number: int) -> int:
    """The reset seed of evaluation episode `number`."""
    return _HALF + (derive_seed(seed, "evaluation") + number * _STRIDE) % _HALF


def problem_seed(seed: int, problem_id: str) -> int:
    """The reset seed with which a problem is evaluated, wherever it stands in its file."""
    return evaluation_seed(seed, derive_seed(0, "problem", problem_id))


def is_held_out(problem_id: str, share: float) -> bool:
    """Whether a problem is in the `share` of its data set that is held out for evaluation.

    Only the id decides, so a problem keeps its side under any seed and as its data set grows.
    """
    return derive_seed(0, "holdout", problem_id) < share * 2**63


def shuffled_problem(seed: int, number: int, count: int) -> int:
    """The index of the problem that group `number` plays, in a data set of `count` problems.

    Each epoch of `count` groups plays every problem once, in a new order. A Feistel network
    permutes the numbers of an even bit length, and is applied until the result is below `count`
    (Black and Rogaway, 2002). So no order has to be held or saved.
    """
    epoch, index = divmod(number, count)
    half_bits = max((count.bit_length() + 1) // 2, 2)
    half_mask = (1 << half_bits) - 1
    while True:
        left = index >> half_bits
        right = index & half_mask
        for round_number in range(_FEISTEL_ROUNDS):
            round_hash = derive_seed(seed, "order", epoch, round_number, right)
            mixed = left ^ (round_hash & half_mask)
            left = right
            right = mixed
        index = (left << half_bits) | right
        if index < count:
            return index
