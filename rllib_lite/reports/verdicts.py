"""A verdict as one sentence, and a diagnosis as advice."""

from collections.abc import Mapping, Sequence
from typing import Any

from rllib_lite.storage.records import Cause, Compared

NAMES = {"baseline": "the baseline", "start": "the first weights", "random": "random actions"}
"""What a person calls each reference, in the order in which a verdict names them."""
REFERENCE_LINES: dict[str, dict[str, Any]] = {
    "baseline": {"color": "C2", "linestyle": "--"},
    "start": {"color": "0.4", "linestyle": "-."},
    "random": {"color": "0.4", "linestyle": ":"},
}
"""How each is drawn on a curve."""


def verdict_sentence(compared_with: Mapping[str, Compared], figure: str = "return") -> str | None:
    """Such as "Better than the baseline by 152 (95% interval 131 to 173)." """
    present = [name for name in NAMES if name in compared_with]
    if not present:
        return None
    if all(one["difference_interval"] is None for one in compared_with.values()):
        others = _listed([NAMES[name] for name in present], "or")
        return f"Too few episodes to tell whether it is better than {others}."
    sentence = _listed([_clause(NAMES[name], compared_with[name]) for name in present], "and")
    if figure != "return":
        sentence = f"in {figure}, {sentence}"
    return f"{sentence[0].upper()}{sentence[1:]}."


def _clause(other: str, compared: Compared) -> str:
    interval = compared["difference_interval"]
    if interval is None:
        return f"compared with {other} on too few episodes to tell"
    if not any(interval):
        return f"the same as {other} in every episode"
    if compared["result"] == "unclear":
        low, high = map(short_number, interval)
        return f"not clearly different from {other} (95% interval {low} to {high})"
    least, most = sorted(map(abs, interval))
    return (
        f"{compared['result']} than {other} by {short_number((least + most) / 2)} "
        f"(95% interval {short_number(least)} to {short_number(most)})"
    )


def short_number(value: float) -> str:
    return f"{value:,.0f}" if 100 <= abs(value) < 1e12 else f"{value:.3g}"


def _listed(parts: Sequence[str], conjunction: str) -> str:
    if len(parts) == 1:
        return parts[0]
    comma = "," if len(parts) > 2 else ""
    return f"{', '.join(parts[:-1])}{comma} {conjunction} {parts[-1]}"


def advice(diagnosis: Sequence[Cause]) -> str:
    """Each cause, with the setting to try."""
    return " ".join(
        f"{cause['text']} Try {cause['setting']}." if cause["setting"] else cause["text"]
        for cause in diagnosis
    )
