"""Questions on a warehouse's items, which only its three tools can answer."""

from collections.abc import Iterator
from typing import Any

from rllib_lite.base.seeds import derive_seed

_QUESTIONS = {
    "price": ("What does {} cost?", "How much do I pay for {}?"),
    "stock": ("How many of {} are left?", "How many of {} do we have?"),
    "shelf": ("Where is {} kept?", "Where do I find {}?"),
}
_ITEMS = sorted(
    (f"{letter}{number}" for letter in "BCDFGHKLMNPRSTVZ" for number in range(10, 50)),
    key=lambda item: derive_seed(0, "item", item),
)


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
    """An item's three facts always differ."""
    if item not in _ITEMS:
        raise LookupError(f"there is no item {item}")
    step = 1 + derive_seed(0, "step", item) % 44
    return 10 + (derive_seed(0, "fact", item) + step * [*_QUESTIONS].index(kind)) % 90


def is_right(answer: str, problem: dict[str, Any]) -> bool:
    return answer.rstrip(".") == str(problem["answer"])


def training() -> Iterator[dict[str, Any]]:
    return _questions(_ITEMS[196:])


def held_out() -> Iterator[dict[str, Any]]:
    """On items that occur nowhere else."""
    return _questions(_ITEMS[96:196])


def examples() -> Iterator[dict[str, Any]]:
    """They teach the form of a call, and not which tool answers which question."""
    for at, item in enumerate(_ITEMS[:96]):
        kind = [*_QUESTIONS][at % 3]
        call = {"type": "function", "function": {"name": kind, "arguments": {"item": item}}}
        messages = [
            {"role": "user", "content": f"Tell me something about {item}."},
            {"role": "assistant", "tool_calls": [call]},
            {"role": "tool", "name": kind, "content": str(_fact(kind, item))},
            {"role": "assistant", "content": str(_fact(kind, item))},
        ]
        yield {"messages": messages}


def _questions(items: list[str]) -> Iterator[dict[str, Any]]:
    for at, item in enumerate(items):
        kind = [*_QUESTIONS][at % 3]
        prompt = _QUESTIONS[kind][at % 2].format(item)
        yield {"id": item, "prompt": prompt, "answer": _fact(kind, item)}
