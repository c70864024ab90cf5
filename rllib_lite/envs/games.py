"""Recognising PettingZoo's environments, which have several agents, and finding one by its id.

`multi_agent/games` plays them. PettingZoo is imported only for a run that names one.
"""

import importlib.util
import re
import sys
from collections.abc import Callable
from functools import partial
from typing import Any, Literal

from rllib_lite.base.import_strings import import_module, require_extra
from rllib_lite.errors import InputError, did_you_mean

_KNOWN_ID = re.compile(r"(?:pettingzoo\.)?(atari|butterfly|classic|sisl|mpe2?)[./](\w+(?:-v\d+)?)")
"""An id such as classic/tictactoe-v3, or the path of that game's module."""


class SeveralAgentsError(InputError):
    """A run without the section `multi_agent` has made a PettingZoo environment."""


def is_game(env: object) -> bool:
    """Whether `env` is a PettingZoo environment, parallel or turn-based."""
    pettingzoo = sys.modules.get("pettingzoo")
    return pettingzoo is not None and isinstance(env, pettingzoo.AECEnv | pettingzoo.ParallelEnv)


def registered_game(env_id: str, key: str) -> Callable[..., Any] | None:
    """What makes the game that PettingZoo has registered as `env_id`, if that is such an id.

    The parallel form is taken where there is one. `key` names the setting in messages.
    """
    id_parts = _KNOWN_ID.fullmatch(env_id)
    if id_parts:
        family, name = id_parts.groups()
        family = family.removesuffix("2")  # The package mpe2 registers its games under mpe.
        env_id = f"{family}/{name}"
        _import_family(family, key)
    elif "pettingzoo" not in sys.modules:
        return None

    import pettingzoo
    from pettingzoo.env_registry.exceptions import PettingZooRegistryError

    forms: tuple[Literal["parallel", "aec"], ...] = ("parallel", "aec")
    for form in forms:
        try:
            return partial(_make, form, pettingzoo.spec(form, env_id))
        except PettingZooRegistryError:
            continue
    if id_parts:
        hint = did_you_mean(env_id, pettingzoo.aec_registry)
        raise InputError(f"{key}.id is {env_id}, which PettingZoo does not know.{hint}")
    return None


def _import_family(family: str, key: str) -> None:
    require_extra("pettingzoo", "pettingzoo")
    if family == "mpe":
        if not importlib.util.find_spec("mpe2"):
            raise InputError(f"{key}.id names a game of the package mpe2; run pip install mpe2")
        import_module("mpe2", f"{key}.id")


def _make(form: Any, spec: Any, /, **kwargs: Any) -> Any:
    import pettingzoo
    from pettingzoo.env_registry.exceptions import FailedToImport

    try:
        return pettingzoo.make(form, spec, **kwargs)
    except FailedToImport as error:
        raise InputError(f"{spec.id} needs a package ({error.__cause__}). {error}") from None
