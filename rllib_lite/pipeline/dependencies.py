"""The user's code and files that a run depends on, and how they differ from a stored run's.

The code is the modules that the settings name, what those import, and a notebook's definitions. The
named files are those at paths that occur among the arguments of that code. Outputs are the files
and notebook variables that the code itself writes, whose changes do not count.
"""

import contextlib
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Self

from gymnasium.envs.registration import EnvSpec

from rllib_lite.arguments.placeholders import texts_in
from rllib_lite.base.import_strings import import_callable, is_import_string
from rllib_lite.base.machine_cache import recall, remember
from rllib_lite.config import Config
from rllib_lite.envs.factory import EnvFactory
from rllib_lite.errors import InputError
from rllib_lite.pipeline.identity import computing_settings, fingerprint
from rllib_lite.pipeline.verdict.baseline import baseline_code
from rllib_lite.storage import Storage
from rllib_lite.storage.history import History
from rllib_lite.storage.inputs import read_listing, read_outputs
from rllib_lite.user_code.definitions import Definitions, changed_definitions, is_in_a_notebook
from rllib_lite.user_code.modules import Code, SourceFile, code_of, digests_of, imported_by
from rllib_lite.user_code.named_files import (
    Listing,
    NamedPath,
    is_source_file,
    joined,
    list_files,
    named_paths,
)
from rllib_lite.user_code.writes import is_created, is_rewritten, series_of

_MOST_NAMED = 5
"""The most changed files that a message lists."""


class Changes(NamedTuple):
    """What has changed since a run was trained, by the names that the user knows."""

    code: list[str]
    data: list[str]


def in_words(names: list[str]) -> str:
    """Join the first few `names` for a message, and count the rest."""
    text = ", ".join(names[:_MOST_NAMED])
    if len(names) > _MOST_NAMED:
        text += f" and {len(names) - _MOST_NAMED:,} more"
    return text


@dataclass(frozen=True)
class Dependencies:
    """The user's code and the files that its arguments name, as they were at one moment."""

    modules: Code
    definitions: dict[str, str]
    """The digests of what a notebook has defined, which has no file."""
    paths: list[NamedPath]
    """The paths that the arguments name."""
    files: Listing
    """The digest of each file, by the text of its named path and then by its name inside that."""
    outputs: frozenset[str] = frozenset()
    """What other runs on this machine have seen this code write to, with the same arguments."""

    @classmethod
    def of(cls, config: Config) -> Self:
        """Read the code and the files that `config` names, as they are now."""
        paths = named_paths(config)
        modules, definitions = _code_in(config, paths)
        outputs = recall("outputs", _writer_key(modules, paths)) if paths else None
        return cls(modules, definitions, paths, list_files(paths), frozenset(outputs or ()))

    def share_outputs(self, outputs: Collection[str]) -> None:
        """Tell other runs of this code on this machine which files it writes.

        One of them may not have reached its own first write yet.
        """
        files = {output for output in outputs if not output.startswith("__main__:")}
        if files - self.outputs:
            remember("outputs", _writer_key(self.modules, self.paths), sorted(files | self.outputs))

    @property
    def code_digests(self) -> dict[str, str]:
        """The digests of the modules and the notebook's definitions, by name."""
        return digests_of(self.modules) | self.definitions

    def code_fingerprint(self) -> str:
        """One digest of all code, with the source files among the named files."""
        sources = {
            joined(text, name): digest
            for text, files in self.files.items()
            for name, digest in files.items()
            if is_source_file(joined(text, name))
        }
        return fingerprint(self.code_digests | sources)

    def evaluation_fingerprint(self, outputs: Collection[str]) -> str:
        """A digest of the files that only evaluation reads, less `outputs`.

        Empty if none remain.
        """
        texts = [path.text for path in self.paths if path.is_for_evaluation]
        return _files_fingerprint({text: self.files[text] for text in texts}, outputs)

    def whole_fingerprint(self, storage: Storage) -> str:
        """One digest of all code and all named files, less the outputs of the run in `storage`."""
        outputs = read_outputs(storage) if self.files or self.definitions else set()
        code = {name: digest for name, digest in self.code_digests.items() if name not in outputs}
        return fingerprint(code, _files_fingerprint(self.files, outputs))

    def changes_since(self, history: History) -> Changes:
        """Return what training depends on, and has changed since the run in `history`.

        What the user's code writes by itself is left out.
        """
        outputs = self.outputs
        if self.files or self.definitions:
            outputs |= read_outputs(history.storage)
        stored = history.inputs.code
        code = [
            str(file.path)
            for name, file in self.modules.items()
            if stored.get(name, file.digest) != file.digest
        ]
        code += sorted(changed_definitions(stored, self.definitions) - outputs)

        before = read_listing(history.storage, history.inputs.named_files)
        if not history.ending:
            # Native code may have made such a path just before a kill, unseen by us.
            before = {text: files for text, files in before.items() if files}
        now = {
            path.text: self.files[path.text] for path in self.paths if not path.is_for_evaluation
        }
        data = []
        for text, name in _changed_files(before, now, outputs):
            file_path = joined(text, name)
            if is_source_file(file_path):
                code.append(file_path)
            else:
                data.append(file_path)
        return Changes(code, data)

    def outputs_of_trial(self, after: Self, seen: Collection[str]) -> set[str]:
        """Return the outputs that a short trial of the user's code has revealed.

        Whatever differs `after` the trial counts, apart from the outputs that were `seen` before.
        """
        changed = _changed_files(self.files, after.files, seen)
        outputs = {series_of(text, name) for text, name in changed}
        return outputs | changed_definitions(self.definitions, after.definitions)

    def outputs_of_training(
        self, after: Self, at_start: Listing, seen: Collection[str]
    ) -> set[str]:
        """Return the outputs that a long stretch of training has revealed.

        Only a notebook's variables count, and files at paths that held nothing at the start. Any
        other file may have been refreshed by another program meanwhile.

        Args:
            after: The dependencies as they are after training.
            at_start: The named files at the start of the run.
            seen: The outputs that were known before.
        """
        empty: Listing = {text: {} for text, files in at_start.items() if not files}
        changed = _changed_files(empty, after.files, seen)
        outputs = {series_of(text, name) for text, name in changed}
        return outputs | changed_definitions(self.definitions, after.definitions)


def stored_fingerprint(history: History) -> str:
    """A digest of the code and the named files that the run in `history` was trained with.

    A script is left out, since a run of it with another seed is of the same code.
    """
    outputs = read_outputs(history.storage)
    left_out = {"__main__", *outputs}
    code = {name: digest for name, digest in history.inputs.code.items() if name not in left_out}
    listing = read_listing(history.storage, history.inputs.named_files)
    return fingerprint(code, _files_fingerprint(listing, outputs))


def _files_fingerprint(listing: Listing, outputs: Collection[str]) -> str:
    """A digest of the files in `listing` that are no outputs. Empty if there are none."""
    inputs = {
        joined(text, name): digest
        for text, files in listing.items()
        for name, digest in files.items()
        if not (is_rewritten(text, name, outputs) or is_created(text, name, outputs))
    }
    return fingerprint(inputs) if inputs else ""


def code_for(configs: Iterable[Config]) -> Code:
    """Return the user's modules that any of `configs` needs, with those of their baselines.

    A config whose code cannot be imported is skipped here, and refused when it is trained.
    """
    modules: dict[str, SourceFile] = {}
    for config in configs:
        with contextlib.suppress(InputError):
            paths = named_paths(config)
            config_modules, _ = _code_in(config, paths)
            modules |= config_modules | baseline_code(config)
    return modules


def _writer_key(modules: Code, paths: Iterable[NamedPath]) -> str:
    """The key under which this machine remembers the outputs of this code with these paths."""
    places = [(path.setting, path.text, str(path.root)) for path in paths]
    return fingerprint(digests_of(modules), places)


def _changed_files(
    before: Listing, after: Listing, outputs: Collection[str]
) -> Iterator[tuple[str, str]]:
    """Each file that was changed, added or removed, as its named path and its name in that."""
    for text in sorted(before.keys() & after.keys()):
        for name in sorted(before[text].keys() | after[text].keys()):
            if before[text].get(name) == after[text].get(name):
                continue
            is_in_both = name in before[text] and name in after[text]
            if is_created(text, name, outputs) and not is_in_both:
                continue
            if not is_rewritten(text, name, outputs):
                yield text, name


def _code_in(config: Config, paths: Iterable[NamedPath]) -> tuple[Code, dict[str, str]]:
    """The modules that the settings name and import, and the digests of a notebook's part."""
    factory = EnvFactory.of_run(config)
    texts = [text for _, text in texts_in(computing_settings(config))]
    for argument in config.env.kwargs.values():
        # Reward functions are given as a mapping from their names to their weights.
        if isinstance(argument, dict):
            texts += argument.keys()
    names = [text for text in texts if is_import_string(text)]
    modules = set(factory.modules)
    modules.update(name.partition(":")[0] for name in names)
    for path in paths:
        if path.root.suffix == ".py":
            modules.update(imported_by(Path(path.root)))

    definitions = Definitions()
    if is_in_a_notebook():
        for name in names:
            if name.startswith("__main__:"):
                with contextlib.suppress(InputError):  # It is refused where it is used.
                    definitions.add(name, import_callable(name, "a setting"))
        _add_environment(definitions, factory)
        if factory.for_evaluation:
            _add_environment(definitions, factory.for_evaluation)
    return code_of(modules, used=definitions.modules), definitions.digests


def _add_environment(definitions: Definitions, factory: EnvFactory) -> None:
    """Add what a cell may have defined or registered for this environment."""
    for wrapper, wrapper_config in zip(factory.wrappers, factory.config.wrappers, strict=True):
        if wrapper_config.id.startswith("__main__:"):
            definitions.add(wrapper_config.id, wrapper)
    source = factory.source
    if isinstance(source, EnvSpec) and "__main__" in factory.modules:
        entry_point = source.entry_point
        if isinstance(entry_point, str):
            entry_point = import_callable(entry_point, "env.id")
        registration = (entry_point, source.kwargs, source.max_episode_steps)
        definitions.add(f"__main__:the registration of {source.id}", registration)
    elif factory.config.id.startswith("__main__:"):
        definitions.add(factory.config.id, source)
