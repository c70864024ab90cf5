"""All that a reward function can be told of one episode."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from rllib_lite.envs.text.messages import Message, as_messages


@dataclass(frozen=True)
class TrainerState:
    """How far the run is, under the names that TRL's `trainer_state` has."""

    global_step: int = 0
    """Iterations that were done when the weights were made."""
    max_steps: int = 1
    epoch: float = 0.0
    """Passes over the problems so far."""
    is_world_process_zero: bool = True
    is_local_process_zero: bool = True


@dataclass(frozen=True)
class Response:
    answer: str
    """The final answer. With `language.think`, only what stands between the answer tags."""
    problem: Mapping[str, Any]
    prompt: str | list[Message]
    messages: Sequence[Message]
    """The whole conversation as the model saw it, with thoughts, calls and results."""
    completion: Sequence[Message]
    """The messages that follow the prompt."""
    text: str
    """Everything that follows the prompt, without special tokens."""
    token_ids: Sequence[int] = ()
    """The same as tokens, with the one that ends the answer."""
    trainer_state: TrainerState = TrainerState()

    @classmethod
    def of_answer(cls, answer: str, problem: Mapping[str, Any], column: str) -> "Response":
        """For an answer of which nothing else is known. `column` holds the prompt."""
        prompt = problem[column]
        asked = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        completion = [{"role": "assistant", "content": answer}]
        return cls(answer, problem, prompt, [*as_messages(asked), *completion], completion, answer)

    @property
    def completion_like_prompt(self) -> str | list[Message]:
        """Text for a prompt that is text, and messages for one that is messages."""
        return self.text if isinstance(self.prompt, str) else list(self.completion)
