"""Naming the episodes in which the policy never got to act."""

import numpy as np

from rllib_lite.errors import counted, harmless

_MOST_NAMED = 10


def unanswered_text(problems: np.ndarray, seeds: np.ndarray) -> str:
    """`problems` and `seeds` have an entry for each episode. A problem's id may be None."""
    pairs = zip(problems, seeds, strict=True)
    names = [
        *dict.fromkeys(f"seed {seed}" if id is None else f"problem {id:.40}" for id, seed in pairs)
    ]
    more = f" and {len(names) - _MOST_NAMED} more" if len(names) > _MOST_NAMED else ""
    return harmless(
        f"{counted(len(seeds), 'episode')} got no answer, since not one turn fits the context: "
        f"{', '.join(names[:_MOST_NAMED])}{more}. Those have no score and are left out. Shorten "
        "the prompts, or raise language.max_context."
    )
