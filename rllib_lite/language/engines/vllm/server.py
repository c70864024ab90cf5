"""The HTTP client of one vLLM server. A server that is away is waited for."""

import http.client
import json
import os
import urllib.error
import urllib.request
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
_LOADING_ROUTES = ("v1/load_lora_adapter", "collective_rpc")
"""These answer 500 if they do not take the weights. From any other, that means a dying engine."""
OUR_WEIGHTS = "rllib-lite"
"""How the names of our adapters begin, and the version of any weights that we give a server."""
Completion = tuple[list[int], list[float]]
"""The sampled tokens, and their log-probabilities."""


class Refused(Exception):
    """The server answered with an HTTP error."""

    def __init__(self, status: int, text: str) -> None:
        super().__init__(f"{status} {text:.300}")
        self.status = status


class UnknownModel(RunError):
    """The server does not have the model or the adapter that a request names."""


REQUEST_FAILURES = (Refused, OSError, http.client.HTTPException)


class VLLMServer:
    """The server at `url`. `command` would start one that suits the run, for error messages."""

    def __init__(self, config: LanguageConfig, url: str, command: str) -> None:
        self._config = config
        self.url = url
        self.command = command

    def max_context(self) -> int | None:
        """The most tokens that the server takes in a context, or None if it does not say."""
        limits = [card.get("max_model_len") for card in self.model_cards()]
        return min((limit for limit in limits if limit), default=None)

    def weights_version(self) -> str | None:
        """The name that was given to the server's weights. None if it has no route to tell."""
        try:
            return self.ask("weight_info")["weight_version"]
        except Refused:
            return None

    def complete(self, adapter: str | None, **request: Any) -> Completion:
        """One completion by `adapter`, or by the model itself. Threads may call it side by side.

        `request` has the fields of vLLM's `/v1/completions`, apart from the model.
        """
        request |= _PLAIN_SAMPLING | _WITH_TOKENS | {"model": adapter}
        try:
            (choice,) = self.ask("v1/completions", request)["choices"]
        except Refused as refusal:
            error = UnknownModel if refusal.status == http.HTTPStatus.NOT_FOUND else RunError
            raise error(f"vLLM at {self.url} refuses a request ({refusal})") from None
        if not choice["token_ids"]:
            raise RunError(f"vLLM gave no token, for the reason {choice['finish_reason']}")
        return choice["token_ids"], choice["logprobs"]["token_logprobs"]

    def model_cards(self) -> list[dict[str, Any]]:
        """The models and adapters that the server lists. Refuses a server of another model."""
        try:
            cards = self.ask("v1/models")["data"]
        except Refused as refusal:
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

    def ask(self, route: str, body: object = None) -> Any:
        """The JSON that `route` answers. See `tell`."""
        return json.loads(self.tell(route, body))

    def tell(self, route: str, body: object = None) -> bytes:
        """Repeat a request while the server is away, for up to `language.vllm.wait_seconds`."""
        seconds = self._config.vllm.wait_seconds

        def is_outage(error: BaseException) -> bool:
            if isinstance(error, Refused):
                return error.status >= 500 and route not in _LOADING_ROUTES
            return isinstance(error, REQUEST_FAILURES)

        retrying = tenacity.Retrying(
            retry=tenacity.retry_if_exception(is_outage),
            stop=tenacity.stop_after_delay(seconds),
            wait=tenacity.wait_fixed(min(1, seconds)),
        )
        try:
            return retrying(self.tell_once, route, body, seconds)
        except tenacity.RetryError as gave_up:
            error = gave_up.last_attempt.exception()
            raise RunError(
                f"vLLM at {self.url} has not answered for {seconds:g} s ({error}). Set "
                f"language.vllm.url, or start it with\n{self.command}"
            ) from None

    def tell_once(self, route: str, body: object, seconds: float) -> bytes:
        """Make one request: a POST of `body` as JSON, or a GET if that is None."""
        data = None if body is None else json.dumps(body).encode()
        headers = {"Content-Type": "application/json"}
        request = urllib.request.Request(f"{self.url}/{route}", data, headers)
        key = os.environ.get("VLLM_API_KEY")
        if key:
            request.add_unredirected_header("Authorization", f"Bearer {key}")
        try:
            with urllib.request.urlopen(request, timeout=seconds) as reply:
                return reply.read()
        except urllib.error.HTTPError as error:
            raise Refused(error.code, error.read().decode(errors="replace")) from None
