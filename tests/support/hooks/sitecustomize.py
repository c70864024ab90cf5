"""On the import path of a run under test: kills it at the write that the file $BOUNDARY names.

The file holds a pattern for a path, "before" or "after", and the id of the flow's process.
With no id, only the process that writes is killed, and only once.
"""

import contextlib
import fnmatch
import json
import os
import signal
import sys

ORDER = os.environ.get("BOUNDARY")
reached = []


def kill_at_boundary(event, arguments):
    if event not in ("os.rename", "open", "os.rmdir") or arguments[0] == ORDER:
        return
    if not reached and os.access(ORDER, os.F_OK):
        if event == "open" and not arguments[2] & os.O_APPEND:
            return
        with contextlib.suppress(FileNotFoundError), open(ORDER) as file:  # noqa: PTH123
            pattern, when, flow = json.load(file)
            if fnmatch.fnmatch(str(arguments[event == "os.rename"]), pattern):
                reached.append(flow or os.getpid())
                if not flow:
                    os.unlink(ORDER)  # noqa: PTH108
                if when == "after":  # At the next file that this process opens.
                    return
    for pid in (*reached, os.getpid()) if reached else ():
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)


if ORDER:
    sys.addaudithook(kill_at_boundary)
