"""One episode's conversation: its prompts, its answers, and the tokens to train on.

`Dialogue.turn` is a coroutine that yields requests for an engine, which `engines/rounds.py` runs.
`Dialogue.replay` builds the same token sequences from an example conversation, without a model.
"""

import itertools
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from rllib_lite.envs.text.messages import Message, is_learned
from rllib_lite.errors import InputError
from rllib_lite.language.chat.actions import SEPARATOR, form_instructions, parse_answer
from rllib_lite.language.chat.layout import CLOSE_TAG, OPEN_TAG
from rllib_lite.language.chat.template import Schemas, Tokens
from rllib_lite.language.conversation.format import Reply
from rllib_lite.language.conversation.sequence import TokenSequence
from rllib_lite.language.conversation.setup import ChatSetup
from rllib_lite.language.engines.base import Answer, Request
from rllib_lite.language.engines.rounds import Talking
from rllib_lite.language.tools.box import COUNTS


class ContextFull(Exception):
    """There is no room for the rest of the turn."""


class Dialogue:
    """The messages of one episode, and the token sequences in which the model saw them.

    Sampled tokens are kept as they are, and never tokenised again. If the template's text for a
    later turn does not go on from them, a new token sequence begins. So each answer is trained in
    the context that it was sampled in.

    Args:
        chat_setup: The model's settings, template and tools.
        instructions: The environment's rules, which open the first prompt.
        problem: The episode's row, for tools that ask for it.
        has_turns: Whether another turn may follow an answer.
        thoughts_in_action: Whether a free answer's action is all of it, not only its content.
        tools: Schemas that replace those of the config, for an example that has its own.
    """

    def __init__(
        self,
        chat_setup: ChatSetup,
        instructions: str = "",
        problem: Mapping[str, Any] | None = None,
        *,
        has_turns: bool = True,
        thoughts_in_action: bool = False,
        tools: Schemas = (),
    ) -> None:
        config = chat_setup.config
        self._chat_setup = chat_setup
        self._chat = chat_setup.chat
        self._format = chat_setup.format
        self._config = config
        self._problem = problem
        self._thoughts_in_action = thoughts_in_action

        self._tools = tools or chat_setup.toolbox.schemas
        about_tools = ""
        self._tools_for_template: Schemas = ()
        if self._tools:
            about_tools, self._tools_for_template = self._format.tool_form.introduce(self._tools)
        parts = [
            self._chat.as_text(instructions),
            self._chat.as_text(about_tools),
            form_instructions(config),
        ]
        self._preamble = "\n".join(part for part in parts if part)

        answers_in_parts = config.legal_only and (config.think or config.actions_per_turn > 1)
        self._goes_on = has_turns or answers_in_parts or bool(config.tools)
        """Whether a later request may continue an answer, so that its cache is worth keeping."""
        self._opening: list[Message] = []
        """A chat prompt's messages before its last. They always stay in view."""
        self._turns: list[Message | Reply] = []
        self._answer_prompt = ""
        """The text of the context in which the current answer began."""
        self._answer_text = ""
        self._first_answer_start = 0
        """The position of the first answer in its token sequence."""
        self.sequences: list[TokenSequence] = []
        self.counts = Counter({"answer_tokens": 0, "cut_answers": 0})
        if config.tools:
            self.counts.update(dict.fromkeys(COUNTS, 0))

    def transcript(self) -> list[Message]:
        """The whole conversation, with each answer as the text that was sampled."""
        return self._with_preamble([_as_sampled(turn) for turn in self._turns])

    def messages(self) -> list[Message]:
        """The whole conversation, with each answer's thoughts and calls under their own keys."""
        return self._with_preamble([_as_message(turn) for turn in self._turns])

    def messages_after_prompt(self) -> list[Message]:
        """The messages from the first answer on."""
        return [_as_message(turn) for turn in self._turns[1:]]

    def tokens_after_prompt(self) -> list[int]:
        """The tokens of the first answer and of all that followed it, tools' results included.

        If the episode has several token sequences, these are only the sampled tokens.
        """
        if len(self.sequences) == 1:
            return self.sequences[0].tokens[self._first_answer_start :]
        tokens: list[int] = []
        for sequence in self.sequences:
            tokens.extend(itertools.compress(sequence.tokens, sequence.sampled))
        return tokens

    def last_answer(self) -> str | None:
        """The text of the latest sampled answer, or None if there has been none."""
        has_replied = any(isinstance(turn, Reply) for turn in self._turns)
        return self._latest_reply().text if has_replied else None

    def turn(self, obs: str | list[Message], legal: Sequence[str] = ()) -> Talking[list[str]]:
        """Answer `obs`, after any calls of tools. Returns the actions, or none if unreadable.

        `legal` has the actions that the environment allows, if it says. Raises `ContextFull` if the
        turn does not fit.
        """
        config = self._config
        self._add_messages([{"role": "user", "content": obs}] if isinstance(obs, str) else obs)
        self._prompt()
        if config.legal_only:
            return (yield from self._choose(legal))

        has_thought = self._format.layout.is_turned_off
        for tool_rounds in itertools.count():
            yield from self._sample_freely()
            reply = self._latest_reply()
            has_thought = has_thought or bool(reply.thoughts) or CLOSE_TAG in reply.text
            if not reply.calls:
                break
            if tool_rounds == config.max_tool_rounds:
                return []
            results = yield from self._chat_setup.toolbox.answer(
                reply.calls, self._chat_setup.calls, self._problem, self.counts
            )
            self._add_messages(results)
            self._prompt_after_results()

        text = reply.content
        if config.think and has_thought:  # Perhaps in the template's own way, or before a call.
            text = CLOSE_TAG + text
        elif self._thoughts_in_action and not legal:
            text = self._format.answer_in(reply)
        return parse_answer(text, config, legal)

    def replay(self, prompt: Sequence[Message], rest: Sequence[Message]) -> None:
        """Go through an example, as if the model had sampled the answers among `rest`."""
        self._add_messages(prompt)
        was_learned = False
        for message in rest:
            if not is_learned(message):
                self._add_messages([message])
                was_learned = was_learned and message["role"] == "tool"
                continue
            answer = self._format.taken_in(message)
            after_results = _as_message(self._turns[-1])["role"] == "tool"
            written = self._format.write(answer, after_results=after_results)
            if after_results and was_learned:
                self._prompt_after_results(without=written.replaces)
            else:
                self._prompt(without=written.replaces)

            tokens = [*self._chat.encode_more(written.text), written.end]
            zeros = [0.0] * len(tokens)
            self._record(Answer(tokens, zeros, zeros, [None] * len(tokens), complete=True))
            self._turns[-1] = answer
            was_learned = True
            if len(self.sequences[-1].tokens) > self._chat_setup.max_context:
                raise ContextFull

    def _latest_reply(self) -> Reply:
        """The latest answer that was sampled."""
        return next(turn for turn in reversed(self._turns) if isinstance(turn, Reply))

    def _add_messages(self, messages: Sequence[Message]) -> None:
        cleaned = [self._format.taken_in(message) for message in messages]
        if not self._turns:
            self._opening = cleaned[:-1]
            cleaned = cleaned[-1:]
        self._turns += cleaned

    def _with_preamble(self, turns: list[Message]) -> list[Message]:
        """The opening messages, and then `turns`.

        Not every template has a system role, so the rules open the first of `turns`.
        """
        first, *rest = turns
        content = "\n\n".join(part for part in (self._preamble, first["content"]) if part)
        before = self._opening
        has_system_prompt = bool(before) and before[0]["role"] in ("system", "developer")
        if self._config.system_prompt is not None and not has_system_prompt:
            before = [{"role": "system", "content": self._config.system_prompt}, *before]
        return [*before, first | {"content": content}, *rest]

    def _prompt(self, without: str = "") -> None:
        """Show the turns that are in view, less the ending `without`, and begin an answer."""
        turns = [_as_message(turn) for turn in self._turns]
        if self._config.history is not None:
            prompts = [index for index, message in enumerate(turns) if message["role"] == "user"]
            prompts_in_view = prompts[-(self._config.history + 1) :]
            turns = turns[prompts_in_view[0] :]
        text = self._format.prompt(self._with_preamble(turns), self._tools_for_template)
        text = text.removesuffix(without)

        if self.sequences and text.startswith(self.sequences[-1].text):
            self._add_context(text.removeprefix(self.sequences[-1].text))
        else:
            tokens = self._chat.encode(text)
            fits = len(tokens) < self._chat_setup.max_context
            if fits or not self.sequences:  # Even an episode that cannot begin has a row.
                self.sequences.append(TokenSequence())
                self.sequences[-1].add_context(tokens[: self._chat_setup.max_context], text)
            if not fits:
                raise ContextFull
        self._begin_answer()

    def _prompt_after_results(self, without: str = "") -> None:
        """Add only what the template puts after an answer, so that it cannot rewrite the calls."""
        turns = [_as_message(turn) for turn in self._turns]
        last_answer = max(
            index for index, message in enumerate(turns) if message["role"] == "assistant"
        )
        text = self._format.text_after_calls(turns[last_answer], turns[last_answer + 1 :])
        if text is None:
            self._prompt(without)
            return
        if self.sequences[-1].tokens[-1] in self._chat.stops:
            text = self._format.without_end(text)
        self._add_context(text.removesuffix(without))
        self._begin_answer()

    def _begin_answer(self) -> None:
        if len(self._turns) == 1:
            self._first_answer_start = len(self.sequences[-1].tokens)
        self._answer_prompt = self.sequences[-1].text
        self._answer_text = ""
        self._turns.append(Reply(""))

    def _extend_answer(self, text: str) -> None:
        self._answer_text += text
        tools = self._tools if self._config.tools else ()
        self._turns[-1] = self._format.read(self._answer_prompt, self._answer_text, tools)

    def _choose(self, legal: Sequence[str]) -> Talking[list[str]]:
        """Sample an answer that has nothing but legal actions, after any thoughts."""
        chat = self._chat
        if not legal:
            raise InputError(
                "language.legal_only needs a list of strings in the environment's "
                "info['legal_actions']; give that, or set language.legal_only=false"
            )
        yield from self._reach_the_actions()
        closing = "</answer>" if self._config.think else ""
        actions: list[str] = []
        while True:
            space = " " if actions else ""
            # Each legal action either ends the answer, or is followed by the separator.
            ending: dict[Tokens, str] = {}
            going_on: dict[Tokens, str] = {}
            for action in legal:
                text = space + chat.as_text(action)
                ending[(*chat.encode_more(text + closing), chat.end)] = action
                if len(actions) + 1 < self._config.actions_per_turn:
                    going_on[chat.encode_more(f"{text} {SEPARATOR}")] = action
            options = ending | going_on
            chosen = yield from self._sample(choices=list(options))
            actions.append(options[chosen])
            if chosen in ending:
                return actions

    def _reach_the_actions(self) -> Talking[None]:
        """Write what must stand before a restricted answer, and sample its thoughts if asked to."""
        layout = self._format.layout
        is_thinking = layout.is_thinking(self._answer_prompt)
        if not self._config.think:
            end_of_thoughts = layout.think_close if is_thinking else ""
            self._write(end_of_thoughts + layout.content_open)
            return
        if not is_thinking:
            self._write(layout.content_open + OPEN_TAG)
        yield from self._sample(stop_texts=[CLOSE_TAG])
        self._write("<answer>" if CLOSE_TAG in self._answer_text else f"{CLOSE_TAG}<answer>")

    def _add_context(self, text: str) -> None:
        sequence = self.sequences[-1]
        tokens = self._chat.encode_more(text)
        if len(sequence.tokens) + len(tokens) >= self._chat_setup.max_context:
            raise ContextFull
        sequence.add_context(tokens, text)

    def _write(self, text: str) -> None:
        """Put `text` into the answer, without sampling it."""
        if text:
            self._add_context(text)
            self._extend_answer(text)

    def _sample_freely(self) -> Talking[None]:
        """Sample an answer that is not restricted to legal actions."""
        config = self._config
        if not config.think:
            yield from self._sample(stop_texts=config.stop)
            return
        tokens_left = config.max_new_tokens
        while True:
            tokens = yield from self._sample((), (*config.stop, "</answer>"), tokens_left)
            tokens_left -= len(tokens)
            reply = self._latest_reply()
            # A model that thinks aloud about the form that it was asked for has not answered yet.
            only_quotes = not reply.content and "</answer>" in self._chat.decode(tokens)
            if not only_quotes or not tokens_left or tokens[-1] in self._chat.stops:
                return

    def _sample(
        self,
        choices: Sequence[Tokens] = (),
        stop_texts: Sequence[str] = (),
        max_tokens: int | None = None,
    ) -> Talking[Tokens]:
        """Have the engine continue the current answer, and return the new tokens."""
        prompt = tuple(self.sequences[-1].tokens)
        if choices:
            wanted = max(len(choice) for choice in choices)
        else:
            wanted = max_tokens or self._config.max_new_tokens
        room = self._chat_setup.max_context - len(prompt)
        answer = yield Request(prompt, min(wanted, room), choices, stop_texts, self._goes_on)
        self._record(answer)
        has_ended = bool(answer.tokens) and answer.tokens[-1] in self._chat.stops
        text_tokens = answer.tokens[:-1] if has_ended else answer.tokens
        self._extend_answer(self._chat.decode(text_tokens))
        if room < wanted and not answer.complete:
            raise ContextFull
        return tuple(answer.tokens)

    def _record(self, answer: Answer) -> None:
        self.sequences[-1].add(answer, self._chat.decode(answer.tokens))
        self.counts["answer_tokens"] += len(answer.tokens)
        if not answer.complete:
            self.counts["cut_answers"] += 1


def _as_message(turn: Message | Reply) -> Message:
    return turn.as_message() if isinstance(turn, Reply) else turn


def _as_sampled(turn: Message | Reply) -> Message:
    return {"role": "assistant", "content": turn.text} if isinstance(turn, Reply) else turn
