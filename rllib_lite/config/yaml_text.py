"""Reads and writes YAML 1.2, in which `3e-4` is a number and `no` is text.

Configs, overrides and schedules files all pass through here. The reader refuses repeated keys and
documents whose aliases expand without bound, and its errors name the line.
"""

import io
import logging
import re
import warnings
from pathlib import Path
from typing import Any, NamedTuple

from ruamel.yaml import YAML, MappingNode, Node, SafeConstructor, SafeRepresenter, ScalarNode
from ruamel.yaml.error import MarkedYAMLError, YAMLError
from ruamel.yaml.resolver import VersionedResolver

from rllib_lite.base.encodings import encoding_of
from rllib_lite.errors import InputError

_log = logging.getLogger(__name__)
# Far above what a config needs, yet small enough that a wrong or hostile file is refused at once.
_MAX_BYTES = 1 << 20
_MAX_VALUES = 100_000
_MAX_CHARACTERS = 4_000_000
_TAG = "tag:yaml.org,2002:"
_SCALARS = {
    "null": r"~|null|Null|NULL|",
    "bool": r"true|True|TRUE|false|False|FALSE",
    "int": r"[-+]?[0-9]+(_[0-9]+)*",
    "float": r"[-+]?(\.[0-9]+|[0-9]+(\.[0-9]*)?)([eE][-+]?[0-9]+)?|[-+]?\.inf|\.nan",
    "merge": r"<<",
}
"""The patterns of the unquoted scalars that are not text, by their YAML tag."""
_PLAIN_WORD = re.compile(r"(?!(y|n|yes|no|on|off)$)[a-z_/].*", re.IGNORECASE)
"""Text that is safe to write without quotes: YAML 1.1 takes it for no number or yes/no value."""


class _DecimalResolver(VersionedResolver):
    """Dates and codes such as 0x1F stay text, where ruamel.yaml would convert them."""

    @property
    def versioned_resolver(self) -> dict[None, list[tuple[str, re.Pattern[str]]]]:
        """The patterns that ruamel.yaml tries on each unquoted scalar."""
        patterns = [(_TAG + tag, re.compile(f"({pattern})$")) for tag, pattern in _SCALARS.items()]
        return {None: patterns}  # The key None applies them whatever a scalar's first character is.


class _Size(NamedTuple):
    values: int
    characters: int


def _expanded_size(node: Node, path: tuple[str, ...], sizes: dict[int, _Size]) -> _Size:
    """The size of `node` with its aliases and merge keys written out. Refuses one too large.

    `sizes` holds the nodes that have been measured, so that an alias costs no time.
    """
    if id(node) in sizes:
        return sizes[id(node)]
    values = 1
    characters = 0
    if isinstance(node, ScalarNode):
        characters = len(node.value)
        children = []
    elif isinstance(node, MappingNode):
        children = [(key, path) for key, _ in node.value]
        for key, value in node.value:
            name = key.value if isinstance(key, ScalarNode) else "?"
            children.append((value, (*path, name)))
    else:
        children = [(item, path) for item in node.value]
    for child, child_path in children:
        size = _expanded_size(child, child_path, sizes)
        values += size.values
        characters += size.characters
    if values > _MAX_VALUES or characters > _MAX_CHARACTERS:
        setting = ".".join(name for name in path if name != "<<") or "the whole"
        raise MarkedYAMLError(
            problem=f"with aliases and merge keys written out, {setting:.200} has {values:,} "
            f"values and {characters:,} characters. The limits are {_MAX_VALUES:,} values and "
            f"{_MAX_CHARACTERS:,} characters; put large data into a file, and name that",
            problem_mark=node.start_mark,
        )
    sizes[id(node)] = _Size(values, characters)
    return sizes[id(node)]


class _Constructor(SafeConstructor):
    """Builds Python values from a parsed document, with checks that ruamel.yaml lacks."""

    def construct_document(self, node: Node) -> Any:
        """Check the expanded size first, since building 30 lines of merge keys can take hours."""
        _expanded_size(node, (), {})
        return super().construct_document(node)

    def construct_mapping(self, node: MappingNode, deep: bool = False) -> Any:
        """Refuse a repeated key, which ruamel.yaml lets pass beside a merge key."""
        lines: dict[str, int] = {}
        for key, _ in node.value:
            if not isinstance(key, ScalarNode):
                continue
            if key.value in lines:
                raise MarkedYAMLError(
                    problem=f"the key {key.value} is already set on line {lines[key.value]}; "
                    "remove one of them",
                    problem_mark=key.start_mark,
                )
            lines[key.value] = key.start_mark.line + 1
        return super().construct_mapping(node, deep)


class _Representer(SafeRepresenter):
    """Writes what a reader of YAML 1.1, such as PyYAML, takes in the same way."""

    def text(self, value: str) -> ScalarNode:
        """Quote any string that could be read as another type."""
        if _PLAIN_WORD.fullmatch(value):
            style = None
        elif value.isprintable():
            style = "'"
        else:
            style = '"'  # Only double quotes allow escapes.
        return self.represent_scalar(_TAG + "str", value, style)

    def number(self, value: float) -> ScalarNode:
        """Write 1e-05 as 1.0e-05, since YAML 1.1 takes a number without a point for text."""
        node = self.represent_float(value)
        node.value = re.sub(r"^(-?\d+)e", r"\1.0e", node.value)
        return node


_Constructor.add_constructor(_TAG + "int", lambda _, node: int(node.value))
_Representer.add_representer(str, _Representer.text)
_Representer.add_representer(float, _Representer.number)


def _yaml() -> YAML:
    yaml = YAML(typ="safe", pure=True)
    yaml.Resolver = _DecimalResolver
    yaml.Constructor = _Constructor
    yaml.Representer = _Representer
    yaml.default_flow_style = False
    yaml.width = _MAX_BYTES  # So that long lines are not folded.
    yaml.representer.sort_base_mapping_type_on_output = False
    return yaml


def parse_yaml(text: str, source: str) -> Any:
    """Parse YAML `text`. An `InputError` calls the text `source`, such as a file's path."""
    try:
        with warnings.catch_warnings(action="ignore"):  # ruamel.yaml remarks on YAML 1.1's habits.
            return _unshare(_yaml().load(text))
    except MarkedYAMLError as error:
        location = source
        if error.problem_mark:
            location += f", line {error.problem_mark.line + 1}"
        raise InputError(f"{location}: {_describe_problem(error, text)}") from None
    except (YAMLError, ValueError, TypeError, AssertionError) as error:
        raise InputError(f"{source} is not YAML: {str(error).splitlines()[0]}") from None
    except RecursionError:
        raise InputError(f"{source} nests too deeply, or an alias refers to itself") from None


def _describe_problem(error: MarkedYAMLError, text: str) -> str:
    """The parser's message, or a plainer one for a tab or an unquoted placeholder."""
    if error.problem_mark:
        index = error.problem_mark.index
        if text[index : index + 1] == "\t":
            return "a tab; YAML is indented with spaces"
        if text[max(index - 1, 0) : index + 1] == "${":
            return 'a placeholder inside {...} or [...] needs quotes, as in "${secret:NAME}"'
    problem = error.problem or ""
    if error.context and error.context_mark:
        problem += f" ({error.context} from line {error.context_mark.line + 1})"
    return problem


def _unshare(value: Any) -> Any:
    """Copy what aliases share, so that an override changes one place only."""
    if isinstance(value, dict):
        return {key: _unshare(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_unshare(item) for item in value]
    return value


def read_yaml(path: Path) -> Any:
    """Read and parse a YAML file of up to 1 MiB, whose encoding is detected."""
    try:
        with path.open("rb") as file:
            data = file.read(_MAX_BYTES + 1)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    if len(data) > _MAX_BYTES:
        raise InputError(f"{path} is over 1 MiB, too large for a config; is it the right file?")
    encoding = encoding_of(path)
    if not encoding:
        raise InputError(f"{path} is not text in one of the usual encodings; save it as UTF-8")
    if encoding == "cp1252":  # Any other code page may pass for this one.
        _log.warning("%s is read as Windows-1252. If it is not, save it as UTF-8.", path)
    return parse_yaml(data.decode(encoding), str(path))


def dump_yaml(value: Any) -> str:
    """Return `value` as YAML text, with the keys of each mapping in their present order."""
    stream = io.StringIO()
    _yaml().dump(value, stream)
    return stream.getvalue()
