"""The `Delivery` protocol: how a policy's weights get to the servers that sample from them."""

import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Protocol

from torch import Tensor

from rllib_lite.config.sections.language import LanguageConfig
from rllib_lite.errors import InputError
from rllib_lite.language.engines.vllm.server import Completion


class Delivery(Protocol):
    """Keeps some servers supplied with one collector's weights."""

    def adopt(self, weights: Mapping[str, Tensor]) -> None:
        """Serve these weights from now on. The first call proves that the servers apply such."""

    def deliver(self) -> None:
        """Give the weights to each server that lacks them."""

    def complete(self, server: int, **request: Any) -> Completion:
        """One completion by the server with this index. Threads may call it side by side."""

    def has_held(self) -> bool:
        """Whether all completions since `deliver` have come from our weights."""

    def withdraw(self) -> None:
        """Take from the servers what need not stay there, since any round may be the last."""


def new_folder(config: LanguageConfig, name: str) -> Path:
    """Make a folder called `name` where the servers can read it."""
    folder = shared_folder(config) / name
    try:
        folder.mkdir(parents=True)
    except OSError as error:
        raise InputError(
            f"cannot write to {folder.parent}: {error.strerror}; set language.vllm.adapter_dir"
        ) from None
    return folder


def shared_folder(config: LanguageConfig) -> Path:
    """The folder that the collectors and the servers see at the same path."""
    return Path(config.vllm.adapter_dir or tempfile.gettempdir()).absolute()
