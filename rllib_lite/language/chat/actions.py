"""The form in which a model is asked to give actions, and reading them from its answer."""

import re
import string
from collections.abc import Sequence

from rllib_lite.config.sections.language import LanguageConfig

SEPARATOR = "||"
_TAGGED_ANSWER = re.compile(r"</think>\s*<answer>(.*?)</answer>", re.DOTALL)


def form_instructions(config: LanguageConfig) -> str:
    sentences = []
    if config.think:
        sentences.append("Reply in this form: <think>your reasoning</think><answer>...</answer>")
    if config.actions_per_turn > 1:
        sentences.append(f"Give up to {config.actions_per_turn} actions, separated by {SEPARATOR}")
    return "\n".join(sentences)


def parse_answer(text: str, config: LanguageConfig, legal: Sequence[str]) -> list[str]:
    """The actions in a free answer, or none if any part of it cannot be read."""
    text = _up_to(config.stop, text)
    if config.think:
        found = _TAGGED_ANSWER.search(text)
        text = found[1] if found else ""
    parts = [text]
    if config.actions_per_turn > 1:
        parts = text.split(SEPARATOR)[: config.actions_per_turn]
    actions = [part.strip() for part in parts]
    if legal:
        known = {_bare(action): action for action in legal}
        actions = [one if one in legal else known.get(_bare(one), "") for one in actions]
    return actions if all(actions) else []


def _up_to(stops: Sequence[str], text: str) -> str:
    """`text` up to the end of its first stop string, whose last token may have more letters."""
    ends = [text.index(stop) + len(stop) for stop in stops if stop in text]
    return text[: min(ends, default=None)]


def _bare(action: str) -> str:
    return action.strip(string.punctuation + string.whitespace).casefold() or action
