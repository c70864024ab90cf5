"""Answering the calls of one program's episode: from a call to the engine's requests, and back."""

from collections.abc import Sequence

from rllib_lite.base.seeds import derive_seed
from rllib_lite.language.conversation.setup import ChatSetup
from rllib_lite.language.engines.base import Answer, Request
from rllib_lite.language.programs.api.exchange import Choice, Completion, ModelCall
from rllib_lite.language.programs.call_tree import CallTree, Prompt
from rllib_lite.language.programs.record import ProgramRecord
from rllib_lite.language.programs.replies import read_answer


class CallAnswerer:
    """Call `prompt_for` and `requests` for each call, and `complete` with the engine's answers.

    Args:
        chat_setup: The model's settings and template.
        episode_id: The number of the episode.
        noise_key: What the sampling noise derives from. Without it, answers are greedy.
    """

    def __init__(self, chat_setup: ChatSetup, episode_id: int, noise_key: int | None) -> None:
        self._setup = chat_setup
        self._config = chat_setup.config
        self._episode_id = episode_id
        self._noise_key = noise_key
        self._tree = CallTree(chat_setup)
        self.record = ProgramRecord(self._tree.sequences)

    def prompt_for(self, call: ModelCall) -> Prompt:
        """The prompt of `call`. Raises a `Refusal` if the model cannot take it."""
        return self._tree.prompt_for(call)

    def requests(self, prompt: Prompt) -> list[Request]:
        """A request for each choice that the call asks for.

        Its seed derives from the call's content, so it does not depend on the order of arrival.
        """
        call = prompt.call
        room = self._setup.max_context - len(prompt.tokens)
        max_tokens = min(self._config.max_new_tokens, call.max_tokens or room, room)
        stop_texts = self._stop_texts(call)
        requests = []
        for index in range(call.choice_count):
            seed = None
            if self._noise_key is not None:
                name = _answer_name(prompt, index)
                seed = derive_seed(self._noise_key, "answer", self._episode_id, name)
            requests.append(Request(prompt.tokens, max_tokens, stop_texts=stop_texts, seed=seed))
        return requests

    def complete(self, prompt: Prompt, answers: Sequence[Answer]) -> Completion:
        """Record the `answers` to the requests of `prompt`, and return what the program gets."""
        call = prompt.call
        counts = self.record.counts
        counts["model_calls"] += 1
        counts["overruled_calls"] += self._is_overruled(call)
        choices = []
        for index, answer in enumerate(answers):
            name = _answer_name(prompt, index)
            read = read_answer(
                self._setup.format, call, prompt.tokens, answer.tokens, self._stop_texts(call), name
            )
            stored = self._tree.add(prompt, answer, read.message, read.text)
            self.record.add(prompt, stored, read.text)
            counts["answer_tokens"] += len(answer.tokens)
            counts["tool_calls"] += read.tool_calls
            counts["malformed_calls"] += read.malformed_calls
            # A program that asks for one token has got what it wanted.
            is_own_limit = len(answer.tokens) == call.max_tokens
            counts["cut_answers"] += not answer.complete and not is_own_limit
            choices.append(Choice(read.message, not answer.complete, len(answer.tokens)))
        completion_id = f"{call.digest[:24]}-{prompt.occurrence}"
        return Completion(completion_id, choices, len(prompt.tokens))

    def _stop_texts(self, call: ModelCall) -> tuple[str, ...]:
        return (*call.stop, *self._config.stop)

    def _is_overruled(self, call: ModelCall) -> bool:
        """Whether the call asks to be sampled in another way than the run does."""
        of_the_run = {"temperature": self._config.temperature, "top_p": self._config.top_p}
        return any(of_the_run.get(name) != value for name, value in call.sampling.items())


def _answer_name(prompt: Prompt, index: int) -> str:
    """Names choice number `index` of a call among all the answers of its episode."""
    return f"{prompt.call.digest}/{prompt.occurrence}/{index}"
