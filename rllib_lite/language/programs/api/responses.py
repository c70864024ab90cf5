"""The part of OpenAI's Responses API that the OpenAI Agents SDK uses by default.

That is text, function tools and streaming. Nothing is stored, so each request carries its whole
conversation.
"""

import json
import time
from collections.abc import Iterator
from typing import Any, Literal

import pydantic

from rllib_lite.envs.text.messages import Message
from rllib_lite.language.programs.api import reading
from rllib_lite.language.programs.api.exchange import Completion, ModelCall, Refusal

_ROLES = ("system", "developer", "user", "assistant")
Item = dict[str, Any]
"""An entry of a request's `input` or a response's `output`: a message, a call, or the like."""


class _Fields(reading.CommonFields):
    input: str | list[Item]
    instructions: str | None = None
    include: list[Literal["reasoning.encrypted_content"]] | None = None
    """Clients ask for that to send thoughts back. The run keeps them by itself."""
    max_output_tokens: pydantic.PositiveInt | None = None
    reasoning: dict[str, Any] | None = None
    text: dict[str, Any] | None = None


class ResponsesRequest:
    """A request to /v1/responses, from its JSON `body`. `model` is the run's model."""

    def __init__(self, body: object, model: str) -> None:
        fields = reading.validated(_Fields, body)
        text = fields.text or {}
        if text.get("format") not in (None, {"type": "text"}):
            raise reading.unsupported("text.format", text["format"])
        functions = reading.functions_among(fields.tools)
        self.call = ModelCall(
            messages=_conversation(fields),
            tools=[function.for_template() for function in functions],
            strict_tools=frozenset(function.name for function in functions if function.strict),
            most_tool_calls=fields.most_tool_calls(),
            max_tokens=fields.max_output_tokens,
            sampling=reading.given_values(
                temperature=fields.temperature,
                top_p=fields.top_p,
                reasoning=fields.reasoning,
                verbosity=text.get("verbosity"),
            ),
        )
        self.is_streamed = bool(fields.stream)
        self._fields = fields
        self._model = model

    def response(self, completion: Completion) -> dict[str, Any]:
        """The body that answers the request, if it is not streamed."""
        (choice,) = completion.choices
        # The Agents SDK raises on an incomplete response. So a limit that the program has not set,
        # such as `language.max_new_tokens`, marks only the message as incomplete.
        is_incomplete = choice.is_cut and choice.token_count == self.call.max_tokens
        message_status = "incomplete" if choice.is_cut else "completed"
        return {
            "id": f"resp_{completion.id}",
            "object": "response",
            "created_at": int(time.time()),
            "model": self._model,
            "status": "incomplete" if is_incomplete else "completed",
            "error": None,
            "incomplete_details": {"reason": "max_output_tokens"} if is_incomplete else None,
            "instructions": self._fields.instructions,
            "output": _output(choice.message, completion.id, message_status),
            "parallel_tool_calls": self._fields.parallel_tool_calls is not False,
            "tool_choice": self._fields.tool_choice or "auto",
            "tools": self._fields.tools or [],
            "usage": _usage(completion),
        }

    def events(self, completion: Completion) -> Iterator[str]:
        """The server-sent events that answer the request, if it is streamed."""
        response = self.response(completion)
        begun: Item = response | {"status": "in_progress", "output": [], "usage": None}
        events = [("created", {"response": begun}), ("in_progress", {"response": begun})]
        for index, item in enumerate(response["output"]):
            events += _events_of(item, index)
        events.append((response["status"], {"response": response}))
        for number, (name, fields) in enumerate(events):
            event = {"type": f"response.{name}", "sequence_number": number} | fields
            yield f"event: response.{name}\ndata: {json.dumps(event)}\n\n"


def _conversation(fields: _Fields) -> list[Message]:
    """The request's items as chat messages. The items of one answer become one message."""
    items = fields.input
    if isinstance(items, str):
        items = [{"role": "user", "content": items}]
    if not items:
        raise Refusal("The input is empty.", "input")
    messages = [reading.text_message("system", fields.instructions)] if fields.instructions else []
    for item in items:
        kind = item.get("type", "message")
        if kind == "message" and item.get("role") in _ROLES:
            messages.append(reading.text_message(item["role"], item.get("content")))
        elif kind == "function_call":
            if not messages or messages[-1]["role"] != "assistant":
                messages.append(reading.text_message("assistant", ""))
            call = reading.tool_call(item.get("call_id"), item.get("name"), item.get("arguments"))
            messages[-1].setdefault("tool_calls", []).append(call)
        elif kind == "function_call_output":
            reading.add_tool_result(messages, item.get("call_id"), item.get("output"))
        elif kind != "reasoning":  # The run has kept the thoughts of its own answers.
            raise reading.unsupported("input.type", kind)
    return messages


def _output(message: Message, completion_id: str, status: str) -> list[Item]:
    """An answer as items: its thoughts, its text, and each of its calls."""
    items: list[Item] = []
    if "reasoning_content" in message:
        thoughts = [{"type": "reasoning_text", "text": message["reasoning_content"]}]
        items.append(
            {"type": "reasoning", "id": f"rs_{completion_id}", "summary": [], "content": thoughts}
        )
    if message["content"] or "tool_calls" not in message:
        part = {"type": "output_text", "text": message["content"], "annotations": []}
        header = {"type": "message", "id": f"msg_{completion_id}", "status": status}
        items.append(header | {"role": "assistant", "content": [part]})
    for call in message.get("tool_calls", ()):
        items.append(
            {
                "type": "function_call",
                "id": f"fc_{call['id']}",
                "status": "completed",
                "call_id": call["id"],
                "name": call["function"]["name"],
                "arguments": json.dumps(call["function"]["arguments"], ensure_ascii=False),
            }
        )
    return items


def _events_of(item: Item, index: int) -> list[tuple[str, dict[str, Any]]]:
    """The name and the fields of each event that streams the output's item at `index`."""
    place = {"output_index": index, "item_id": item["id"]}
    begun = item
    pieces: list[tuple[str, dict[str, Any]]] = []
    if item["type"] == "message":
        (part,) = item["content"]
        place["content_index"] = 0
        begun = item | {"content": [], "status": "in_progress"}
        pieces = [
            ("content_part.added", place | {"part": part | {"text": ""}}),
            ("output_text.delta", place | {"delta": part["text"], "logprobs": []}),
            ("output_text.done", place | {"text": part["text"], "logprobs": []}),
            ("content_part.done", place | {"part": part}),
        ]
    elif item["type"] == "function_call":
        begun = item | {"arguments": "", "status": "in_progress"}
        whole = {"name": item["name"], "arguments": item["arguments"]}
        pieces = [
            ("function_call_arguments.delta", place | {"delta": item["arguments"]}),
            ("function_call_arguments.done", place | whole),
        ]
    return [
        ("output_item.added", {"output_index": index, "item": begun}),
        *pieces,
        ("output_item.done", {"output_index": index, "item": item}),
    ]


def _usage(completion: Completion) -> dict[str, Any]:
    return {
        "input_tokens": completion.prompt_tokens,
        "input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0},
        "output_tokens": completion.answer_tokens,
        "output_tokens_details": {"reasoning_tokens": 0},
        "total_tokens": completion.prompt_tokens + completion.answer_tokens,
    }
