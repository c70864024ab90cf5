"""One episode's conversation: the prompts, the answers' form, and the tokens to train on."""

import contextlib
import itertools
import re
import string
from collections import Counter
from collections.abc import Generator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

import numpy as np

from rllib_lite.agents.language.chat import Schemas, Tokens
from rllib_lite.agents.language.engines.base import Answer, Engine, Request
from rllib_lite.agents.language.tools.box import COUNTS
from rllib_lite.agents.language.tools.forms import HELLO
from rllib_lite.agents.language.voice import Voice
from rllib_lite.config.language import LanguageConfig
from rllib_lite.envs.text.messages import Message
from rllib_lite.errors import InputError

T = TypeVar("T")
Talking = Generator[Request | None, Any, T]
"""Yields what it needs sampled and is sent the answer, or yields None while its tools work."""
_SAID = "probe_answer"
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


def converse(
    lanes: Sequence[Talking[None]], engine: Engine, rng: np.random.Generator | None
) -> None:
    """Run all to their ends. The engine gets a request of each at once, however long tools take."""
    answers: dict[Talking[None], Answer | None] = dict.fromkeys(lanes)
    while answers:
        wants: dict[Talking[None], Request | None] = dict.fromkeys(answers)
        while busy := [lane for lane, request in wants.items() if request is None]:
            for lane in busy:
                try:
                    wants[lane] = lane.send(answers.pop(lane, None))
                except StopIteration:
                    del wants[lane]
        requests = [
            replace(request, seed=int(rng.integers(2**63)) if rng else None)
            for request in filter(None, wants.values())
        ]
        answers = dict(zip(wants, engine.generate(requests) if requests else (), strict=True))


class Dialogue:
    """Sampled tokens are kept as they are. If the template's text for a later turn does not go
    on from theirs, a new stretch begins, so each answer stays in the context that it came from.
    """

    def __init__(
        self,
        voice: Voice,
        instructions: str = "",
        problem: Mapping[str, Any] | None = None,
        *,
        has_turns: bool = True,
        schemas: Schemas = (),
    ) -> None:
        """`schemas` describe other tools than the config's, for an example."""
        self._voice, self._chat, self._config = voice, voice.chat, (config := voice.config)
        self._problem, schemas = problem, schemas or voice.toolbox.schemas
        of_tools, self._tools = voice.form.introduce(schemas) if schemas else ("", ())
        parts = voice.chat.as_text(instructions), voice.chat.as_text(of_tools), _form(config)
        self._preamble = "\n".join(filter(None, parts))
        has_parts = config.legal_only and (config.think or config.actions_per_turn > 1)
        self._goes_on = has_turns or has_parts or bool(config.tools)
        self._opening: list[Message] = []
        """A chat prompt's messages before its last. They stay in view."""
        self._turns: list[Message] = []
        self.stretches: list[Stretch] = []
        self.counts = Counter(
            dict.fromkeys(("answer_tokens", "cut_answers", *COUNTS * bool(config.tools)), 0)
        )

    def transcript(self) -> list[Message]:
        return self._messages(self._turns)

    def turn(self, obs: str | list[Message], legal: Sequence[str] = ()) -> Talking[list[str]]:
        """Returns the actions: none if the answer is unreadable."""
        config, voice = self._config, self._voice
        self._hear([{"role": "user", "content": obs}] if isinstance(obs, str) else obs)
        self._prompt()
        if config.legal_only:
            return (yield from self._choose(legal))
        stops = (*config.stop, *["</answer>"] * config.think)
        for round in itertools.count():
            yield from self._say(stop_texts=stops)
            said = self._turns[-1]["content"]
            made = voice.form.parse(said.rpartition("</think>")[2]) if config.tools else []
            if not made or round == config.max_tool_rounds:
                break
            results = yield from voice.toolbox.answer(made, voice.calls, self._problem, self.counts)
            self._show_results(results)
        return [] if made else parse_answer(_up_to(config.stop, said), config, legal)

    def replay(self, prompt: Sequence[Message], rest: Sequence[Message]) -> None:
        """Go through an example, as if the model had sampled the answers among `rest`."""
        self._hear(prompt)
        is_prompted = False
        for role, messages in itertools.groupby(rest, lambda message: message["role"]):
            if role == "tool":
                self._show_results([*messages])
            elif role != "assistant":
                self._hear([*messages])
            for message in messages if role == "assistant" else ():
                if not is_prompted:
                    self._prompt()
                text, is_prompted = self._voice.taken_in(message)["content"], False
                tokens = [*self._chat.encode_more(text), self._chat.end]
                zeros = [0.0] * len(tokens)
                self._record(Answer(tokens, zeros, zeros, [None] * len(tokens), complete=True))
                if len(self.stretches[-1].tokens) > self._voice.max_context:
                    raise ContextFull
            is_prompted = role == "tool"

    def _hear(self, messages: Sequence[Message]) -> None:
        heard = [*map(self._voice.taken_in, messages)]
        if not self._turns:
            self._opening, heard = heard[:-1], heard[-1:]
        self._turns += heard

    def _messages(self, turns: list[Message]) -> list[Message]:
        """Not every template has a system role, so the rules open the first of `turns`."""
        first, *rest = turns
        opening = "\n\n".join(filter(None, (self._preamble, first["content"])))
        system, before = self._config.system_prompt, self._opening
        if system is not None and not (before and before[0]["role"] in ("system", "developer")):
            before = [{"role": "system", "content": system}, *before]
        return [*before, first | {"content": opening}, *rest]

    def _render(self, messages: Sequence[Message]) -> str:
        return self._chat.render(self._voice.for_template(messages), tools=self._tools)

    def _prompt(self) -> None:
        """Show all that is in view, and begin an answer."""
        history = self._config.history
        starts = [at for at, message in enumerate(self._turns) if message["role"] == "user"]
        first = 0 if history is None else starts[-history - 1 :][0]
        text = self._render(self._messages(self._turns[first:]))
        goes_on = bool(self.stretches) and text.startswith(self.stretches[-1].text)
        stretch = self.stretches[-1] if goes_on else Stretch()
        new, room = text[len(stretch.text) :], self._voice.max_context
        tokens = self._chat.encode_more(new) if goes_on else self._chat.encode(new)
        fits = len(stretch.tokens) + len(tokens) < room
        if fits or not self.stretches:  # Even an episode that cannot begin has a row.
            stretch.add_context(tokens[:room], new)
            self.stretches += [] if goes_on else [stretch]
        if not fits:
            raise ContextFull
        self._turns.append({"role": "assistant", "content": ""})

    def _show_results(self, messages: Sequence[Message]) -> None:
        """Add only what the template puts after an answer, so that it cannot rewrite the call."""
        self._turns += (results := [*map(self._voice.taken_in, messages)])
        text = self._render([HELLO, {"role": "assistant", "content": _SAID}, *results])
        _, is_kept, after = text.partition(_SAID)
        if not is_kept:
            return self._prompt()
        if self.stretches[-1].tokens[-1] in self._chat.stops:
            with contextlib.suppress(IndexError):
                after = after.split(self._chat.decode([self._chat.end]), 1)[1]
        self._add_context(after)
        self._turns.append({"role": "assistant", "content": ""})

    def _choose(self, legal: Sequence[str]) -> Talking[list[str]]:
        chat, config, closing = self._chat, self._config, ""
        if not legal:
            raise InputError(
                "language.legal_only needs a list of strings in the environment's "
                "info['legal_actions']; give that, or set language.legal_only=false"
            )
        if config.think:
            self._write("<think>")
            yield from self._say(stop_texts=["</think>"])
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

    def _add_context(self, text: str) -> None:
        stretch, tokens = self.stretches[-1], self._chat.encode_more(text)
        if len(stretch.tokens) + len(tokens) >= self._voice.max_context:
            raise ContextFull
        stretch.add_context(tokens, text)

    def _write(self, text: str) -> None:
        self._add_context(text)
        self._turns[-1]["content"] += text

    def _say(
        self, choices: Sequence[Tokens] = (), stop_texts: Sequence[str] = ()
    ) -> Talking[Tokens]:
        prompt = tuple(self.stretches[-1].tokens)
        wanted = max(map(len, choices), default=self._config.max_new_tokens)
        room = self._voice.max_context - len(prompt)
        answer = yield Request(prompt, min(wanted, room), choices, stop_texts, self._goes_on)
        self._record(answer)
        if room < wanted and not answer.complete:
            raise ContextFull
        return tuple(answer.tokens)

    def _record(self, answer: Answer) -> None:
        chat, tokens = self._chat, answer.tokens
        self.stretches[-1].add(answer, chat.decode(tokens))
        self.counts.update(answer_tokens=len(tokens), cut_answers=int(not answer.complete))
        ended = bool(tokens) and tokens[-1] in chat.stops
        self._turns[-1]["content"] += chat.decode(tokens[:-1] if ended else tokens)


def _up_to(stops: Sequence[str], text: str) -> str:
    """The token that completes a stop string may have more letters."""
    return text[: min((text.index(s) + len(s) for s in stops if s in text), default=None)]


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
