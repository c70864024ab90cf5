"""The user's code and files that a run depends on, and how they differ from a stored run's."""

import contextlib
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Self

from gymnasium.envs.registration import EnvSpec

from rllib_lite.arguments.placeholders import texts_in
from rllib_lite.config import Config
from rllib_lite.envs.factory import EnvFactory
from rllib_lite.errors import InputError
from rllib_lite.import_strings import import_callable, is_import_string
from rllib_lite.machine_cache import recall, remember
from rllib_lite.pipeline.identity import computing_settings, fingerprint
from rllib_lite.storage.history import History
from rllib_lite.storage.inputs import read_listing, read_outputs
from rllib_lite.user_code.definitions import Definitions, is_in_a_notebook
from rllib_lite.user_code.modules import Code, SourceFile, code_of, digests_of, imported_by
from rllib_lite.user_code.named_files import (
    Listing,
    NamedPath,
    is_source_file,
    joined,
    list_files,
    named_paths,
)
from rllib_lite.user_code.writes import is_output, output_name

_MOST_NAMED = 5


class Changes(NamedTuple):
    """What has changed since a run was trained, by the names that the user knows."""

    code: list[str]
    data: list[str]


def in_words(names: list[str]) -> str:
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
    files: Listing
    outputs: frozenset[str] = frozenset()
    """What other runs on this machine have seen this code write to, with the same arguments."""

    @classmethod
    def of(cls, config: Config) -> Self:
        paths = named_paths(config)
        modules, definitions = _code_in(config, paths)
        outputs = recall("outputs", _writer_key(modules, paths)) if paths else None
        return cls(modules, definitions, paths, list_files(paths), frozenset(outputs or ()))

    def share_outputs(self, outputs: Collection[str]) -> None:
        """Tell other runs of this code: one may not have reached its own first write yet."""
        files = {output for output in outputs if output not in self.definitions}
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

    def changes_since(self, history: History) -> Changes:
        """What differs from the run in `history`. What its code writes by itself is left out."""
        outputs = self.outputs
        if self.files or self.definitions:
            outputs |= read_outputs(history.storage)
        code = []
        for name, digest in self.code_digests.items():
            if history.inputs.code.get(name, digest) != digest and name not in outputs:
                code.append(str(self.modules[name].path) if name in self.modules else name)
        before = read_listing(history.storage, history.inputs.named_files)
        if not history.ending:
            # Native code may have made such a path just before a kill, unseen by us.
            before = {text: files for text, files in before.items() if files}
        changed = [joined(*file) for file in _changed_files(before, self.files, outputs)]
        code += filter(is_source_file, changed)
        return Changes(code, [name for name in changed if not is_source_file(name)])

    def outputs_of_trial(self, after: Self) -> set[str]:
        """All that differs `after` a trial of the user's code, which is too short for a chance."""
        changed = _changed_files(self.files, after.files, ())
        return {output_name(*file) for file in changed} | self._changed_definitions(after)

    def outputs_of_training(self, after: Self, at_start: Listing) -> set[str]:
        """What only the user's code can have changed, `after` it has run for long.

        That is a notebook's variables, and paths that held nothing `at_start` of the run. Any
        other file may have been refreshed by another program meanwhile.
        """
        appeared = {
            text for text, files in after.files.items() if files and at_start.get(text) == {}
        }
        return appeared | self._changed_definitions(after)

    def _changed_definitions(self, after: Self) -> set[str]:
        return {
            name
            for name, digest in self.definitions.items()
            if after.definitions.get(name) != digest
        }


def inputs_fingerprint(code: dict[str, str], files: Listing, outputs: Collection[str]) -> str:
    """A digest of a notebook's definitions among `code` and of `files`, less the `outputs`."""
    inputs = {name: digest for name, digest in code.items() if ":" in name and name not in outputs}
    for text, digests in files.items():
        for name, digest in digests.items():
            if not is_output(text, name, outputs):
                inputs[joined(text, name)] = digest
    return fingerprint(inputs) if inputs else ""


def stored_inputs_fingerprint(history: History) -> str:
    """`inputs_fingerprint` of what the run in `history` was trained with."""
    listing = read_listing(history.storage, history.inputs.named_files)
    return inputs_fingerprint(history.inputs.code, listing, read_outputs(history.storage))


def code_for(configs: Iterable[Config]) -> Code:
    """The modules of all `configs`. One that cannot be imported is refused when it is trained."""
    modules: dict[str, SourceFile] = {}
    for config in configs:
        with contextlib.suppress(InputError):
            paths = named_paths(config)
            modules |= _code_in(config, paths)[0]
    return modules


def _writer_key(modules: Code, paths: Iterable[NamedPath]) -> str:
    places = [(path.setting, path.text, str(path.root)) for path in paths]
    return fingerprint(digests_of(modules), places)


def _changed_files(
    before: Listing, after: Listing, outputs: Collection[str]
) -> Iterator[tuple[str, str]]:
    """Each file that was changed, added or removed, as its named path and its name in that."""
    for text in sorted(before.keys() & after.keys()):
        for name in sorted(before[text].keys() | after[text].keys()):
            has_changed = before[text].get(name) != after[text].get(name)
            if has_changed and not is_output(text, name, outputs):
                yield text, name


def _code_in(config: Config, paths: Iterable[NamedPath]) -> tuple[Code, dict[str, str]]:
    """The modules that the settings name and import, and the digests of a notebook's part."""
    factory = EnvFactory.of_run(config)
    texts = [text for _, text in texts_in(computing_settings(config))]
    texts += [name for argument in config.env.kwargs.values() for name in _keys_of(argument)]
    names = [text for text in texts if is_import_string(text)]
    modules = {*factory.modules, *(name.partition(":")[0] for name in names)}
    for path in paths:
        if path.root.suffix == ".py":
            modules.update(imported_by(Path(path.root)))

    definitions = Definitions()
    if is_in_a_notebook():
        for name in names:
            if name.startswith("__main__:"):
                with contextlib.suppress(InputError):  # It is refused where it is used.
                    definitions.add(name, import_callable(name, "a setting"))
        for each in filter(None, (factory, factory.for_evaluation)):
            _add_environment(definitions, each)
    return code_of(modules, used=definitions.modules), definitions.digests


def _keys_of(argument: object) -> list[str]:
    """Reward functions are given as a mapping from their names to their weights."""
    return list(argument) if isinstance(argument, dict) else []


def _add_environment(definitions: Definitions, factory: EnvFactory) -> None:
    """Add what a cell may have defined or registered for this environment."""
    for wrapper, named in zip(factory.wrappers, factory.config.wrappers, strict=True):
        if named.id.startswith("__main__:"):
            definitions.add(named.id, wrapper)
    source = factory.source
    if isinstance(source, EnvSpec) and "__main__" in factory.modules:
        maker = source.entry_point
        if isinstance(maker, str):
            maker = import_callable(maker, "env.id")
        registration = (maker, source.kwargs, source.max_episode_steps)
        definitions.add(f"__main__:the registration of {source.id}", registration)
    elif factory.config.id.startswith("__main__:"):
        definitions.add(factory.config.id, source)
