"""Example conversations for supervised fine-tuning: the run's copy of them, and its minibatches.

`import_examples` checks and stores `offline.data` at the start of a run. `Examples` then turns the
stored rows into batches, as if the model had sampled their answers.
"""

import contextlib
import json
import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from rllib_lite.base.seeds import is_held_out, shuffled_problem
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
"""The most held-out examples that are scored after each iteration."""


def example_in(row: dict[str, Any]) -> tuple[list[Message], list[Message]]:
    """Split a row into its prompt and the rest of its messages, whose answers are learned.

    The row has either `messages`, or a `prompt` and a `completion`.
    """
    if row.get("messages") is not None:
        messages = as_messages(unquoted(row["messages"]))
        roles = [message["role"] for message in messages]
        first_answer = roles.index("assistant") if "assistant" in roles else len(roles)
        prompt = messages[:first_answer]
        rest = messages[first_answer:]
    elif "prompt" in row and "completion" in row:
        for name in ("prompt", "completion"):
            if row[name] is None or not str(row[name]).strip():
                raise InputError(f"its {name} is empty; fill it in, or remove the row")
        prompt = _messages_in(row["prompt"], "user")
        rest = _messages_in(row["completion"], "assistant")
    else:
        raise InputError(f"it has {', '.join(row)}; give messages, or a prompt and a completion")
    learned = [message for message in rest if is_learned(message)]
    if not learned or rest[0]["role"] != "assistant":
        raise InputError("it has no answer of the assistant to learn")
    return as_prompt(prompt), rest


def _messages_in(cell: object, role: str) -> list[Message]:
    """The messages of a cell. Plain text becomes one message of `role`."""
    cell = unquoted(cell)
    if isinstance(cell, list):
        return as_messages(cell)
    return [{"role": role, "content": str(cell)}]


@contextlib.contextmanager
def _naming(problem_id: str) -> Iterator[None]:
    """Put the example's id before the message of any `InputError`."""
    try:
        yield
    except InputError as error:
        raise InputError(f"offline.data, the example with id {problem_id:.40}: {error}") from None


def import_examples(storage: Storage, config: Config) -> tuple[File, ...]:
    """Check `offline.data`, and store a training and a held-out table for each of its data sets.

    A table that would be empty is left out.
    """
    offline = config.offline
    assert offline
    files: list[File] = []
    with_thoughts = 0
    for number, name in enumerate(offline.names, 1):
        training_name = logs_name(number, False)
        held_out_name = logs_name(number, True)
        with (
            storage.draft(training_name) as training_path,
            storage.draft(held_out_name) as held_out_path,
        ):
            training = TableWriter(training_path)
            held_out = TableWriter(held_out_path)
            with contextlib.closing(training), contextlib.closing(held_out):
                data_set = DataSet.find(name, "offline.data", offline.data_encoding)
                _split(data_set, offline.holdout, training, held_out)
            for stored_name, writer in ((training_name, training), (held_out_name, held_out)):
                if writer.count:
                    with_thoughts += _check_and_count_thoughts(ProblemTable(writer.path))
                    files.append(storage.write(stored_name, writer.path.replace))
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


def _split(data_set: DataSet, holdout: float, training: TableWriter, held_out: TableWriter) -> None:
    """Copy each row to one of the two tables. The share `holdout` is held out, by the rows' ids."""
    for piece in Reading(data_set):
        ids = piece["problem_id"].to_pylist()
        held_out_flags = [is_held_out(problem_id, holdout) for problem_id in ids]
        training.add(piece.filter([not flag for flag in held_out_flags]))
        held_out.add(piece.filter(held_out_flags))


def _check_and_count_thoughts(table: ProblemTable) -> int:
    """Refuse a row that is no example. Returns how many examples have thoughts."""
    count = 0
    for problem in table:
        with _naming(problem.id):
            _, rest = example_in(problem.row)
        if any(message.get(key) for message in rest for key in REASONING_KEYS):
            count += 1
    return count


def _template_keeps_thoughts(config: Config) -> bool:
    from rllib_lite.language.chat.layout import AnswerLayout
    from rllib_lite.language.chat.template import Chat
    from rllib_lite.language.model.loading import load_tokenizer  # Imports torch.

    assert config.language
    tokenizer = load_tokenizer(config.language.model)
    chat = Chat(tokenizer, None, config.language.chat_template_kwargs)
    return AnswerLayout(chat).keeps_thoughts


@dataclass(frozen=True)
class Examples:
    """The examples of one iteration, which counts from 1.

    Over the iterations all examples come once, in a shuffled order, before any comes again.
    """

    chat_setup: "ChatSetup"
    config: Config
    training_tables: Sequence[ProblemTable]
    held_out_tables: Sequence[ProblemTable]
    iteration: int

    def minibatches(self) -> Iterator["Batch"]:
        """A batch of training examples for each update of the iteration."""
        total = sum(len(table) for table in self.training_tables)
        size = self.config.algorithm.steps_per_update or 1
        updates = self.config.algorithm.count_updates(0) or 1
        for update in range((self.iteration - 1) * updates, self.iteration * updates):
            draws = range(update * size, (update + 1) * size)
            rows = [shuffled_problem(self.config.seed, draw, total) for draw in draws]
            yield self._batch([_row(self.training_tables, row) for row in rows])

    def held_out(self) -> Iterator["Batch"]:
        """Batches of held-out examples. If there are too many, evenly spaced ones are taken."""
        total = sum(len(table) for table in self.held_out_tables)
        count = min(total, _MOST_HELD_OUT)
        size = self.config.algorithm.steps_per_update or 1
        rows = [index * total // count for index in range(count)]
        for start in range(0, count, size):
            batch_rows = rows[start : start + size]
            yield self._batch([_row(self.held_out_tables, row) for row in batch_rows])

    def _batch(self, problems: Sequence[Problem]) -> "Batch":
        """Replay each example as an episode that is a group of its own."""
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
                    prompt, rest = example_in(problem.row)
                    dialogue.replay(prompt, rest)
                except ContextFull:
                    raise InputError(
                        f"it has more than {self.chat_setup.max_context:,} tokens; shorten it, or "
                        "raise language.max_context"
                    ) from None
                except json.JSONDecodeError:
                    raise InputError("its tools are no JSON; give a list of schemas") from None
            played.append(PlayedEpisode(Episode(number, number, 0, problem), dialogue))
        return as_batch(played, policy_version=0)


def _row(tables: Sequence[ProblemTable], number: int) -> Problem:
    """Row `number` of `tables`, counted through all of them in order."""
    for table in tables:
        if number < len(table):
            break
        number -= len(table)
    return table[number]
