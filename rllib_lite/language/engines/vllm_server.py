"""The HTTP client of a vLLM server: loading adapters, and asking for completions.

A server that is away is waited for, and one that has restarted is given the adapter again.
"""

import contextlib
import http.client
import json
import os
import secrets
import shutil
import tempfile
import threading
import urllib.error
import urllib.request
from collections.abc import Callable
from pathlib import Path
from typing import Any

import tenacity

from rllib_lite.config.sections.language import LanguageConfig
from rllib_lite.errors import InputError, RunError

_PLAIN_SAMPLING = {
    "top_k": 0,
    "min_p": 0,
    "repetition_penalty": 1,
    "presence_penalty": 0,
    "frequency_penalty": 0,
}
"""The server would otherwise take these from the model's generation_config.json."""
_WITH_TOKENS = {"logprobs": 0, "return_token_ids": True, "skip_special_tokens": False}
"""Makes the server return the sampled token ids, and their log-probabilities."""
_MOST_RELOADS = 3
"""How often one request may find the adapter gone before the run gives up."""


class _Refused(Exception):
    """The server answered with an HTTP error."""

    def __init__(self, status: int, text: str) -> None:
        super().__init__(f"{status} {text:.300}")
        self.status = status


class _AdapterLost(Exception):
    """The server no longer had the adapter, which has now been loaded again."""


_REQUEST_FAILURES = (_Refused, OSError, http.client.HTTPException)


class VLLMServer:
    """The server at `language.vllm.url`, on which this client keeps one adapter at a time.

    Each adapter gets a new name, so that no prefix which an older one computed is used for it.
    `command` would start a server that suits the run, and is shown in error messages.
    """

    def __init__(self, config: LanguageConfig, command: str) -> None:
        self._config = config
        self.command = command
        self.url = config.vllm.url.rstrip("/").removesuffix("/v1")
        self._folder: Path | None = None
        """The folder of the current adapter. Its name is the adapter's name on the server."""
        self._loading = threading.Lock()
        self._loads = 0
        """Counts the loads, so that threads which all find the adapter gone load it only once."""

    @property
    def has_adapter(self) -> bool:
        """Whether an adapter has been loaded, and not unloaded since."""
        return self._folder is not None

    def max_context(self) -> int | None:
        """The most tokens that the server takes in a context, or None if it does not say."""
        limits = [card.get("max_model_len") for card in self._model_cards()]
        return min((limit for limit in limits if limit), default=None)

    def load(self, write_adapter: Callable[[Path], None]) -> None:
        """Serve the adapter that `write_adapter` puts into a folder."""
        self.unload()
        parent = Path(self._config.vllm.adapter_dir or tempfile.gettempdir()).absolute()
        folder = parent / f"rllib-lite-{secrets.token_hex(8)}"
        try:
            folder.mkdir(parents=True)
        except OSError as error:
            raise InputError(
                f"cannot write to {parent}: {error.strerror}; set language.vllm.adapter_dir"
            ) from None
        self._folder = folder
        write_adapter(folder)
        self._load_again(self._loads)

    def unload(self) -> None:
        """Leave nothing on the server or the disk."""
        folder = self._folder
        if folder is None:
            return
        self._folder = None
        shutil.rmtree(folder, ignore_errors=True)
        with contextlib.suppress(*_REQUEST_FAILURES):  # A restarted server no longer has it.
            self._ask("unload_lora_adapter", {"lora_name": folder.name}, seconds=5)

    def complete(self, **request: Any) -> tuple[list[int], list[float]]:
        """The tokens and log-probabilities of one completion. Threads may call it side by side.

        `request` has the fields of vLLM's `/v1/completions`, apart from the model.
        """
        adapter_name = self._folder.name if self._folder else None
        request |= _PLAIN_SAMPLING | _WITH_TOKENS | {"model": adapter_name}
        retrying = tenacity.Retrying(
            retry=tenacity.retry_if_exception_type(_AdapterLost),
            stop=tenacity.stop_after_attempt(_MOST_RELOADS),
        )
        try:
            choice = retrying(self._ask_for_completion, request)
        except tenacity.RetryError:
            raise RunError(
                f"vLLM at {self.url} keeps losing its adapter; give one server's address"
            ) from None
        if not choice["token_ids"]:
            raise RunError(f"vLLM gave no token, for the reason {choice['finish_reason']}")
        return choice["token_ids"], choice["logprobs"]["token_logprobs"]

    def _ask_for_completion(self, request: dict[str, Any]) -> dict[str, Any]:
        """The only entry of the reply's `choices`."""
        loads = self._loads
        try:
            reply = self._ask_patiently("completions", request)
        except _Refused as refusal:
            if refusal.status != http.HTTPStatus.NOT_FOUND:
                raise RunError(f"vLLM at {self.url} refuses a request ({refusal})") from None
            self._load_again(loads)  # The server has restarted.
            raise _AdapterLost from None
        (choice,) = json.loads(reply)["choices"]
        return choice

    def _load_again(self, loads: int) -> None:
        """Load the adapter, unless another thread has done so since the count was `loads`."""
        with self._loading:
            folder = self._folder
            if loads != self._loads or folder is None:
                return
            if all(card["id"] != folder.name for card in self._model_cards()):
                adapter = {"lora_name": folder.name, "lora_path": str(folder)}
                try:
                    self._ask_patiently("load_lora_adapter", adapter)
                except _Refused as refusal:
                    raise InputError(
                        f"vLLM at {self.url} does not take the adapter ({refusal}). On another "
                        "machine it must see language.vllm.adapter_dir. Start it with\n"
                        + self.command
                    ) from None
            self._loads += 1

    def _model_cards(self) -> list[dict[str, Any]]:
        """The models and adapters that the server lists. Refuses a server of another model."""
        try:
            cards = json.loads(self._ask_patiently("models"))["data"]
        except _Refused as refusal:
            raise InputError(
                f"vLLM at {self.url} does not list its models ({refusal}); check "
                "language.vllm.url, and put its key into VLLM_API_KEY"
            ) from None
        base_cards = [card for card in cards if not card.get("parent")]
        bases = {card["id"] for card in base_cards} | {card["root"] for card in base_cards}
        if Path(self._config.model).name not in {Path(base).name for base in bases}:
            raise InputError(
                f"vLLM at {self.url} serves {' or '.join(sorted(bases))}, and language.model is "
                f"{self._config.model}; serve that one, or name it with --served-model-name"
            )
        return cards

    def _ask_patiently(self, path: str, body: object = None) -> bytes:
        """Repeat a request while the server is away, for up to `language.vllm.wait_seconds`."""
        seconds = self._config.vllm.wait_seconds

        def is_outage(error: BaseException) -> bool:
            if isinstance(error, _Refused):
                # An engine that is dying answers 500, and so does an adapter that is too large.
                return error.status >= 500 and path != "load_lora_adapter"
            return isinstance(error, _REQUEST_FAILURES)

        retrying = tenacity.Retrying(
            retry=tenacity.retry_if_exception(is_outage),
            stop=tenacity.stop_after_delay(seconds),
            wait=tenacity.wait_fixed(min(1, seconds)),
        )
        try:
            return retrying(self._ask, path, body, seconds)
        except tenacity.RetryError as gave_up:
            error = gave_up.last_attempt.exception()
            raise RunError(
                f"vLLM at {self.url} has not answered for {seconds:g} s ({error}). Set "
                f"language.vllm.url, or start it with\n{self.command}"
            ) from None

    def _ask(self, path: str, body: object, seconds: float) -> bytes:
        """Make one request: a POST of `body` as JSON, or a GET if that is None."""
        data = None if body is None else json.dumps(body).encode()
        headers = {"Content-Type": "application/json"}
        request = urllib.request.Request(f"{self.url}/v1/{path}", data, headers)
        key = os.environ.get("VLLM_API_KEY")
        if key:
            request.add_unredirected_header("Authorization", f"Bearer {key}")
        try:
            with urllib.request.urlopen(request, timeout=seconds) as reply:
                return reply.read()
        except urllib.error.HTTPError as error:
            raise _Refused(error.code, error.read().decode(errors="replace")) from None
