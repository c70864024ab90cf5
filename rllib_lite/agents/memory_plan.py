"""`MemoryPlan`: what a large model is estimated to take on each GPU, as `--dry-run` reports it."""

from typing import TypedDict

GIB = 2**30


class Card(TypedDict):
    """GPUs that all have the same work. Without GPUs, it stands for the machine's memory."""

    role: str
    """Who works on each of them, such as "a learner and a collector"."""
    count: int
    parts: dict[str, int]
    """The bytes on each, by a description of what takes them."""


class MemoryPlan(TypedDict):
    """The estimate for a whole run."""

    cards: list[Card]
    capacity: int
    """The bytes that one GPU has, or that the machine has if the run is on its CPU."""
    fits: bool
    changes: list[str]
    """If it does not fit, settings with which it would, as KEY=VALUE. Empty if none were found."""


def fullest(plan: MemoryPlan) -> dict[str, int]:
    """The parts of the card that has the most to hold."""
    return max((card["parts"] for card in plan["cards"]), key=lambda parts: sum(parts.values()))


def plan_lines(plan: MemoryPlan, device: str) -> list[str]:
    """The plan in words, for a run whose `learner.device` is `device`."""
    lines = []
    for card in plan["cards"]:
        count = card["count"]
        if device == "cpu":
            where = f"Each of {count} processes" if count > 1 else "A process"
        else:
            where = f"Each of {count} GPUs" if count > 1 else "One GPU"
        total = sum(card["parts"].values()) / GIB
        lines.append(f"{where} with {card['role']} takes at most about {total:.1f} GiB:")
        lines += [f"  {size / GIB:.1f} for {what}" for what, size in card["parts"].items()]

    capacity = f"{plan['capacity'] / GIB:.0f} GiB"
    if device == "cpu":
        room = f"this machine's {capacity}"
    else:
        count = sum(card["count"] for card in plan["cards"])
        room = f"{count} GPUs" if count > 1 else "one GPU"
        room += f" of {capacity} (learner.gpu_gib)"
    if plan["fits"]:
        return [*lines, f"That fits {room}"]
    lines.append(f"That does NOT fit {room}")
    if plan["changes"]:
        return [*lines, f"It would fit with {' '.join(plan['changes'])}"]
    return [*lines, "No settings were found with which it would. Take a smaller model"]
