"""Agent programs for `programs.py`. Each makes three calls, and waits between them."""

import random
import time
from typing import Any

from openai import OpenAI

Row = dict[str, Any]


def three_calls(problem: Row, llm: Any) -> str:
    client = OpenAI(base_url=llm.base_url, api_key=llm.api_key)
    messages: list[Any] = []
    for turn in range(3):
        if turn:
            time.sleep(random.SystemRandom().uniform(problem["least"], problem["most"]))
        messages.append({"role": "user", "content": "Name a colour."})
        completion = client.chat.completions.create(model=llm.model, messages=messages)
        messages.append(completion.choices[0].message)
    return messages[-1].content


def reward(answer: str, problem: Row) -> float:
    return len(answer)


def without_waits() -> list[Row]:
    return [{"least": 0, "most": 0}] * 8


def even_waits() -> list[Row]:
    return [{"least": 0.5, "most": 0.5}] * 8


def uneven_waits() -> list[Row]:
    return [{"least": 0, "most": 6}] * 8
