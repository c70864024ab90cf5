"""The `Delivery` protocol: how a policy's weights get to the servers that sample from them."""

import contextlib
import tempfile
from collections.abc import Iterator, Mapping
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

    def has_stayed_loaded(self) -> bool:
        """Whether all completions since `deliver` have come from our weights."""

    def withdraw(self) -> None:
        """Take from the servers what need not stay there, since any round may be the last."""


def new_folder(config: LanguageConfig, name: str) -> Path:
    """Make a folder called `name` where the servers can read it."""
    folder = shared_folder(config) / name
    with explaining_shared_folder(folder.parent):
        folder.mkdir(parents=True)
    return folder


@contextlib.contextmanager
def explaining_shared_folder(folder: Path) -> Iterator[None]:
    """Turn an `OSError` in the block into an error that names `folder` and its setting."""
    try:
        yield
    except OSError as error:
        raise InputError(
            f"cannot write to {folder}: {error.strerror}; set language.vllm.adapter_dir"
        ) from None


def shared_folder(config: LanguageConfig) -> Path:
    """The folder that the collectors and the servers see at the same path."""
    return Path(config.vllm.adapter_dir or tempfile.gettempdir()).absolute()
