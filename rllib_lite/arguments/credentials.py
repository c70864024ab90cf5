"""Finding credentials, such as API keys, that are written out in a config.

A config is stored with its run, so a new config with a credential is refused. A run of an earlier
release may hold one, whose value is then masked. docs/secrets.md states the rules.
"""

import json
import os
import re
from collections.abc import Iterator
from typing import Any

from rllib_lite.arguments.placeholders import (
    LITERAL,
    SECRET,
    Key,
    Settings,
    arguments_in,
    dotted,
    is_argument,
    map_arguments,
    secret_names,
    texts_in,
)
from rllib_lite.errors.redaction import MASK, URL_PASSWORD, hide

_CREDENTIAL_NAME = re.compile(
    r"""(password | passwd | passphrase)s?$ | ^token$ | (^|_)(
        pwd | (db|user)_pass | secrets? | authorization | bearer | cookie
        | (api|access|secret|private|auth|licen[sc]e|subscription|account|signing)_?keys?
        | (api|access|auth|oauth|bearer|refresh|session|security|bot|hf|hub|github)_?tokens?
    )$""",
    re.VERBOSE,
)
"""Any text under such a name is a credential, at any depth."""
_DOUBTFUL_NAME = re.compile(r"(^|_)(keys?|tokens?|auth|pass|credentials?)$")
"""Text under such a name is a credential if it looks random."""
_ORDINARY_NAME = re.compile(
    r"""(^|_)(
        (pad|eos|bos|unk|sep|cls|mask|start|end|stop|special)_tokens?
        | (sort|obs|observation|action|reward|info|state|goal|cache|primary|group|partition)_keys?
    )$""",
    re.VERBOSE,
)
"""Names that look doubtful but are common in RL and language models, such as eos_token."""
_UNBROKEN = re.compile(r"[A-Za-z0-9]{12,}")
_CHARACTER_SWITCH = re.compile(r"[0-9](?=[A-Za-z])|[A-Za-z](?=[0-9])|[a-z](?=[A-Z])")
"""A change between digits and letters, or from lower to upper case."""
_LIKE_A_TOKEN = re.compile(r"(?=.*[0-9])(?=.*[A-Za-z])[\w+/=.:-]{12,}", re.ASCII)
_FILE_NAME = re.compile(r".*\.[a-z]{2,8}|(/|~/|\./).*")
_CREDENTIALS_IN_TEXT = (
    URL_PASSWORD,
    re.compile(r"://(?P<password>[\w-]{20,})@"),
    re.compile(
        r"(?i)(^|[?&;\s]|--)(\w*(password|secret)|pwd|token|(api|access|account|auth)[_-]?(key|token))"
        r"=(?!\$\{)(?P<password>[^&;\s]+)"
    ),
    re.compile(r"(^|Authorization: )Bearer (?!\$\{)(?P<password>\S{8,})$"),
    re.compile(r"^(?P<password>(sk-|ghp_|hf_|xox[bp]-)(?=.*[A-Z0-9])[\w-]{24,})$"),
)
"""Patterns that are credentials under any name. The group `password` is the secret part."""


def refuse_credentials(settings: Settings) -> None:
    """Raise `ValueError`, with the line to write instead, if `settings` hold a credential."""
    for key, text in texts_in(_with_numeric_passwords_as_text(settings)):
        if is_argument(key, settings):
            _check_argument(key, text)
        elif "${secret:" in text:
            raise ValueError(
                f"{dotted(key)} has a ${{secret:NAME}}, which works only among the arguments of "
                "your own code: env.kwargs, a wrapper's, model.kwargs and your algorithm's settings"
            )
        elif key[-1] != "system_prompt" and URL_PASSWORD.search(text):
            raise ValueError(
                f"{dotted(key)} is an address with a password, which would be stored with the "
                "run; leave the password out"
            )


def _with_numeric_passwords_as_text(value: Any, name: str = "") -> Any:
    """A copy of `value` with numeric passwords as text: YAML reads `password: 1234` as a number."""
    if isinstance(value, dict):
        return {key: _with_numeric_passwords_as_text(item, key) for key, item in value.items()}
    if isinstance(value, list):
        return [_with_numeric_passwords_as_text(item, name) for item in value]
    is_password = re.search("password|passwd|api_?key", name, re.IGNORECASE)
    if is_password and type(value) is int and value >= 1000:
        return str(value)
    return value


def hide_credentials(settings: Settings) -> None:
    """From now on, mask this config's secrets in all that this process stores or shows."""
    for key, text in arguments_in(settings).items():
        for credential in credentials_in(key, text):
            hide(credential)
    for name in secret_names(settings):
        hide(os.environ.get(name, ""))


def without_credentials(settings: Settings) -> dict[str, Any]:
    """A copy of a stored run's settings with a mask in place of each credential."""
    return map_arguments(settings, lambda key, text: _replaced(key, text, MASK))


def credentials_in(key: Key, text: str) -> Iterator[str]:
    """The parts of the argument `text` that are credentials."""
    if LITERAL.fullmatch(text) or not text.strip():
        return
    if not SECRET.search(text) and _is_named_as_credential(key, text):
        yield text
        return
    for pattern in _CREDENTIALS_IN_TEXT:
        for match in pattern.finditer(text):
            yield match["password"]


def _is_named_as_credential(key: Key, text: str) -> bool:
    """Whether the names in `key` say that the whole of `text` is a credential."""
    names = [_snake_case(part) for part in key if isinstance(part, str)]
    name = names[-1]
    if name in ("pwd", "private_key") and _FILE_NAME.fullmatch(text):
        return False
    if any(_CREDENTIAL_NAME.search(part) for part in names):
        return True
    if key[-2:] == ("auth", 1):  # The pair of user and password that `requests` takes.
        return True
    if not _DOUBTFUL_NAME.search(name) or _ORDINARY_NAME.search(name) or _FILE_NAME.fullmatch(text):
        return False
    if name.endswith("_token") and _LIKE_A_TOKEN.fullmatch(text):
        return True
    return _looks_random(text)


def _looks_random(text: str) -> bool:
    """Whether `text` has a long run of mixed letters and digits, unlike close_price_ma20."""
    for word in _UNBROKEN.findall(text):
        switches = len(_CHARACTER_SWITCH.findall(word))
        if switches >= max(4, len(word) / 5):
            return True
    return False


def _snake_case(name: str) -> str:
    """Normalise `name`, so that apiKey, X-Api-Key, API_KEY and api_key_2 all end in api_key."""
    name = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name)
    return re.sub(r"[\W_]+", "_", name).lower().rstrip("0123456789").strip("_")


def _replaced(key: Key, text: str, replacement: str) -> str:
    """`text` with `replacement` in place of each credential in it."""
    for credential in credentials_in(key, text):
        # The last occurrence, since a password may equal the user's name before it.
        before, separator, after = text.rpartition(credential + "@")
        if separator:
            text = f"{before}{replacement}@{after}"
        else:
            text = text.replace(credential, replacement)
    return text


def _check_argument(key: Key, text: str) -> None:
    """Raise `ValueError` if the argument `text` has a malformed placeholder or a credential."""
    if LITERAL.fullmatch(text):
        return
    if re.search(r"\$\{(secret|literal)\b", SECRET.sub("", text)):
        raise ValueError(
            f"{dotted(key)} has a placeholder that cannot be read; write ${{secret:NAME}} with the "
            "name of an environment variable, or ${literal:TEXT} as the whole value"
        )
    credential = next(credentials_in(key, text), None)
    if credential is None:
        return
    name = next(part for part in reversed(key) if isinstance(part, str))
    variable = _snake_case(name).upper()
    if credential != text:
        variable += "_SECRET"
    if not SECRET.fullmatch(f"${{secret:{variable}}}"):
        variable = "MY_SECRET"
    value = _replaced(key, text, f"${{secret:{variable}}}")
    lines = [
        f"{dotted(key)} looks like a credential, which would be stored with the run. Put it into "
        f"the environment variable {variable}, and write",
        f"    {name}: {json.dumps(value)}",
    ]
    if all(isinstance(part, str) for part in key):
        lines += ["or on the command line", f"    '{dotted(key)}={value}'"]
    lines.append("If it is no credential, write ${literal:TEXT} with your text in place of TEXT")
    raise ValueError("\n".join(lines))
