"""OpenAI's Chat Completions API: reading a request, and writing its response or its stream."""

import json
import time
from collections.abc import Iterator
from typing import Annotated, Any, Literal

import pydantic

from rllib_lite.envs.text.messages import Message
from rllib_lite.language.programs.api import reading
from rllib_lite.language.programs.api.exchange import Choice, Completion, ModelCall

_MOST_CHOICES = 128
_StopText = Annotated[str, pydantic.Field(min_length=1)]


class _ToolCall(pydantic.BaseModel):
    id: str | None = None
    function: dict[str, Any]


class _Message(pydantic.BaseModel):
    """Other fields are dropped, since clients send back whatever their SDK's objects hold."""

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Any = None
    name: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[_ToolCall] | None = None
    tool_call_id: str | None = None
    function_call: None = None
    audio: None = None


class _Fields(reading.CommonFields):
    messages: list[dict[str, Any]] = pydantic.Field(min_length=1)
    max_tokens: pydantic.PositiveInt | None = None
    max_completion_tokens: pydantic.PositiveInt | None = None
    n: int | None = pydantic.Field(None, ge=1, le=_MOST_CHOICES)
    stop: _StopText | list[_StopText] | None = None
    seed: int | None = None
    reasoning_effort: str | None = None
    verbosity: str | None = None


class ChatRequest:
    """A request to /v1/chat/completions, from its JSON `body`. `model` is the run's model."""

    def __init__(self, body: object, model: str) -> None:
        fields = reading.validated(_Fields, body)
        functions = reading.functions_among(fields.tools)
        stop = [fields.stop] if isinstance(fields.stop, str) else fields.stop or []
        self.call = ModelCall(
            messages=_conversation(fields.messages),
            tools=[function.for_template() for function in functions],
            strict_tools=frozenset(function.name for function in functions if function.strict),
            most_tool_calls=fields.most_tool_calls(),
            stop=tuple(stop),
            max_tokens=fields.max_completion_tokens or fields.max_tokens,
            choice_count=fields.n or 1,
            sampling=reading.given_values(
                temperature=fields.temperature,
                top_p=fields.top_p,
                seed=fields.seed,
                reasoning_effort=fields.reasoning_effort,
                verbosity=fields.verbosity,
            ),
        )
        self.is_streamed = bool(fields.stream)
        self._streams_usage = bool((fields.stream_options or {}).get("include_usage"))
        self._model = model

    def response(self, completion: Completion) -> dict[str, Any]:
        """The body that answers the request, if it is not streamed."""
        choices = []
        for index, choice in enumerate(completion.choices):
            message = _written(choice.message)
            ending = {"finish_reason": _finish_reason(choice), "logprobs": None}
            choices.append({"index": index, "message": message} | ending)
        header = self._header(completion, "chat.completion")
        return header | {"choices": choices, "usage": _usage(completion)}

    def events(self, completion: Completion) -> Iterator[str]:
        """The server-sent events that answer the request, if it is streamed."""
        header = self._header(completion, "chat.completion.chunk")

        def event(**fields: object) -> str:
            return f"data: {json.dumps(header | fields)}\n\n"

        for index, choice in enumerate(completion.choices):
            delta = _written(choice.message)
            for position, call in enumerate(delta.get("tool_calls", ())):
                call["index"] = position
            yield event(choices=[{"index": index, "delta": delta, "finish_reason": None}])
            reason = _finish_reason(choice)
            yield event(choices=[{"index": index, "delta": {}, "finish_reason": reason}])
        if self._streams_usage:
            yield event(choices=[], usage=_usage(completion))
        yield "data: [DONE]\n\n"

    def _header(self, completion: Completion, kind: str) -> dict[str, Any]:
        return {
            "id": f"chatcmpl-{completion.id}",
            "object": kind,
            "created": int(time.time()),
            "model": self._model,
        }


def _conversation(entries: list[dict[str, Any]]) -> list[Message]:
    messages: list[Message] = []
    for entry in entries:
        fields = reading.validated(_Message, entry)
        if fields.role == "tool":
            reading.add_tool_result(messages, fields.tool_call_id, fields.content)
            continue
        message = reading.text_message(fields.role, fields.content)
        message |= reading.given_values(
            name=fields.name, reasoning_content=fields.reasoning_content
        )
        for call in fields.tool_calls or ():
            name = call.function.get("name")
            arguments = call.function.get("arguments", {})
            message.setdefault("tool_calls", []).append(reading.tool_call(call.id, name, arguments))
        messages.append(message)
    return messages


def _written(message: Message) -> dict[str, Any]:
    """An answer as the API has it: with arguments as JSON text, and null for no text but calls."""
    if "tool_calls" not in message:
        return dict(message)
    calls = []
    for call in message["tool_calls"]:
        arguments = json.dumps(call["function"]["arguments"], ensure_ascii=False)
        calls.append(call | {"function": call["function"] | {"arguments": arguments}})
    return message | {"content": message["content"] or None, "tool_calls": calls}


def _finish_reason(choice: Choice) -> str:
    if choice.is_cut:
        return "length"
    return "tool_calls" if "tool_calls" in choice.message else "stop"


def _usage(completion: Completion) -> dict[str, int]:
    return {
        "prompt_tokens": completion.prompt_tokens,
        "completion_tokens": completion.answer_tokens,
        "total_tokens": completion.prompt_tokens + completion.answer_tokens,
    }
