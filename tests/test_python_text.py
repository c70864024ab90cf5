"""Text is parsed as Python while other threads parse too, as when runs start side by side."""

import ast
import contextlib
import gc
import threading

import pytest

from rllib_lite.base.python_text import parse_expression, parse_literal, parse_statements
from rllib_lite.envs.text.messages import unquoted
from rllib_lite.language.tools.tool_call import ToolCall, python_calls
from rllib_lite.user_code.modules import imported_by

MANY = 2000
"""Enough nodes for the garbage collector to run while a tree is built."""


@contextlib.contextmanager
def beside_another_parser():
    """In each garbage collection, another thread parses, as it may during a finalizer."""

    def let_another_thread_parse(phase, info):
        thread = threading.Thread(target=ast.parse, args=["x"])
        thread.start()
        thread.join()

    gc.callbacks.append(let_another_thread_parse)
    try:
        yield
    finally:
        gc.callbacks.remove(let_another_thread_parse)


def test_a_users_imports_are_found_beside_another_parser(tmp_path):
    script = tmp_path / "script.py"
    script.write_text("import helper\n" * MANY)
    with beside_another_parser():
        assert imported_by(script) == ["helper"] * MANY


def test_a_cell_of_messages_is_read_beside_another_parser():
    messages = [{"role": "user", "content": "Hi"}] * MANY
    with beside_another_parser():
        assert unquoted(str(messages)) == messages


def test_a_models_calls_are_read_beside_another_parser():
    with beside_another_parser():
        assert python_calls("add(a=1)\n" * MANY) == [ToolCall("add", {"a": 1})] * MANY


def test_an_expression_is_read_beside_another_parser():
    with beside_another_parser():
        assert len(parse_expression("1," * MANY).elts) == MANY


@pytest.mark.parametrize("parse", [parse_statements, parse_expression, parse_literal])
def test_garbage_is_collected_again_after_bad_text(parse):
    with pytest.raises(SyntaxError):
        parse("(")
    assert gc.isenabled()


def test_garbage_collection_that_was_off_stays_off():
    gc.disable()
    try:
        parse_literal("1")
        assert not gc.isenabled()
    finally:
        gc.enable()
