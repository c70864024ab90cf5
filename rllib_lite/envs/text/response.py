"""What a reward function can be told of one episode.

A run fills in a `Response`, and `conventions.py` turns it into the function's arguments.
"""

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
    """A model's response to one prompt, in each form that a reward function may ask for."""

    answer: str
    """The final answer. With `language.think`, only what stands between the answer tags."""
    problem: Mapping[str, Any]
    """The row of the data set that the prompt came from."""
    prompt: str | list[Message]
    messages: Sequence[Message]
    """The whole conversation as the model saw it, with thoughts, calls and results."""
    completion: Sequence[Message]
    """The messages that follow the prompt."""
    text: str
    """Everything that follows the prompt, without special tokens."""
    token_ids: Sequence[int] = ()
    """Everything that follows the prompt as tokens, with the one that ends the answer."""
    trainer_state: TrainerState = TrainerState()

    @classmethod
    def of_answer(cls, answer: str, problem: Mapping[str, Any], column: str) -> "Response":
        """A response of which only the answer is known. `column` of `problem` has the prompt."""
        prompt = problem[column]
        prompt_messages = (
            [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        )
        completion = [{"role": "assistant", "content": answer}]
        return cls(
            answer=answer,
            problem=problem,
            prompt=prompt,
            messages=[*as_messages(prompt_messages), *completion],
            completion=completion,
            text=answer,
        )

    @property
    def completion_like_prompt(self) -> str | list[Message]:
        """The completion as text if the prompt is text, and otherwise as messages."""
        return self.text if isinstance(self.prompt, str) else list(self.completion)
