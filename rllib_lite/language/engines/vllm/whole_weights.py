"""The `Delivery` of a model whose weights are all trained. They replace the server's own.

The weights are written to a folder, from which vLLM's `reload_weights` reads them in place. That
call, and the other routes used here, need a server that was started with VLLM_SERVER_DEV_MODE=1.

A server that restarts has the base model again, under the same name. So ours get a version, and a
round of sampling counts only if the server still has that version afterwards. Several users of a
server, such as a run and an `evaluate` of it, take turns by a lock file.
"""

import contextlib
import hashlib
import math
import secrets
import shutil
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import filelock
import tenacity
import torch
from torch import Tensor

from rllib_lite.config.sections.language import LanguageConfig
from rllib_lite.errors import InputError, RunError
from rllib_lite.language.engines.vllm.delivery import (
    explaining_shared_folder,
    new_folder,
    shared_folder,
)
from rllib_lite.language.engines.vllm.server import OUR_WEIGHTS, Completion, Refused, VLLMServer
from rllib_lite.language.model.assembly import assemble, check_base
from rllib_lite.language.model.writing import share_weights, write_model
from rllib_lite.storage.checkpoints import section
from rllib_lite.storage.state_files import PolicySpec

# The probe's weights are constant, so all tokens are equally likely. Its norms are large, so that
# they would not be if any other output layer were used.
_PROBE_MATRIX_VALUE = 2**-7
_PROBE_VECTOR_VALUE = 0.75
_PROBE_TOLERANCE = 0.1


class WholeWeightsDelivery:
    """Gives `servers` the weights of the policy `spec`. It has them to itself until `withdraw`."""

    def __init__(
        self, config: LanguageConfig, servers: Sequence[VLLMServer], spec: PolicySpec
    ) -> None:
        self._dtype: torch.dtype = getattr(torch, spec["precision"])
        """The precision that the learners compute in."""
        for server in servers:
            _check_suits(server, self._dtype)
        self._config = config
        self._servers = servers
        assembled = assemble(config, spec, dtype=None)
        check_base(assembled.base, config, spec)
        self._model = assembled.model
        """Gives the names and the shapes. Its weights stay in their files."""
        self._weights: Mapping[str, Tensor] = {}
        self._version = ""
        """The version of `_weights`. Empty until the servers have passed the probe."""
        self._turn: contextlib.ExitStack | None = None
        """Holds the servers' locks."""

    def adopt(self, weights: Mapping[str, Tensor]) -> None:
        """Serve these weights from now on. The first call proves that all of them arrive."""
        self._weights = section(weights, "model")
        version = f"{OUR_WEIGHTS}-{secrets.token_hex(8)}"
        if not self._version:
            try:
                self._take_turn()
                self._probe(version)
            finally:
                self.withdraw()
        self._version = version

    def deliver(self) -> None:
        """Give the weights to each server that has others."""
        self._take_turn()
        lacking = [server for server in self._servers if server.weights_version() != self._version]
        if lacking:
            self._send(self._weights.__getitem__, self._version, lacking)

    def complete(self, server: int, **request: Any) -> Completion:
        """One completion by the server with this index."""
        return self._servers[server].complete(None, **request)

    def has_stayed_loaded(self) -> bool:
        """Whether no server has restarted since `deliver`, or been given other weights."""
        return all(server.weights_version() == self._version for server in self._servers)

    def withdraw(self) -> None:
        """Leave the servers to any other user. The weights stay until the next replace them."""
        if self._turn:
            self._turn.close()
            self._turn = None

    def _take_turn(self) -> None:
        """Wait until no other process that shares our folder is using any of the servers."""
        if self._turn:
            return
        self._turn = contextlib.ExitStack()
        folder = shared_folder(self._config)
        for name in sorted(_name_of(server) for server in self._servers):
            with explaining_shared_folder(folder):
                self._turn.enter_context(filelock.FileLock(folder / f"{name}.lock"))

    def _probe(self, version: str) -> None:
        """Refuse a server that passes over any of our tensors, or samples from other ones.

        vLLM only warns of a weight that it found no tensor for. So it first gets weights whose
        effect is known, and each of its own must then change when the real ones arrive.
        """

        def constant(name: str) -> Tensor:
            parameter = self._model.get_parameter(name)
            value = _PROBE_MATRIX_VALUE if parameter.ndim > 1 else _PROBE_VECTOR_VALUE
            return torch.full(parameter.shape, value, dtype=self._dtype)

        self._send(constant, f"{version}-probe", self._servers)
        probe_checksums = []
        for server in self._servers:
            self._check_is_uniform(server)
            probe_checksums.append(_checksums(server))
        self._send(self._weights.__getitem__, version, self._servers)
        for server, before in zip(self._servers, probe_checksums, strict=True):
            after = _checksums(server)
            unchanged = [name for name in before if before[name] == after[name]]
            if unchanged:
                raise _not_applied(
                    server, f"keeps {len(unchanged)} of its own, such as {unchanged[0]}"
                )

    def _check_is_uniform(self, server: VLLMServer) -> None:
        _, (log_prob,) = server.complete(
            None,
            prompt=[1, 2, 3],
            max_tokens=1,
            allowed_token_ids=None,
            seed=None,
            temperature=0,
            stop_token_ids=[],
        )
        vocabulary_size = self._model.config.get_text_config().vocab_size
        if abs(log_prob + math.log(vocabulary_size)) < _PROBE_TOLERANCE:
            return
        embeddings = self._model.get_input_embeddings().weight
        if embeddings is self._model.get_output_embeddings().weight:
            raise InputError(
                f"vLLM at {server.url} takes new weights and then samples from others. On a CPU it "
                "keeps an old copy of an output layer that is tied to the embeddings, as this "
                "model's is. Serve it on a GPU, or train and serve a copy of the model that was "
                "saved with tie_word_embeddings=False"
            )
        raise _not_applied(server, "then samples from others")

    def _send(
        self, weight_of: Callable[[str], Tensor], version: str, servers: Sequence[VLLMServer]
    ) -> None:
        """Write the weights once, have all `servers` read them, and delete them."""
        # Always the same folder for these servers, so that the next attempt clears up after a kill.
        name = _name_of(self._servers[0])
        shutil.rmtree(shared_folder(self._config) / name, ignore_errors=True)
        folder = new_folder(self._config, name)
        try:
            write_model(self._model, weight_of, self._dtype, folder)
            share_weights(folder, like=folder / "config.json")
            with ThreadPoolExecutor(len(servers)) as pool:
                list(pool.map(partial(self._reload, folder, version), servers))
        finally:
            shutil.rmtree(folder, ignore_errors=True)

    def _reload(self, folder: Path, version: str, server: VLLMServer) -> None:
        """Have `server` read the weights in `folder`. Only then do they get their `version`."""
        loading = f"{version}-loading"
        server.tell("update_weight_version", {"new_version": loading})
        call = {"method": "reload_weights", "kwargs": {"weights_path": str(folder)}}
        try:
            server.tell("collective_rpc", call)
        except Refused as refusal:
            raise RunError(
                f"vLLM at {server.url} does not take the weights ({refusal}). On another machine "
                f"it must see language.vllm.adapter_dir. Start it with\n{server.command}"
            ) from None
        self._forget_prefixes(server)
        # After a restart in between, the server stays without our version, and is served again.
        if server.weights_version() == loading:
            server.tell("update_weight_version", {"new_version": version})

    def _forget_prefixes(self, server: VLLMServer) -> None:
        """Empty the server's cache of prefixes, which the earlier weights have computed.

        It refuses while any request is running, such as one of a collector that was killed.
        """
        retrying = tenacity.Retrying(
            retry=tenacity.retry_if_result(lambda answer: not answer["success"]),
            stop=tenacity.stop_after_delay(self._config.vllm.wait_seconds),
            wait=tenacity.wait_fixed(0.5),
        )
        try:
            retrying(server.ask, "reset_prefix_cache", {})
        except tenacity.RetryError:
            raise RunError(
                f"vLLM at {server.url} is busy with other requests; give this run its own server"
            ) from None


def _name_of(server: VLLMServer) -> str:
    """The name of the server's lock file, and of the folder from which it reads weights."""
    return f"{OUR_WEIGHTS}-{hashlib.sha256(server.url.encode()).hexdigest()[:16]}"


def _check_suits(server: VLLMServer, learners_dtype: torch.dtype) -> None:
    """Refuse a server that takes no weights, or that would round them more than the learners do."""
    if server.weights_version() is None:
        raise InputError(
            f"vLLM at {server.url} cannot be given new weights, which language.lora_rank=null "
            f"needs. Start version 0.32 or later with\n{server.command}"
        )
    if learners_dtype != torch.float32:
        return
    settings = server.ask("server_info?config_format=json")["vllm_config"]
    served_dtype = settings["model_config"]["dtype"].removeprefix("torch.")
    if served_dtype != "float32":
        raise InputError(
            f"vLLM at {server.url} holds its weights as {served_dtype}, which would round away "
            "most of the updates of a learner that computes in float32. Set learner.bf16=true, or "
            f"start it with\n{server.command}"
        )


def _checksums(server: VLLMServer) -> dict[str, str]:
    """A digest of each of the server's weights, by its name there.

    On a CPU, vLLM may move a weight into a kernel's own buffer. Such an empty one is left out.
    """
    checksums = server.ask("weight_checker", {"action": "checksum"})["checksums"]
    of_nothing = hashlib.sha256().hexdigest()
    return {name: digest for name, digest in checksums.items() if digest != of_nothing}


def _not_applied(server: VLLMServer, what_it_does: str) -> InputError:
    return InputError(
        f"vLLM at {server.url} takes new weights and {what_it_does}, so it would not sample from "
        "the trained model. Serve it without quantization, train an adapter with "
        "language.lora_rank=8, or set language.engine=transformers"
    )
