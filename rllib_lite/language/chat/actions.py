"""The form in which a model is asked to give its actions, and reading them from its answer.

`language.think` asks for think and answer tags, and `language.actions_per_turn` for several actions
with a separator between them.
"""

import re
import string
from collections.abc import Sequence

from rllib_lite.config.sections.language import LanguageConfig

SEPARATOR = "||"
_TAGGED_ANSWER = re.compile(r"</think>\s*<answer>(.*?)</answer>", re.DOTALL)


def form_instructions(config: LanguageConfig) -> str:
    """The lines of the prompt that tell the model the form. Empty if any form will do."""
    sentences = []
    if config.think:
        sentences.append("Reply in this form: <think>your reasoning</think><answer>...</answer>")
    if config.actions_per_turn > 1:
        sentences.append(f"Give up to {config.actions_per_turn} actions, separated by {SEPARATOR}")
    return "\n".join(sentences)


def parse_answer(text: str, config: LanguageConfig, legal: Sequence[str]) -> list[str]:
    """The actions in a free answer, or none if any part of it cannot be read.

    If there are `legal` actions, each action must be one of them, apart from its case and the
    punctuation around it.
    """
    text = _up_to(config.stop, text)
    if config.think:
        tagged = _TAGGED_ANSWER.search(text)
        text = tagged[1] if tagged else ""
    parts = [text]
    if config.actions_per_turn > 1:
        parts = text.split(SEPARATOR)[: config.actions_per_turn]
    actions = [part.strip() for part in parts]
    if legal:
        legal_by_bare_form = {_bare(action): action for action in legal}
        actions = [
            action if action in legal else legal_by_bare_form.get(_bare(action), "")
            for action in actions
        ]
    return actions if all(actions) else []


def _up_to(stops: Sequence[str], text: str) -> str:
    """`text` up to the end of its first stop string, whose last token may have more letters."""
    ends = [text.index(stop) + len(stop) for stop in stops if stop in text]
    return text[: min(ends, default=None)]


def _bare(action: str) -> str:
    """`action` in lower case and without punctuation around it, unless nothing would be left."""
    return action.strip(string.punctuation + string.whitespace).casefold() or action
