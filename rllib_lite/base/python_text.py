"""Parsing text as Python, from any thread. None of the text is ever run.

Before Python 3.11.8, all calls of `ast.parse` share one counter of their depth. If the garbage
collector runs a finalizer during one, another thread may get its turn and parse too. The first call
then fails with a `SystemError` (CPython's issue 106905). So ruff allows that function only here.
"""

import ast
import contextlib
import gc
import threading
from collections.abc import Iterator

_PAUSE_LOCK = threading.Lock()


def parse_statements(source: str | bytes) -> ast.Module:
    """The syntax tree of a file's text, or of some lines of code."""
    with _garbage_collection_paused():
        return ast.parse(source)


def parse_expression(text: str) -> ast.expr:
    """The syntax tree of one expression."""
    with _garbage_collection_paused():
        return ast.parse(text, mode="eval").body


def parse_literal(text: str) -> object:
    """The value of a literal, such as a list or a dict as Python prints it."""
    with _garbage_collection_paused():
        return ast.literal_eval(text)


@contextlib.contextmanager
def _garbage_collection_paused() -> Iterator[None]:
    """Collect no garbage in the block. Threads take turns, or one would end another's pause."""
    with _PAUSE_LOCK:
        was_enabled = gc.isenabled()
        try:
            gc.disable()
            yield
        finally:
            if was_enabled:
                gc.enable()
