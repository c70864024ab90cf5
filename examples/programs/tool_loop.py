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
# Made once, since a new client spends 30 ms on reading the certificates of this machine.
CLIENT = OpenAI(api_key="given in each episode")


def solve(problem, llm):
    client = CLIENT.with_options(base_url=llm.base_url, api_key=llm.api_key)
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
    return "I do not know."


def result_of(call):
    try:
        return str(FUNCTIONS[call.function.name](**json.loads(call.function.arguments)))
    except (LookupError, TypeError) as error:
        return f"Error: {error}"


def grade(answer, problem):
    """The reward of lookup-llm, in which an answer that is no number costs more than a wrong one.

    A call that cannot be parsed arrives as the answer. If it cost no more than calling the wrong
    tool, the entropy bonus would wear the form of a call away.
    """
    if not answer.rstrip(".").isdigit():
        return -0.1
    return float(is_right(answer, problem))
