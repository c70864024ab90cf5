"""One collector's adapter on one vLLM server, which reads it from a folder.

A server that has restarted is given the adapter again.
"""

import contextlib
import secrets
import shutil
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

from rllib_lite.config.sections.language import LanguageConfig
from rllib_lite.errors import InputError, RunError
from rllib_lite.language.engines.vllm.delivery import new_folder
from rllib_lite.language.engines.vllm.server import (
    OUR_WEIGHTS,
    REQUEST_FAILURES,
    Completion,
    Refused,
    UnknownModel,
    VLLMServer,
)

_MOST_RELOADS = 3
"""How often one request may find the adapter gone before the run gives up."""


class AdapterSlot:
    """Keeps one adapter at a time on `server`.

    Each adapter gets a new name, so that no prefix which an older one computed is used for it.
    """

    def __init__(self, config: LanguageConfig, server: VLLMServer) -> None:
        self._config = config
        self.server = server
        self._folder: Path | None = None
        """The folder of the current adapter. Its name is the adapter's name on the server."""
        self._loading = threading.Lock()
        self._loads = 0
        """Counts the loads, so that threads which all find the adapter gone load it only once."""

    @property
    def has_adapter(self) -> bool:
        """Whether an adapter has been loaded, and not unloaded since."""
        return self._folder is not None

    def load(self, write_adapter: Callable[[Path], None]) -> None:
        """Serve the adapter that `write_adapter` puts into a folder."""
        self.unload()
        self._folder = new_folder(self._config, f"{OUR_WEIGHTS}-{secrets.token_hex(8)}")
        write_adapter(self._folder)
        self._load_again(self._loads)

    def unload(self) -> None:
        """Leave nothing on the server or the disk."""
        folder = self._folder
        if folder is None:
            return
        self._folder = None
        shutil.rmtree(folder, ignore_errors=True)
        with contextlib.suppress(*REQUEST_FAILURES):  # A restarted server no longer has it.
            self.server.tell_once("v1/unload_lora_adapter", {"lora_name": folder.name}, seconds=5)

    def complete(self, **request: Any) -> Completion:
        """One completion by the adapter. Threads may call it side by side."""
        name = self._folder.name if self._folder else None
        for _ in range(_MOST_RELOADS):
            loads = self._loads
            try:
                return self.server.complete(name, **request)
            except UnknownModel:  # The server has restarted.
                self._load_again(loads)
        raise RunError(
            f"vLLM at {self.server.url} keeps losing its adapter; give each server's own address"
        )

    def _load_again(self, loads: int) -> None:
        """Load the adapter, unless another thread has done so since the count was `loads`."""
        server = self.server
        with self._loading:
            folder = self._folder
            if loads != self._loads or folder is None:
                return
            if all(card["id"] != folder.name for card in server.model_cards()):
                adapter = {"lora_name": folder.name, "lora_path": str(folder)}
                try:
                    server.tell("v1/load_lora_adapter", adapter)
                except Refused as refusal:
                    raise InputError(
                        f"vLLM at {server.url} does not take the adapter ({refusal}). On another "
                        "machine it must see language.vllm.adapter_dir. Start it with\n"
                        + server.command
                    ) from None
            self._loads += 1
