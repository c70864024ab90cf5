"""The `Engine` that samples on a vLLM server, by token ids."""

import http.client
import json
import os
import secrets
import shutil
import tempfile
import threading
import time
import urllib.error
import urllib.request
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from rllib_lite.agents.language.chat import Chat
from rllib_lite.agents.language.engines.base import Answer, Request
from rllib_lite.agents.language.engines.drafts import Draft
from rllib_lite.config.language import LanguageConfig
from rllib_lite.errors import InputError, RunError

HOW_TO_SERVE = (
    "Start it with VLLM_ALLOW_RUNTIME_LORA_UPDATING=True vllm serve MODEL --enable-lora "
    "--max-lora-rank RANK --logprobs-mode processed_logprobs"
)
_MOST_REQUESTS = 256
_PLAIN_SAMPLING = {"top_k": 0, "min_p": 0, "repetition_penalty": 1}
"""The server would otherwise take these from the model's generation_config.json."""


class _Refused(Exception):
    def __init__(self, status: int, text: str) -> None:
        super().__init__(f"{status} {text:.300}")
        self.status = status


class VLLMEngine:
    """Each adapter gets a new name, so that no prefix which an older one computed is used."""

    def __init__(self, config: LanguageConfig, chat: Chat) -> None:
        self._config, self._chat, self._url = config, chat, config.vllm.url.rstrip("/")
        self._url = self._url.removesuffix("/v1")
        self._write: Callable[[Path], None] | None = None
        self._folder: Path | None = None
        self._loading, self._loads = threading.Lock(), 0

    def adopt(self, write: Callable[[Path], None]) -> None:
        """Sample from the adapter that `write` puts into a folder."""
        self.forget()
        self._write = write

    def forget(self) -> None:
        """Leave nothing on the server or the disk, since any turn may be the last."""
        if folder := self._folder:
            self._folder = None
            shutil.rmtree(folder, ignore_errors=True)
            try:
                self._ask("unload_lora_adapter", {"lora_name": folder.name}, seconds=5)
            except (_Refused, OSError, http.client.HTTPException):
                return  # A server that has restarted does not have it.

    def generate(self, requests: Sequence[Request]) -> list[Answer]:
        if self._folder is None:
            self._folder = self._written()
            self._load(self._loads)
        pool = ThreadPoolExecutor(_MOST_REQUESTS)
        try:
            return [*pool.map(self._answer, requests)]
        finally:
            pool.shutdown(wait=False, cancel_futures=True)

    def _written(self) -> Path:
        assert self._write
        parent = Path(self._config.vllm.adapter_dir or tempfile.gettempdir()).absolute()
        folder = parent / f"rllib-lite-{secrets.token_hex(8)}"
        try:
            folder.mkdir(parents=True)
        except OSError as error:
            raise InputError(
                f"cannot write to {parent}: {error.strerror}; set language.vllm.adapter_dir"
            ) from None
        self._write(folder)
        return folder

    def _load(self, seen: int) -> None:
        """Unless another thread has done so since the `seen`th time."""
        with self._loading:
            if seen != self._loads or not (folder := self._folder):
                return
            try:
                if folder.name not in self._served():
                    adapter = {"lora_name": folder.name, "lora_path": str(folder)}
                    self._patiently("load_lora_adapter", adapter)
            except _Refused as refusal:
                raise (InputError if refusal.status < 500 else RunError)(
                    f"vLLM at {self._url} does not take the adapter ({refusal}). {HOW_TO_SERVE}. "
                    "On another machine it must see language.vllm.adapter_dir, and a key goes in "
                    "VLLM_API_KEY"
                ) from None
            self._loads += 1

    def _served(self) -> set[str]:
        cards = json.loads(self._patiently("models"))["data"]
        bases = {card[key] for card in cards if not card.get("parent") for key in ("id", "root")}
        if Path(self._config.model).name not in {Path(base).name for base in bases}:
            raise InputError(
                f"vLLM at {self._url} serves {' or '.join(sorted(bases))}, and language.model is "
                f"{self._config.model}; serve that one, or name it with --served-model-name"
            )
        return {card["id"] for card in cards}

    def _answer(self, request: Request) -> Answer:
        """A restricted answer takes a call for each token, and a free one a single call."""
        draft, config = Draft(request, self._chat), self._config
        while not draft.done:
            allowed, left = draft.allowed, request.max_tokens - len(draft.answer.tokens)
            choice = self._completion(
                prompt=draft.context,
                max_tokens=1 if allowed else left,
                allowed_token_ids=allowed,
                seed=int(draft.rng.integers(2**63)) if draft.rng else None,
                temperature=config.temperature if draft.rng else 0,
                top_p=config.top_p,
                stop=[*request.stop_texts],
                stop_token_ids=sorted(self._chat.stops - {None}),
            )
            if not choice["token_ids"]:
                raise RunError(f"vLLM gave no token, for the reason {choice['finish_reason']}")
            pairs = zip(choice["token_ids"], choice["logprobs"]["token_logprobs"], strict=True)
            for token, log_prob in pairs:
                if not draft.done:  # Its surprise is an unbiased guess at the entropy.
                    draft.take(token, log_prob, -log_prob)
        return draft.answer

    def _completion(self, **asked: Any) -> dict[str, Any]:
        asked |= _PLAIN_SAMPLING | {"logprobs": 0, "return_token_ids": True}
        asked |= {"skip_special_tokens": False, "model": self._folder and self._folder.name}
        for _ in range(3):
            seen = self._loads
            try:
                return json.loads(self._patiently("completions", asked))["choices"][0]
            except _Refused as refusal:
                if refusal.status != http.HTTPStatus.NOT_FOUND:
                    raise RunError(
                        f"vLLM at {self._url} refuses a prompt ({refusal}). If it is too long, set "
                        "language.max_context to the server's --max-model-len"
                    ) from None
                self._load(seen)  # The server has restarted.
        raise RunError(f"vLLM at {self._url} keeps losing its adapter; give one server's address")

    def _patiently(self, path: str, body: object = None) -> bytes:
        seconds = self._config.vllm.wait_seconds
        deadline = time.monotonic() + seconds
        while True:
            try:
                return self._ask(path, body, seconds)
            except (_Refused, OSError, http.client.HTTPException) as error:
                # An engine that is dying answers 500, and so does an adapter that is too large.
                is_answer = isinstance(error, _Refused) and (
                    error.status < 500 or path == "load_lora_adapter"
                )
                if is_answer:
                    raise
                if time.monotonic() > deadline:
                    raise RunError(
                        f"vLLM at {self._url} has not answered for {seconds:g} s ({error}). "
                        f"{HOW_TO_SERVE}, or set language.vllm.url"
                    ) from None
            time.sleep(min(1, seconds))

    def _ask(self, path: str, body: object, seconds: float) -> bytes:
        data = None if body is None else json.dumps(body).encode()
        headers = {"Content-Type": "application/json"}
        request = urllib.request.Request(f"{self._url}/v1/{path}", data, headers)
        if key := os.environ.get("VLLM_API_KEY"):
            request.add_unredirected_header("Authorization", f"Bearer {key}")
        try:
            with urllib.request.urlopen(request, timeout=seconds) as reply:
                return reply.read()
        except urllib.error.HTTPError as error:
            raise _Refused(error.code, error.read().decode(errors="replace")) from None
