"""Starting a program for each episode, through a small process that has imported it once.

A collector is too large to fork, and has threads. So it starts a launcher, `launcher_main.py`, from
which an episode's process is forked in a few milliseconds.
"""

import os
import pickle
import resource
import socket
from collections.abc import Mapping
from typing import Any

from rllib_lite.base.children import blocking_socket_pair, keep_from_forks, start_child
from rllib_lite.base.import_strings import look_in_working_directory
from rllib_lite.envs.text.programs import Program
from rllib_lite.errors import EnvError, InputError
from rllib_lite.language.programs.processes.process import ProgramProcess

_LEAST_IMPORT_SECONDS = 120
_MOST_OPEN_FILES = 65_536
_STANDARD_ERROR = 2


class Launcher:
    """Starts runs of `program` that call the endpoint at `base_url`, until `close`.

    Args:
        program: The function or the command.
        base_url: The endpoint's URL.
        model: The name of the endpoint's model.
        timeout_seconds: An episode's time limit. Importing the function may take as long.
    """

    def __init__(self, program: Program, base_url: str, model: str, timeout_seconds: float) -> None:
        self._program = program
        self._variables = _variables(base_url, model)
        self._to_preload: dict[str, None] = {}
        _allow_many_files()
        look_in_working_directory()
        self._process, self._control, self._lifeline = start_child(
            f"{__package__}.launcher_main",
            stdout=_STANDARD_ERROR,
            # With a fixed hash seed, sets keep their order from one run to the next.
            env={"PYTHONHASHSEED": "0", **os.environ, **self._variables},
        )
        try:
            self._import(max(timeout_seconds, _LEAST_IMPORT_SECONDS))
        except BaseException:
            self.close()
            raise

    def launch(self, problem: Mapping[str, Any], api_key: str, seed: int) -> ProgramProcess:
        """Start the program on `problem`. `seed` seeds a function's `random` and NumPy."""
        job = {
            "command": self._program.command,
            "problem": dict(problem),
            # All are set again, since the user's module may have loaded a .env file over them.
            "variables": self._variables | {"OPENAI_API_KEY": api_key},
            "seed": seed,
            "preload": list(self._to_preload),
        }
        self._to_preload = {}
        channel, keepers_channel = blocking_socket_pair()
        keep_from_forks(channel)
        answer, programs_answer = os.pipe()
        log, programs_log = os.pipe()
        sent = [keepers_channel.detach(), programs_answer, programs_log]
        process = ProgramProcess(channel, answer, log, is_function=bool(self._program.function))
        try:
            try:
                socket.send_fds(self._control, [b"."], sent)
            finally:
                for descriptor in sent:
                    os.close(descriptor)
            channel.sendall(pickle.dumps(job))
        except OSError:
            raise EnvError("the process that starts the programs was lost") from None
        return process

    def preload(self, libraries: list[str]) -> None:
        """Import `libraries` before the next launch, so that no later episode waits for them."""
        self._to_preload.update(dict.fromkeys(libraries))

    def close(self) -> None:
        """End the launcher, and every process that it or a program has started."""
        self._lifeline.close()
        self._control.close()
        self._process.wait()

    def _import(self, seconds: float) -> None:
        name = self._program.name
        self._control.settimeout(seconds)
        try:
            self._control.sendall(pickle.dumps(self._program.function))
            with self._control.makefile("rb") as replies:
                refusal = pickle.load(replies)
        except TimeoutError:
            raise InputError(
                f"importing {name} took over {seconds:g} s. Keep what runs the agent under "
                "`if __name__ == '__main__'`, or raise language.program.timeout_seconds"
            ) from None
        except (EOFError, ConnectionError):
            raise EnvError(f"the process that imports {name} ended while it did so") from None
        if refusal:
            raise InputError(refusal)


def _variables(base_url: str, model: str) -> dict[str, str]:
    """The environment variables that point OpenAI's clients at the endpoint."""
    variables = {
        "OPENAI_BASE_URL": base_url,
        "OPENAI_API_BASE": base_url,  # As LangChain and LiteLLM name it.
        # Each episode replaces it. The user's real key never reaches the program.
        "OPENAI_API_KEY": "no-episode-has-begun",
        "OPENAI_MODEL": model,
        "OPENAI_DEFAULT_MODEL": model,  # For the OpenAI Agents SDK.
        "OPENAI_AGENTS_DISABLE_TRACING": "1",  # It would send every conversation to OpenAI.
    }
    without_proxy = os.environ.get("no_proxy") or os.environ.get("NO_PROXY")
    if without_proxy != "*":
        hosts = f"{without_proxy},127.0.0.1" if without_proxy else "127.0.0.1"
        variables |= {"no_proxy": hosts, "NO_PROXY": hosts}
    return variables


def _allow_many_files() -> None:
    """An episode takes four descriptors or more, and many systems allow 1,024 by default."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, _MOST_OPEN_FILES)), hard))
