"""The package's exceptions, and the functions that word their messages.

An `Error`'s message is meant for the user as it stands, so commands print no traceback for it.
"""

import contextlib
import difflib
import json
import re
import traceback
from collections.abc import Iterable, Iterator

from rllib_lite.errors.redaction import redacted

# The modules that call the user's code. Their frames are cut from the top of its traceback.
_CALLERS = (
    "rllib_lite.",
    "importlib",
    "gymnasium.core",
    "gymnasium.wrappers",
    "gymnasium.envs.registration",
    "torch.nn.modules.module",
)
# Control characters other than tab and newline, and the marks that change the direction of text.
_STEERS_A_TERMINAL = re.compile("[\0-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")

FAILURES = (Exception, SystemExit)
"""What to catch round a user's code. Its `sys.exit(0)` must not end a run as a success."""


class Error(Exception):
    """Base of every error that the package raises on purpose."""

    retryable = True
    """Whether a stage that raised this error is worth trying again."""

    def __init__(self, *args: object) -> None:
        # Secrets are masked now, since the process that shows the error may not know them.
        masked = [redacted(arg) if isinstance(arg, str) else arg for arg in args]
        super().__init__(*masked)

    def __str__(self) -> str:
        return harmless(super().__str__())


class InputError(Error, ValueError):
    """The config, an argument or a user's file is wrong. Exit status 2."""

    retryable = False


class BusyError(InputError):
    """Another process owns the folder."""


class StartingWeightsError(InputError):
    """The weights that a new run is to start from do not suit it."""

    def __init__(self, reason: str) -> None:
        super().__init__(reason)
        self.reason = redacted(reason)

    @classmethod
    def of_setting(cls, key: str, there: object, here: object) -> "StartingWeightsError":
        """The error for a setting that is `there` in the weights' run, and `here` in this one."""
        values = f"{json.dumps(there)} there and {json.dumps(here)} here"
        return cls(f"{key} is {values}. Keep that run's value")

    def __str__(self) -> str:
        return f"the weights of --from do not fit this run: {harmless(self.reason)}"


class RunError(Error, RuntimeError):
    """The run could not go on. Exit status 1."""


class EnvError(RunError):
    """The user's environment raised, or returned NaN or infinity."""


class ClusterError(RunError):
    """A worker, a node or the cluster died, froze or did not start."""


class CapacityError(ClusterError):
    """The cluster has no room for what was asked."""


class NonFiniteError(RunError):
    """An update produced NaN or infinity, as it would again on a retry."""

    retryable = False


class DiskFullError(RunError):
    """There is no room to write to the run directory."""

    retryable = False


class StoreError(RunError):
    """An object store did not answer, or refused a request."""

    retryable = False


class LeaseLostError(RunError):
    """Another process has taken a run in an object store over."""

    retryable = False


class DamagedFileError(RunError):
    """A file differs from its recorded digest. The flow remakes it instead of retrying."""

    retryable = False


def harmless(text: str) -> str:
    """`text` with control characters spelled out, so that a user's data cannot steer a terminal."""
    return _STEERS_A_TERMINAL.sub(lambda match: ascii(match[0])[1:-1], text)


def counted(number: int, noun: str) -> str:
    """A number with its noun, such as "1 run" or "1,200 runs"."""
    ending = "" if number == 1 else "s"
    return f"{number:,} {noun}{ending}"


def nearest_names(word: str, names: Iterable[str], most: int) -> list[str]:
    """Up to `most` of `names` that are near to `word` in any letter case, the nearest first."""
    by_lower_case = {name.lower(): name for name in names}
    matches = difflib.get_close_matches(word.lower(), by_lower_case, n=most)
    return [by_lower_case[match] for match in matches]


def did_you_mean(word: str, known: Iterable[str]) -> str:
    """A sentence naming the entry of `known` nearest to `word`, or nothing if none is near."""
    nearest = nearest_names(word, known, most=1)
    return f" Did you mean {nearest[0]}?" if nearest else ""


def own_traceback(error: BaseException) -> str:
    """The traceback of an error in the user's code, without the frames that led into it."""
    frames = error.__traceback__
    while frames and frames.tb_frame.f_globals.get("__name__", "").startswith(_CALLERS):
        frames = frames.tb_next
    lines = traceback.format_exception(type(error), error, frames)
    return redacted("".join(lines).rstrip())


@contextlib.contextmanager
def redacting_errors() -> Iterator[None]:
    """Let no exception out whose traceback shows a secret, since Prefect and Ray store those."""
    try:
        yield
    except Exception as error:
        whole_traceback = "".join(traceback.format_exception(error))
        if redacted(whole_traceback) == whole_traceback:
            raise
        if isinstance(error, Error):  # Its own message is masked, but not that of its cause.
            raise error from None
        raise RunError(whole_traceback.rstrip()) from None


def in_brief(error: object) -> str:
    """The first and the last line of a message, without the traceback between them."""
    lines = str(error).strip().splitlines() or [repr(error)]
    if len(lines) == 1:
        return redacted(lines[0])
    return redacted(f"{lines[0]} {lines[-1]}")
