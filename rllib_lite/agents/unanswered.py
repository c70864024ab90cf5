"""The message about episodes in which a language model never got to answer.

That happens if the prompt leaves no room for a single turn in `language.max_context`.
"""

import numpy as np

from rllib_lite.errors import counted, harmless

_MOST_NAMED = 10


def unanswered_text(problems: np.ndarray, seeds: np.ndarray) -> str:
    """A message that names the unanswered episodes: by their problem's id, or else by their seed.

    `problems` and `seeds` have an entry for each such episode. A problem's id may be None.
    """
    episode_names = [
        f"seed {seed}" if problem_id is None else f"problem {problem_id:.40}"
        for problem_id, seed in zip(problems, seeds, strict=True)
    ]
    names = list(dict.fromkeys(episode_names))  # The episodes of a group have the same name.
    more = f" and {len(names) - _MOST_NAMED} more" if len(names) > _MOST_NAMED else ""
    return harmless(
        f"{counted(len(seeds), 'episode')} got no answer, since not one turn fits the context: "
        f"{', '.join(names[:_MOST_NAMED])}{more}. Those have no score and are left out. Shorten "
        "the prompts, or raise language.max_context."
    )
