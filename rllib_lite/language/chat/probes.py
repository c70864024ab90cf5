"""Trial messages with telltale words, for finding out how a chat template works.

The other modules of this package render these messages, and look where each word ends up.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from rllib_lite.envs.text.messages import Message

QUESTION = "probe_question"
THOUGHT = "probe_thought"
ANSWER = "probe_answer"
TOOL = "probe_tool"
DESCRIPTION = "probe_description"
RESULT = "probe_result"
ARGUMENTS = {"key_one": "value_one", "key_two": "value_two"}
LAST_VALUE = ARGUMENTS["key_two"]

USER: Message = {"role": "user", "content": QUESTION}
PLAIN_ANSWER: Message = {"role": "assistant", "content": ANSWER}
THOUGHT_AND_ANSWER: Message = PLAIN_ANSWER | {"reasoning_content": THOUGHT}
SCHEMAS = [
    {
        "type": "function",
        "function": {
            "name": TOOL,
            "description": DESCRIPTION,
            "parameters": {
                "type": "object",
                "properties": {key: {"type": "string", "description": ""} for key in ARGUMENTS},
                "required": list(ARGUMENTS),
            },
        },
    }
]


def call_id(position: int) -> str:
    """An id for the call at `position`: nine letters and digits, as some templates insist."""
    return f"call{position:05}"


def calling(calls: Sequence[tuple[str, Mapping[str, Any]]]) -> Message:
    """An assistant's message that only calls tools. Each call is a name and its arguments."""
    tool_calls = []
    for position, (name, arguments) in enumerate(calls):
        function = {"name": name, "arguments": arguments}
        tool_calls.append({"type": "function", "id": call_id(position), "function": function})
    return {"role": "assistant", "content": "", "tool_calls": tool_calls}


CALL = calling([(TOOL, ARGUMENTS)])
THOUGHT_AND_CALL: Message = CALL | {"reasoning_content": THOUGHT}
TOOL_RESULT: Message = {"role": "tool", "name": TOOL, "tool_call_id": call_id(0), "content": RESULT}
