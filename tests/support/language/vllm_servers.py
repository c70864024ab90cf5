"""A stand-in for vLLM's routes on a tiny model, and the real server."""

import contextlib
import hashlib
import json
import os
import signal
import socket
import subprocess
import threading
import urllib.request
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import peft
import torch
import transformers
from runs import eventually
from safetensors.torch import load_file


class StandIn(ThreadingHTTPServer):
    """Computes in bfloat16. At the completion numbered `restart_at` it forgets its adapters.

    As vLLM does, it passes over an adapter's tensors in silence unless their layers lie under
    `root`. It also passes over those whose names have any of `ignores`, in whole weights too. Only
    with `dev_mode` does it take those.
    """

    request_queue_size = 64
    lock = threading.Lock()  # For all servers, since loading a model sets torch's default dtype.

    def __init__(
        self,
        model,
        restart_at=None,
        offset=0.0,
        root="model",
        ignores=(),
        limit=None,
        dev_mode=False,
    ):
        super().__init__(("127.0.0.1", 0), _Routes)
        self.root = root
        self.ignores = ignores
        self.limit = limit
        self.requests = []
        self.model, self.restart_at, self.offset = str(model), restart_at, offset
        self.adapters, self.loaded, self.count = {}, [], 0
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.dev_mode = dev_mode
        self.reloads = 0
        self.restart()
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def __exit__(self, *error):
        self.shutdown()
        self.server_close()

    def restart(self):
        self.adapters.clear()
        self.version = "default"
        self.base = self.stored(self.model) if self.dev_mode else None

    def stored(self, folder):
        return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16)

    def server_info(self):
        return {"vllm_config": {"model_config": {"dtype": "torch.bfloat16"}}}

    def weight_info(self):
        if not self.dev_mode:
            raise KeyError("this route")
        return {"weight_version": self.version}

    def update_weight_version(self, new_version):
        self.version = new_version

    def collective_rpc(self, method, kwargs):
        assert method == "reload_weights"
        self.reloads += 1
        weights = self.stored(kwargs["weights_path"]).state_dict()
        known = {
            name: weights[name] for name in weights if not any(i in name for i in self.ignores)
        }
        self.base.load_state_dict(known, strict=False)

    def reset_prefix_cache(self):
        return {"success": True}

    def weight_checker(self, action):
        weights = {name: weight.float().numpy() for name, weight in self.base.state_dict().items()}
        return {"checksums": {name: hashlib.md5(weights[name]).hexdigest() for name in weights}}

    def models(self):
        return {"data": [{"id": self.model, "root": self.model, "max_model_len": self.limit}]}

    def load_lora_adapter(self, lora_name, lora_path):
        adapted = peft.get_peft_model(
            self.stored(self.model), peft.LoraConfig.from_pretrained(lora_path)
        )
        known = {}
        for name, tensor in load_file(Path(lora_path, "adapter_model.safetensors")).items():
            ours = name.replace(f"base_model.model.{self.root}.layers.", "model.layers.")
            if ours != name and not any(part in name for part in self.ignores):
                known[f"base_model.model.{ours}"] = tensor
        peft.set_peft_model_state_dict(adapted, known)
        self.adapters[lora_name] = adapted
        self.loaded.append(lora_name)

    def unload_lora_adapter(self, lora_name):
        del self.adapters[lora_name]

    @torch.no_grad()
    def completions(self, model, prompt, max_tokens, allowed_token_ids, seed, temperature, **more):
        self.count += 1
        self.requests.append(more)
        if self.count == self.restart_at:
            self.restart()
            raise ConnectionResetError
        rng, tokens, log_probs = torch.Generator().manual_seed(seed or 0), [], []
        while len(tokens) < max_tokens and not set(tokens) & set(more["stop_token_ids"]):
            network = self.adapters[model] if model else self.base
            logits = network(torch.tensor([prompt + tokens])).logits[0, -1].float()
            among = allowed_token_ids or [*range(len(logits))]
            own = (logits[among] / (temperature or 1)).log_softmax(0)
            at = int(own.exp().multinomial(1, generator=rng) if temperature else own.argmax())
            tokens.append(among[at])
            log_probs.append(float(own[at]) - self.offset)
        return {"choices": [{"token_ids": tokens, "logprobs": {"token_logprobs": log_probs}}]}


class _Routes(BaseHTTPRequestHandler):
    def do_POST(self):
        route = self.path.partition("?")[0].rpartition("/")[2]
        asked = json.loads(self.rfile.read(int(self.headers.get("Content-Length", 0))) or "{}")
        try:
            with self.server.lock:
                status, answer = 200, getattr(self.server, route)(**asked)
        except ConnectionResetError:
            return
        except KeyError as error:
            status, answer = 404, f"{error} does not exist"
        self.send_response(status)
        self.end_headers()
        self.wfile.write(json.dumps(answer).encode())

    do_GET = do_POST

    def log_message(self, *parts):
        pass


class Real:
    """vLLM on the CPU, from the environment that `make vllm` installs."""

    def __init__(self, model, log, *more_options, whole_weights=False):
        self.more_options = more_options
        self.whole_weights = whole_weights
        with socket.create_server(("127.0.0.1", 0)) as free:
            self.port = free.getsockname()[1]
        self.model, self.log, self.url = model, log, f"http://127.0.0.1:{self.port}"

    def start(self):
        python = Path(__file__).parents[3] / ".venv-vllm/bin/python"
        options = (
            f"--host 127.0.0.1 --port {self.port} --model {self.model} --enforce-eager "
            "--logprobs-mode processed_logprobs --max-model-len 512"
            # On a CPU the server crashes if it prefills a seeded request in chunks.
            " --no-enable-chunked-prefill"
        )
        options += " --dtype float32" if self.whole_weights else " --enable-lora --max-lora-rank 8"
        options = " ".join([options, *self.more_options])
        variables = dict(
            pair.split("=")
            for pair in (
                "VLLM_NO_USAGE_STATS=1",
                "VLLM_ALLOW_RUNTIME_LORA_UPDATING=True",
                f"VLLM_SERVER_DEV_MODE={self.whole_weights:d}",
                "VLLM_CPU_KVCACHE_SPACE=1",
                "VLLM_HOST_IP=127.0.0.1",
                "GLOO_SOCKET_IFNAME=lo",
                "VLLM_CPU_OMP_THREADS_BIND=nobind",
                "HF_HUB_OFFLINE=1",
            )
        )
        with self.log.open("a") as log:
            self.process = subprocess.Popen(
                [python, "-m", "vllm.entrypoints.openai.api_server", *options.split()],
                env=os.environ | variables,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        eventually(self.cards, 600, 1)

    def cards(self):
        assert self.process.poll() is None, self.log.read_text()[-3000:]
        with contextlib.suppress(OSError), urllib.request.urlopen(f"{self.url}/v1/models") as reply:
            return json.load(reply)["data"]

    def kill(self):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()
