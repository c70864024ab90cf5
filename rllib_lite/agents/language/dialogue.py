"""One episode's conversation: the prompts, the answers' form, and the tokens to train on."""

import re
import string
from collections.abc import Generator, Sequence
from dataclasses import dataclass, field

import numpy as np

from rllib_lite.agents.language.chat import Chat, Message, Tokens
from rllib_lite.agents.language.engine import Answer, Request
from rllib_lite.config.language import LanguageConfig
from rllib_lite.errors import InputError

SEPARATOR = "||"
_ANSWER = re.compile(r"</think>\s*<answer>(.*?)</answer>", re.DOTALL)


class ContextFull(Exception):
    """There is no room for the rest of the turn."""


@dataclass
class Stretch:
    """Tokens that each follow from all before them: a row. Lists have an entry for each."""

    text: str = ""
    tokens: list[int] = field(default_factory=list)
    sampled: list[bool] = field(default_factory=list)
    log_probs: list[float] = field(default_factory=list)
    entropies: list[float] = field(default_factory=list)
    allowed: dict[int, Tokens] = field(default_factory=dict)
    rewards: dict[int, float] = field(default_factory=dict)

    def add_context(self, tokens: Sequence[int], text: str) -> None:
        zeros = [0.0] * len(tokens)
        self.add(Answer(list(tokens), zeros, zeros, [(token,) for token in tokens]), text)

    def add(self, answer: Answer, text: str) -> None:
        for at, allowed in enumerate(answer.allowed, len(self.tokens)):
            self.sampled.append(allowed is None or len(allowed) > 1)
            if allowed and self.sampled[-1]:
                self.allowed[at] = allowed
        self.text += text
        self.tokens += answer.tokens
        self.log_probs += answer.log_probs
        self.entropies += answer.entropies


class Dialogue:
    """Sampled tokens are kept as they are. If the template's text for a later turn does not go
    on from theirs, a new stretch begins, so each answer stays in the context that it came from.
    """

    def __init__(
        self,
        chat: Chat,
        config: LanguageConfig,
        max_context: int,
        rng: np.random.Generator | None,
        instructions: str = "",
    ) -> None:
        self._chat, self._config, self._max_context, self._rng = chat, config, max_context, rng
        self._preamble = "\n".join(filter(None, (chat.as_text(instructions), _form(config))))
        self._turns: list[Message] = []
        self.stretches: list[Stretch] = []
        self.answer_tokens = 0

    def transcript(self) -> list[Message]:
        return self._messages(self._turns)

    def turn(self, obs: str, legal: Sequence[str] = ()) -> Generator[Request, Answer, list[str]]:
        """Yields what it needs sampled. Returns the actions: none if the answer is unreadable."""
        config = self._config
        self._prompt(self._chat.as_text(obs))
        self._turns.append({"role": "assistant", "content": ""})
        if config.legal_only:
            return (yield from self._choose(legal))
        yield from self._say(stop_text="</answer>" if config.think else "")
        return parse_answer(self._turns[-1]["content"], config, legal)

    def _messages(self, turns: list[Message]) -> list[Message]:
        """Not every template has a system role, so the rules open the first message."""
        first, *rest = turns
        opening = "\n\n".join(filter(None, (self._preamble, first["content"])))
        system = self._config.system_prompt
        before = [] if system is None else [{"role": "system", "content": system}]
        return [*before, first | {"content": opening}, *rest]

    def _prompt(self, obs: str) -> None:
        self._turns.append({"role": "user", "content": obs})
        history = self._config.history
        seen = self._turns if history is None else self._turns[-2 * history - 1 :]
        text = self._chat.render(self._messages(seen))
        goes_on = bool(self.stretches) and text.startswith(self.stretches[-1].text)
        stretch = self.stretches[-1] if goes_on else Stretch()
        new = text[len(stretch.text) :]
        tokens = self._chat.encode_more(new) if goes_on else self._chat.encode(new)
        fits = len(stretch.tokens) + len(tokens) < self._max_context
        if fits or not self.stretches:  # Even an episode that cannot begin has a row.
            stretch.add_context(tokens[: self._max_context], new)
            self.stretches += [] if goes_on else [stretch]
        if not fits:
            raise ContextFull

    def _choose(self, legal: Sequence[str]) -> Generator[Request, Answer, list[str]]:
        chat, config, closing = self._chat, self._config, ""
        if not legal:
            raise InputError(
                "language.legal_only needs a list of strings in the environment's "
                "info['legal_actions']; give that, or set language.legal_only=false"
            )
        if config.think:
            self._write("<think>")
            yield from self._say(stop_text="</think>")
            closed = "</think>" in self._turns[-1]["content"]
            self._write("<answer>" if closed else "</think><answer>")
            closing = "</answer>"
        actions: list[str] = []
        while True:
            texts = {action: " " * bool(actions) + chat.as_text(action) for action in legal}
            last = {
                (*chat.encode_more(text + closing), chat.end): one for one, text in texts.items()
            }
            more = {chat.encode_more(f"{text} {SEPARATOR}"): one for one, text in texts.items()}
            options = last | more if len(actions) + 1 < config.actions_per_turn else last
            chosen = yield from self._say(choices=list(options))
            actions.append(options[chosen])
            if chosen in last:
                return actions

    def _write(self, text: str) -> None:
        stretch, tokens = self.stretches[-1], self._chat.encode_more(text)
        if len(stretch.tokens) + len(tokens) >= self._max_context:
            raise ContextFull
        stretch.add_context(tokens, text)
        self._turns[-1]["content"] += text

    def _say(
        self, choices: Sequence[Tokens] = (), stop_text: str = ""
    ) -> Generator[Request, Answer, Tokens]:
        chat, stretch = self._chat, self.stretches[-1]
        wanted = max(map(len, choices), default=self._config.max_new_tokens)
        room = self._max_context - len(stretch.tokens)
        seed = int(self._rng.integers(2**63)) if self._rng else None
        answer = yield Request(tuple(stretch.tokens), min(wanted, room), seed, choices, stop_text)
        stretch.add(answer, chat.decode(answer.tokens))
        self.answer_tokens += len(answer.tokens)
        ended = bool(answer.tokens) and answer.tokens[-1] in chat.stops
        self._turns[-1]["content"] += chat.decode(answer.tokens[:-1] if ended else answer.tokens)
        if room < wanted and not answer.complete:
            raise ContextFull
        return tuple(answer.tokens)


def _form(config: LanguageConfig) -> str:
    sentences = []
    if config.think:
        sentences.append("Reply in this form: <think>your reasoning</think><answer>...</answer>")
    if config.actions_per_turn > 1:
        sentences.append(f"Give up to {config.actions_per_turn} actions, separated by {SEPARATOR}")
    return "\n".join(sentences)


def parse_answer(text: str, config: LanguageConfig, legal: Sequence[str]) -> list[str]:
    """The actions in a free answer, or none if any part of it cannot be read."""
    if config.think:
        text = found[1] if (found := _ANSWER.search(text)) else ""
    parts = (
        text.split(SEPARATOR)[: config.actions_per_turn] if config.actions_per_turn > 1 else [text]
    )
    actions = [part.strip() for part in parts]
    if legal:
        known = {_bare(action): action for action in legal}
        actions = [one if one in legal else known.get(_bare(one), "") for one in actions]
    return actions if all(actions) else []


def _bare(action: str) -> str:
    return action.strip(string.punctuation + string.whitespace).casefold() or action
