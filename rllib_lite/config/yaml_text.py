"""Reading and writing YAML the way people expect it to work.

PyYAML follows YAML 1.1, where `3e-4` is text, `010` is 8, `no` is false and a repeated key
silently wins. Scalars here follow YAML 1.2, and a repeated key is an error.
"""

import re
from pathlib import Path
from typing import Any, ClassVar

import yaml

from rllib_lite.errors import InputError
from rllib_lite.text_files import encoding_of

_MAX_BYTES = 1 << 20
_MAX_VALUES = 100_000
_TAG = "tag:yaml.org,2002:"
_SCALARS = {
    "null": r"~|null|Null|NULL|",
    "bool": r"true|True|TRUE|false|False|FALSE",
    "int": r"[-+]?[0-9]+(_[0-9]+)*",
    "float": r"[-+]?(\.[0-9]+|[0-9]+(\.[0-9]*)?)([eE][-+]?[0-9]+)?|[-+]?\.inf|\.nan",
    "merge": r"<<",
}


class _Loader(yaml.SafeLoader):
    yaml_implicit_resolvers: ClassVar[dict[Any, Any]] = {}  # type: ignore[misc]

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        lines: dict[str, int] = {}
        for key, _ in node.value:
            if not isinstance(key, yaml.ScalarNode):
                continue
            if key.value in lines:
                raise yaml.MarkedYAMLError(
                    problem=f"the key {key.value} is already set on line {lines[key.value]}; "
                    "remove one of them",
                    problem_mark=key.start_mark,
                )
            lines[key.value] = key.start_mark.line + 1
        return super().construct_mapping(node, deep)


class _Dumper(yaml.SafeDumper):
    """Quotes the text that either version of YAML would read as something else."""


for _name, _pattern in _SCALARS.items():
    for _class in (_Loader, _Dumper):
        _class.add_implicit_resolver(_TAG + _name, re.compile(f"(?:{_pattern})$"), None)
_Loader.add_constructor(_TAG + "int", lambda _, node: int(node.value))


def parse_yaml(text: str, source: str) -> Any:
    """The value of `text`. `source` names it in errors."""
    try:
        return _unshare(yaml.load(text, _Loader), iter(range(_MAX_VALUES)))
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        problem = error.problem or ""
        if "'\\t'" in problem:
            problem = "a tab; YAML is indented with spaces"
        elif error.context and error.context_mark:
            problem += f" ({error.context} from line {error.context_mark.line + 1})"
        raise InputError(f"{source}{line}: {problem}") from None
    except (yaml.YAMLError, ValueError) as error:
        raise InputError(f"{source} is not YAML: {str(error).splitlines()[0]}") from None
    except RecursionError:
        raise InputError(f"{source} nests too deeply, or an alias refers to itself") from None


def _unshare(value: Any, budget: Any) -> Any:
    """Copy what aliases share, so that an override changes one place only."""
    if next(budget, None) is None:
        raise ValueError(f"its aliases expand to more than {_MAX_VALUES:,} values")
    if isinstance(value, dict):
        return {key: _unshare(item, budget) for key, item in value.items()}
    if isinstance(value, list):
        return [_unshare(item, budget) for item in value]
    return value


def read_yaml(path: Path) -> Any:
    try:
        with path.open("rb") as file:
            data = file.read(_MAX_BYTES + 1)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    if len(data) > _MAX_BYTES:
        raise InputError(f"{path} is over 1 MiB, too large for a config; is it the right file?")
    try:
        text = data.decode(encoding_of(path))
    except UnicodeDecodeError:
        raise InputError(f"{path} is not text in one encoding; save it as UTF-8") from None
    return parse_yaml(text, str(path))


def dump_yaml(value: Any) -> str:
    return yaml.dump(value, Dumper=_Dumper, sort_keys=False, allow_unicode=True)
