"""The token sequences of one program's episode, which grow as a tree.

A program sends text, but what is trained must be the tokens that were sampled. So each answer is
kept under a digest of the conversation that it ends. A call that repeats that conversation and goes
on gets the stored tokens, and only its new messages are tokenised. Any other call begins a new
sequence, in which earlier answers are mere context.
"""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from rllib_lite.envs.text.messages import Message, are_tool_results
from rllib_lite.errors import InputError
from rllib_lite.language.chat.template import Schemas, Tokens
from rllib_lite.language.conversation.sequence import TokenSequence
from rllib_lite.language.conversation.setup import ChatSetup
from rllib_lite.language.engines.base import Answer
from rllib_lite.language.programs.api.exchange import ModelCall, Refusal, continued_digest


@dataclass(frozen=True, eq=False)
class StoredAnswer:
    """A sampled answer that later calls may continue."""

    message: Message
    """The answer as the program got it."""
    sequence: TokenSequence
    end: int
    """How many tokens of `sequence` a call that continues the answer begins with."""
    unstored_text: str = ""
    """The answer's last characters, if they share a token with the stop text that followed."""


@dataclass(frozen=True)
class Prompt:
    """The tokens that the model is shown for a call."""

    call: ModelCall
    tokens: Tokens
    occurrence: int
    """How many equal calls the episode has made before."""
    continued: StoredAnswer | None
    """The latest stored answer among the call's messages, if there is one."""
    first_new: int
    """The index of the first message after that answer, or 0."""


class CallTree:
    """Makes the prompts of an episode's calls, and keeps what is sampled for them."""

    def __init__(self, chat_setup: ChatSetup) -> None:
        self.sequences: list[TokenSequence] = []
        self._setup = chat_setup
        self._chat = chat_setup.chat
        self._format = chat_setup.format
        self._answers: dict[str, list[StoredAnswer]] = {}
        """By the digest of a conversation, the answers that it may end with."""
        self._occurrences: Counter[str] = Counter()

    def prompt_for(self, call: ModelCall) -> Prompt:
        """The prompt of `call`. Raises a `Refusal` if the template or context cannot take it."""
        messages = []
        continued = None
        first_new = 0
        for index, message in enumerate(call.messages):
            stored = self._stored_answer(call.history_digests[index], message)
            if stored:
                continued = stored
                first_new = index + 1
                message = _as_stored(message, stored)
            messages.append(message)

        try:
            tokens = self._tokens_of(messages, call.tools, continued, first_new)
        except InputError as error:
            raise Refusal(str(error), "messages") from None
        limit = self._setup.max_context
        if len(tokens) >= limit:
            raise Refusal(
                f"This model's maximum context length is {limit} tokens. However, your messages "
                f"resulted in {len(tokens)} tokens. Shorten them, or raise language.max_context.",
                "messages",
                "context_length_exceeded",
            )
        occurrence = self._occurrences[call.digest]
        self._occurrences[call.digest] += 1
        return Prompt(call, tokens, occurrence, continued, first_new)

    def add(self, prompt: Prompt, answer: Answer, message: Message, text: str) -> StoredAnswer:
        """Keep an `answer` that was sampled for `prompt`.

        `message` is what the program gets, and `text` is the answer without its end token or stop
        text. The sequence of the continued answer grows, unless another call has continued it.
        """
        sequence = prompt.continued.sequence if prompt.continued else None
        if sequence is None or prompt.tokens[: len(sequence.tokens)] != tuple(sequence.tokens):
            sequence = TokenSequence()
            self.sequences.append(sequence)
        context = prompt.tokens[len(sequence.tokens) :]
        sequence.add_context(context, self._chat.decode(context))
        sequence.add(answer, self._chat.decode(answer.tokens))

        kept, unstored_text = self._without_stop_text(answer.tokens, text)
        stored = StoredAnswer(message, sequence, len(prompt.tokens) + kept, unstored_text)
        digest = continued_digest(prompt.call.history_digests[-1], message)
        self._answers.setdefault(digest, []).append(stored)
        return stored

    def _stored_answer(self, digest: str, message: Message) -> StoredAnswer | None:
        """The answer that `message` repeats. Of several, the one with its ids and its thoughts."""

        def likeness(stored: StoredAnswer) -> tuple[bool, bool]:
            has_ids = _call_ids(stored.message) == _call_ids(message)
            thoughts = stored.message.get("reasoning_content")
            return has_ids, thoughts == message.get("reasoning_content")

        return max(self._answers.get(digest, ()), key=likeness, default=None)

    def _tokens_of(
        self,
        messages: Sequence[Message],
        tools: Schemas,
        continued: StoredAnswer | None,
        first_new: int,
    ) -> Tokens:
        """The tokens of `continued` and of what follows it, if the template goes on from them."""
        shown, tools = self._shown(messages, tools)
        if not continued:
            return self._rendered(shown, tools)
        first_new += len(shown) - len(messages)  # A system prompt may have been put in.
        *before, answer = shown[:first_new]
        after = shown[first_new:]
        text = self._format.text_after_answer(before, answer, after, tools)
        if text is None:
            return self._rendered(shown, tools)

        stored = tuple(continued.sequence.tokens[: continued.end])
        if stored[-1] in self._chat.stops:
            text = self._format.without_end(text)
        tokens = stored + self._chat.encode_more(continued.unstored_text + text)
        if are_tool_results(after):
            return tokens
        # A new turn may make the template rewrite any earlier answer, and not only the last.
        rendered = self._rendered(shown, tools)
        return tokens if self._letters(tokens) == self._letters(rendered) else rendered

    def _rendered(self, shown: Sequence[Message], tools: Schemas) -> Tokens:
        return self._chat.encode(self._format.prompt(shown, tools))

    def _letters(self, tokens: Tokens) -> str:
        """The text of `tokens` without space and punctuation, which a template may spell anew."""
        return re.sub(r"\W", "", self._chat.decode(tokens))

    def _shown(self, messages: Sequence[Message], tools: Schemas) -> tuple[list[Message], Schemas]:
        """The messages and the tools to hand to the template.

        If the template does not describe tools, their description opens the user's first message.
        """
        shown = [self._format.taken_in(message) for message in messages]
        system_prompt = self._setup.config.system_prompt
        if system_prompt is not None and shown[0]["role"] != "system":
            shown.insert(0, {"role": "system", "content": system_prompt})
        if not tools:
            return shown, ()
        about_tools, tools = self._format.tool_form.introduce(tools)
        if about_tools:
            opening = next((message for message in shown if message["role"] == "user"), shown[0])
            opening["content"] = f"{self._chat.as_text(about_tools)}\n\n{opening['content']}"
        return shown, tools

    def _without_stop_text(self, tokens: list[int], text: str) -> tuple[int, str]:
        """How many of an answer's `tokens` lie within its `text`, and the text that is left.

        The program never sees a stop text, so the calls that continue its answer do not have it.
        """
        kept = len(tokens)
        if tokens[-1] in self._chat.stops:
            return kept, ""
        while not text.startswith(self._chat.decode(tokens[:kept])):
            kept -= 1
        return kept, text.removeprefix(self._chat.decode(tokens[:kept]))


def _as_stored(message: Message, stored: StoredAnswer) -> Message:
    """The stored answer that `message` repeats, with the ids that the calls' results refer to."""
    if "tool_calls" not in message:
        return stored.message
    pairs = zip(stored.message["tool_calls"], _call_ids(message), strict=True)
    return stored.message | {"tool_calls": [call | {"id": call_id} for call, call_id in pairs]}


def _call_ids(message: Message) -> list[str]:
    return [call["id"] for call in message.get("tool_calls", ())]
