"""Reading the parts of a request that the Chat Completions and the Responses API have in common.

Whatever the endpoint cannot honour raises a `Refusal`, so that nothing is silently ignored.
"""

import bisect
import json
from collections.abc import Mapping, Sequence
from typing import Any, Literal, TypeVar

import pydantic

from rllib_lite.envs.text.messages import Message
from rllib_lite.errors.redaction import without_secrets
from rllib_lite.language.programs.api.exchange import Refusal

_TEXT_PARTS = ("text", "input_text", "output_text")
_WITHOUT_EFFECT = {
    "metadata",
    "prompt_cache_key",
    "prompt_cache_options",
    "prompt_cache_retention",
    "safety_identifier",
    "service_tier",
    "store",
    "user",
}
"""Fields for OpenAI's own accounts and caches, which change no answer."""
_NEUTRAL_VALUES: dict[str, object] = {
    "background": False,
    "frequency_penalty": 0,
    "logit_bias": {},
    "logprobs": False,
    "modalities": ["text"],
    "presence_penalty": 0,
    "response_format": {"type": "text"},
    "top_logprobs": 0,
    "truncation": "disabled",
}
"""Features that the endpoint lacks, each with the value that asks for none of it."""
_ASK_IN_THE_PROMPT = "Ask for the format in the prompt, and let the reward check it."
_WAYS_OUT = {
    "response_format": _ASK_IN_THE_PROMPT,
    "text.format": _ASK_IN_THE_PROMPT,
    "previous_response_id": "Send the whole conversation in each request.",
    "conversation": "Send the whole conversation in each request.",
    "input.type": "Send messages, function calls and their outputs whole, as with store=false.",
    "functions": "Give them as tools.",
    "tool_choice": "A call cannot be forced, so give auto or none.",
}


class Function(pydantic.BaseModel):
    """A tool, as a request describes it."""

    name: str
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None

    @pydantic.field_validator("parameters")
    @classmethod
    def _has_schemas(cls, parameters: dict[str, Any] | None) -> dict[str, Any] | None:
        properties = (parameters or {}).get("properties") or {}
        schemas = properties.values() if isinstance(properties, dict) else [None]
        if not all(isinstance(schema, dict) for schema in schemas):
            raise ValueError("each of a tool's properties needs an object as its schema")
        return parameters

    def for_template(self) -> dict[str, Any]:
        """The tool as chat templates take it."""
        parameters = self.parameters or {"type": "object", "properties": {}}
        described = {"name": self.name, "description": self.description or ""}
        return {"type": "function", "function": described | {"parameters": parameters}}


class CommonFields(pydantic.BaseModel, extra="allow"):
    """The fields that requests of both APIs have. Any model's name is accepted."""

    model: str | None = None
    stream: bool | None = None
    stream_options: dict[str, Any] | None = None
    temperature: float | None = None
    top_p: float | None = None
    tools: list[dict[str, Any]] | None = None
    tool_choice: Any = None
    parallel_tool_calls: bool | None = None

    def most_tool_calls(self) -> Literal[0, 1] | None:
        """How many tool calls an answer may make, or None if any number."""
        if self.tool_choice not in (None, "auto", "none"):
            raise unsupported("tool_choice", self.tool_choice)
        if self.tool_choice == "none":
            return 0
        return 1 if self.parallel_tool_calls is False else None


Fields = TypeVar("Fields", bound=pydantic.BaseModel)


def cleaned(value: Any) -> Any:
    """A JSON value with every text in it fit to be shown to the model, and so to be stored.

    Secrets are masked. JavaScript can cut a character in half, and no tokenizer takes the half.
    """
    if isinstance(value, str):
        return without_secrets(value.encode(errors="replace").decode())
    if isinstance(value, list):
        return [cleaned(item) for item in value]
    if isinstance(value, dict):
        return {cleaned(key): cleaned(item) for key, item in value.items()}
    return value


def validated(kind: type[Fields], value: object) -> Fields:
    """`value` as a `kind`. If that keeps unknown fields, they must ask for nothing."""
    try:
        fields = kind.model_validate(value)
    except pydantic.ValidationError as error:
        finding = error.errors()[0]
        param = str(finding["loc"][0]) if finding["loc"] else None
        raise Refusal(f"Invalid {param or 'request'}: {finding['msg']}.", param) from None
    for name, extra_value in (fields.model_extra or {}).items():
        if name not in _WITHOUT_EFFECT and extra_value not in (None, _NEUTRAL_VALUES.get(name)):
            raise unsupported(name, extra_value)
    return fields


def unsupported(param: str, value: object) -> Refusal:
    """The error for a feature that the endpoint lacks."""
    way_out = _WAYS_OUT.get(param, "Leave it out.")
    message = f"rllib-lite's endpoint does not support {param}={json.dumps(value):.80}. {way_out}"
    return Refusal(message, param, "unsupported_parameter")


def functions_among(tools: Sequence[Mapping[str, Any]] | None) -> list[Function]:
    """A request's tools. Chat Completions nest each under `function`, and Responses do not."""
    functions = []
    for tool in tools or ():
        if tool.get("type") != "function":
            raise unsupported("tools.type", tool.get("type"))
        functions.append(validated(Function, tool.get("function", tool)))
    return functions


def text_of(content: object) -> str:
    """A message's content, which is text, null, or a list of text parts."""
    if content is None or isinstance(content, str):
        return content or ""
    if not isinstance(content, list):
        raise Refusal("A message's content must be text or a list of parts.", "content")
    texts = []
    for part in content:
        kind = part.get("type") if isinstance(part, dict) else None
        if kind not in _TEXT_PARTS or not isinstance(part.get("text"), str):
            message = f"rllib-lite's endpoint reads only text, and not a part of type {kind}."
            raise Refusal(message, "content", "unsupported_value")
        texts.append(part["text"])
    return "".join(texts)


def text_message(role: str, content: object) -> Message:
    """A message of `role`. Chat templates know a developer's message as the system's."""
    return {"role": "system" if role == "developer" else role, "content": text_of(content)}


def tool_call(call_id: object, name: object, arguments: object) -> Message:
    """An entry of a message's `tool_calls`, with its JSON `arguments` parsed."""
    if isinstance(arguments, str):
        try:
            arguments = cleaned(json.loads(arguments or "{}"))
        except ValueError:
            arguments = None
    if not (isinstance(name, str) and isinstance(arguments, dict)):
        raise Refusal("A tool call needs a name, and a JSON object as its arguments.", "tool_calls")
    function = {"name": name, "arguments": arguments}
    return {"id": str(call_id or ""), "type": "function", "function": function}


def add_tool_result(messages: list[Message], call_id: object, content: object) -> None:
    """Add a tool's result to `messages`, which end with its call and perhaps with other results.

    Results are kept in the order of their calls, since many templates do not show their ids.
    """
    first_result = len(messages)
    while first_result and messages[first_result - 1]["role"] == "tool":
        first_result -= 1
    calls = messages[first_result - 1].get("tool_calls", ()) if first_result else ()
    ids = [call["id"] for call in calls]
    if str(call_id or "") not in ids:
        message = f"The tool's result for {call_id} does not follow an answer with that call."
        raise Refusal(message, "tool_call_id")
    position = ids.index(str(call_id or ""))
    result = text_message("tool", content) | {
        "name": calls[position]["function"]["name"],
        "tool_call_id": ids[position],
        "call_position": position,
    }
    bisect.insort(messages, result, lo=first_result, key=lambda other: other["call_position"])


def given_values(**values: object) -> dict[str, object]:
    """Return the keyword arguments as a dict, without those that are None."""
    return {name: value for name, value in values.items() if value is not None}
