"""A built-in task for tool use: questions on a warehouse's items that only tools can answer.

`price`, `stock` and `shelf` are the tools, and their docstrings are what the model reads.
`is_right` is the reward function, and the other public functions give data sets.
"""

from collections.abc import Iterator
from typing import Any

from rllib_lite.base.seeds import derive_seed

_QUESTIONS = {
    "price": ("What does {} cost?", "How much do I pay for {}?"),
    "stock": ("How many of {} are left?", "How many of {} do we have?"),
    "shelf": ("Where is {} kept?", "Where do I find {}?"),
}
_KINDS = list(_QUESTIONS)
_ITEMS = sorted(
    (f"{letter}{number}" for letter in "BCDFGHKLMNPRSTVZ" for number in range(10, 50)),
    key=lambda item: derive_seed(0, "item", item),
)
"""The items' names in a fixed shuffled order, which the three data sets divide between them."""


def price(item: str) -> int:
    """The price of an item."""
    return _fact("price", item)


def stock(item: str) -> int:
    """The number in stock."""
    return _fact("stock", item)


def shelf(item: str) -> int:
    """The shelf that it lies on."""
    return _fact("shelf", item)


def _fact(kind: str, item: str) -> int:
    """A number from 10 to 99. An item's three facts always differ, so a wrong tool never scores."""
    if item not in _ITEMS:
        raise LookupError(f"there is no item {item}")
    first = derive_seed(0, "fact", item)
    step = 1 + derive_seed(0, "step", item) % 44  # Two steps stay below 90.
    return 10 + (first + step * _KINDS.index(kind)) % 90


def is_right(answer: str, problem: dict[str, Any]) -> bool:
    """Whether `answer` is the problem's number. A full stop may follow it."""
    return answer.rstrip(".") == str(problem["answer"])


def training() -> Iterator[dict[str, Any]]:
    """The questions to train on."""
    return _questions(_ITEMS[196:])


def held_out() -> Iterator[dict[str, Any]]:
    """The questions to evaluate on, about items that occur nowhere else."""
    return _questions(_ITEMS[96:196])


def examples() -> Iterator[dict[str, Any]]:
    """Conversations that teach the form of a call, but not which tool answers which question."""
    for index, item in enumerate(_ITEMS[:96]):
        kind = _KINDS[index % 3]
        call = {"type": "function", "function": {"name": kind, "arguments": {"item": item}}}
        messages = [
            {"role": "user", "content": f"Tell me something about {item}."},
            {"role": "assistant", "tool_calls": [call]},
            {"role": "tool", "name": kind, "content": str(_fact(kind, item))},
            {"role": "assistant", "content": str(_fact(kind, item))},
        ]
        yield {"messages": messages}


def _questions(items: list[str]) -> Iterator[dict[str, Any]]:
    for index, item in enumerate(items):
        kind = _KINDS[index % 3]
        prompt = _QUESTIONS[kind][index % 2].format(item)
        yield {"id": item, "prompt": prompt, "answer": _fact(kind, item)}
