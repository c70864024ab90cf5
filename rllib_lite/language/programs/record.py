"""What is kept of a program's episode: its transcript, its counts and its token sequences.

A program may hold several conversations, one after another or at once. The transcript has each of
them whole, in the order in which they began.
"""

import itertools
from collections import Counter
from collections.abc import Sequence

from rllib_lite.envs.text.messages import Message
from rllib_lite.language.conversation.sequence import TokenSequence
from rllib_lite.language.programs.call_tree import Prompt, StoredAnswer
from rllib_lite.language.tools.plain_form import write_calls

COUNTS = (
    "model_calls",
    "refused_calls",
    "overruled_calls",
    "tool_calls",
    "malformed_calls",
    "answer_tokens",
    "cut_answers",
    "set_aside",
)
"""The counts of an episode, which become its `info`. See the metrics in docs/programs.md."""
REFUSED = "refused"
"""The role of a transcript's entry that says why a call was refused."""
_NEW_CONVERSATION = {"role": "note", "content": "Another conversation of this episode:"}


class _Conversation:
    """Messages that each go on from the last."""

    def __init__(self) -> None:
        self.messages: list[Message] = []
        self.as_sampled: list[Message] = []
        """The conversation for the transcript, with each answer as its sampled text."""


class ProgramRecord:
    """The `EpisodeRecord` of a program. `sequences` is the list that its `CallTree` fills."""

    def __init__(self, sequences: list[TokenSequence]) -> None:
        self.sequences = sequences
        self.counts = Counter(dict.fromkeys(COUNTS, 0))
        self._conversations: list[_Conversation] = []
        self._by_last_answer: dict[StoredAnswer, _Conversation] = {}
        self._closing: list[Message] = []
        self._answer: str | None = None

    def add(self, prompt: Prompt, answer: StoredAnswer, text: str) -> None:
        """Enter the `answer` to `prompt`, which was sampled as `text`."""
        new_messages = prompt.call.messages
        if prompt.continued in self._by_last_answer:
            conversation = self._by_last_answer.pop(prompt.continued)
            new_messages = new_messages[prompt.first_new :]
        else:
            conversation = _Conversation()
            self._conversations.append(conversation)
        conversation.messages += [*new_messages, answer.message]
        conversation.as_sampled += [_as_text(message) for message in new_messages]
        conversation.as_sampled.append({"role": "assistant", "content": text})
        self._by_last_answer[answer] = conversation

    def close(self, answer: str | None, refusals: Sequence[str], log: str) -> None:
        """Enter the program's `answer`, why calls were refused, and its standard error."""
        self._answer = answer
        self._closing = [{"role": REFUSED, "content": reason} for reason in refusals]
        if log:
            self._closing.append({"role": "stderr", "content": log})
        if answer is not None:
            self._closing.append({"role": "answer", "content": answer})

    def transcript(self) -> list[Message]:
        """Each conversation with its answers as sampled, and then how the program ended."""
        messages: list[Message] = []
        for conversation in self._conversations:
            if messages:
                messages.append(_NEW_CONVERSATION)
            messages += conversation.as_sampled
        return messages + self._closing

    def messages(self) -> list[Message]:
        """All conversations in a row, with thoughts and tool calls under their own keys."""
        return [message for each in self._conversations for message in each.messages]

    def last_answer(self) -> str | None:
        """The program's answer as text, or None if it failed."""
        return self._answer

    def sampled_tokens(self) -> list[int]:
        """The tokens of all the model's answers."""
        tokens: list[int] = []
        for sequence in self.sequences:
            tokens.extend(itertools.compress(sequence.tokens, sequence.sampled))
        return tokens


def _as_text(message: Message) -> Message:
    parts = [message["content"], write_calls(message.get("tool_calls", ()))]
    return {"role": message["role"], "content": "\n".join(part for part in parts if part)}
