"""An agent as a loop on the `openai` package. It answers questions on a warehouse with tools."""

import json

from openai import OpenAI

from rllib_lite.envs.text.lookup import is_right, price, shelf, stock

FUNCTIONS = {function.__name__: function for function in (price, stock, shelf)}
PARAMETERS = {"type": "object", "properties": {"item": {"type": "string"}}, "required": ["item"]}
TOOLS = [
    {
        "type": "function",
        "function": {"name": name, "description": function.__doc__, "parameters": PARAMETERS},
    }
    for name, function in FUNCTIONS.items()
]
MOST_ANSWERS = 2
GIVING_UP = "I do not know."


def solve(problem, llm):
    client = OpenAI(base_url=llm.base_url, api_key=llm.api_key)
    messages = [
        {"role": "system", "content": "You work in a warehouse."},
        {"role": "user", "content": problem["prompt"]},
    ]
    for _ in range(MOST_ANSWERS):
        completion = client.chat.completions.create(model=llm.model, messages=messages, tools=TOOLS)
        message = completion.choices[0].message
        if not message.tool_calls:
            return message.content.strip()
        messages.append(message)
        for call in message.tool_calls:
            messages.append({"role": "tool", "tool_call_id": call.id, "content": result_of(call)})
    return GIVING_UP


def result_of(call):
    try:
        return str(FUNCTIONS[call.function.name](**json.loads(call.function.arguments)))
    except (LookupError, TypeError) as error:
        return f"Error: {error}"


def grade(answer, problem):
    """The reward of lookup-llm, in which no answer at all costs more than a wrong one."""
    return -0.1 if answer == GIVING_UP else float(is_right(answer, problem))
