"""Example conversations to clone: the run's copy of them, and its minibatches."""

import contextlib
import json
import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from rllib_lite.base.seeds import is_held_out, shuffled_row
from rllib_lite.config import Config
from rllib_lite.envs.text.messages import (
    REASONING_KEYS,
    Message,
    as_messages,
    as_prompt,
    is_learned,
    unquoted,
    without_nulls,
)
from rllib_lite.errors import InputError, counted
from rllib_lite.problems.table import Problem, ProblemTable, TableWriter
from rllib_lite.storage import Storage
from rllib_lite.storage.layout import HELD_OUT, logs_name
from rllib_lite.storage.records import File
from rllib_lite.tables.data_set import DataSet
from rllib_lite.tables.reading import Reading

if TYPE_CHECKING:
    from rllib_lite.data.batch import Batch
    from rllib_lite.language.conversation.setup import ChatSetup

_log = logging.getLogger(__name__)
_MOST_HELD_OUT = 256
"""Played after each iteration."""


def example_in(row: dict[str, Any]) -> tuple[list[Message], list[Message]]:
    """The prompt, and the rest, whose answers are learned."""
    if row.get("messages") is not None:
        messages = as_messages(unquoted(row["messages"]))
        roles = [message["role"] for message in messages]
        first = roles.index("assistant") if "assistant" in roles else len(roles)
        prompt, rest = messages[:first], messages[first:]
    elif "prompt" in row and "completion" in row:
        for name in ("prompt", "completion"):
            if row[name] is None or not str(row[name]).strip():
                raise InputError(f"its {name} is empty; fill it in, or remove the row")
        prompt, rest = (
            as_messages(cell) if isinstance(cell, list) else [{"role": role, "content": str(cell)}]
            for role, cell in (
                ("user", unquoted(row["prompt"])),
                ("assistant", unquoted(row["completion"])),
            )
        )
    else:
        raise InputError(f"it has {', '.join(row)}; give messages, or a prompt and a completion")
    learned = [message for message in rest if is_learned(message)]
    if not learned or rest[0]["role"] != "assistant":
        raise InputError("it has no answer of the assistant to learn")
    return as_prompt(prompt), rest


@contextlib.contextmanager
def _naming(problem_id: str) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"offline.data, the example with id {problem_id:.40}: {error}") from None


def import_examples(storage: Storage, config: Config) -> tuple[File, ...]:
    """A table of problems for each side of each data set."""
    offline = config.offline
    assert offline
    files: list[File] = []
    with_thoughts = 0
    for number, name in enumerate(offline.names, 1):
        with contextlib.ExitStack() as stack:
            names = [logs_name(number, side) for side in (False, True)]
            writers = [TableWriter(stack.enter_context(storage.draft(own))) for own in names]
            with contextlib.closing(writers[0]), contextlib.closing(writers[1]):
                for piece in Reading(DataSet.find(name, "offline.data", offline.data_encoding)):
                    ids = piece["problem_id"].to_pylist()
                    for side, writer in enumerate(writers):
                        writer.add(
                            piece.filter([is_held_out(i, offline.holdout) == side for i in ids])
                        )
            for own, writer in zip(names, writers, strict=True):
                for problem in ProblemTable(writer.path) if writer.count else ():
                    with _naming(problem.id):
                        _, rest = example_in(problem.row)
                    with_thoughts += any(one.get(key) for one in rest for key in REASONING_KEYS)
                files += [storage.write(own, writer.path.replace)] if writer.count else []
    if all(file.path.startswith(HELD_OUT) for file in files):
        raise InputError("offline.holdout leaves no example to train on; set it to 0")
    if with_thoughts and not _template_keeps_thoughts(config):
        _log.warning(
            "The thoughts of %s are not learned: the model's chat template has no place for them, "
            "or turns thinking off. Turn it on with language.chat_template_kwargs, such as "
            "enable_thinking=true, or put the thoughts into the content.",
            counted(with_thoughts, "example"),
        )
    return tuple(files)


def _template_keeps_thoughts(config: Config) -> bool:
    from rllib_lite.language.chat.layout import AnswerLayout
    from rllib_lite.language.chat.template import Chat
    from rllib_lite.language.model.loading import load_tokenizer  # Imports torch.

    assert config.language
    tokenizer = load_tokenizer(config.language.model)
    return AnswerLayout(Chat(tokenizer, None, config.language.chat_template_kwargs)).keeps_thoughts


@dataclass(frozen=True)
class Examples:
    """One iteration's. All examples come once, in a shuffled order, before any comes again."""

    chat_setup: "ChatSetup"
    config: Config
    training: Sequence[ProblemTable]
    spare: Sequence[ProblemTable]
    iteration: int

    def minibatches(self) -> Iterator["Batch"]:
        settings, total = self.config.algorithm, sum(map(len, self.training))
        size, count = settings.steps_per_update or 1, settings.count_updates(0) or 1
        for update in range((self.iteration - 1) * count, self.iteration * count):
            rows = (shuffled_row(self.config.seed, update * size + at, total) for at in range(size))
            yield self._batch([_row(self.training, row) for row in rows])

    def held_out(self) -> Iterator["Batch"]:
        total = sum(map(len, self.spare))
        count, size = min(total, _MOST_HELD_OUT), self.config.algorithm.steps_per_update or 1
        rows = [at * total // count for at in range(count)]
        for start in range(0, count, size):
            yield self._batch([_row(self.spare, row) for row in rows[start : start + size]])

    def _batch(self, problems: Sequence[Problem]) -> "Batch":
        from rllib_lite.agents.episodes import Episode
        from rllib_lite.language.batches import as_batch
        from rllib_lite.language.conversation.dialogue import ContextFull, Dialogue
        from rllib_lite.language.play import PlayedEpisode

        played = []
        for number, problem in enumerate(problems):
            tools = problem.row.get("tools") or ()
            with _naming(problem.id):
                try:
                    schemas = json.loads(tools) if isinstance(tools, str) else without_nulls(tools)
                    dialogue = Dialogue(self.chat_setup, tools=schemas)
                    dialogue.replay(*example_in(problem.row))
                except ContextFull:
                    raise InputError(
                        f"it has more than {self.chat_setup.max_context:,} tokens; shorten it, or "
                        "raise language.max_context"
                    ) from None
                except json.JSONDecodeError:
                    raise InputError("its tools are no JSON; give a list of schemas") from None
            played.append(PlayedEpisode(Episode(number, number, 0, problem), dialogue))
        return as_batch(played, 0)


def _row(tables: Sequence[ProblemTable], number: int) -> Problem:
    for table in tables:
        if number < len(table):
            break
        number -= len(table)
    return table[number]
