"""A run's verdict as one sentence, and its diagnosis as advice.

A verdict compares the trained policy with references: the user's baseline, the first weights and
random actions. `pipeline/verdict` computes it.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from rllib_lite.storage.records import Cause, Compared

REFERENCE_NAMES = {
    "baseline": "the baseline",
    "start": "the first weights",
    "random": "random actions",
}
"""What a person calls each reference, in the order in which a verdict names them."""
REFERENCE_LINES: dict[str, dict[str, Any]] = {
    "baseline": {"color": "C2", "linestyle": "--"},
    "start": {"color": "0.4", "linestyle": "-."},
    "random": {"color": "0.4", "linestyle": ":"},
}
"""The style of each reference's line in a chart."""


def verdict_sentence(compared_with: Mapping[str, Compared], figure: str = "return") -> str | None:
    """A sentence such as "Better than the baseline by 152 (95% interval 131 to 173)."

    `figure` is the metric that was compared. Returns None if there was no reference.
    """
    present = [name for name in REFERENCE_NAMES if name in compared_with]
    if not present:
        return None
    if all(compared["difference_interval"] is None for compared in compared_with.values()):
        others = _listed([REFERENCE_NAMES[name] for name in present], "or")
        return f"Too few episodes to tell whether it is better than {others}."
    clauses = [_clause(REFERENCE_NAMES[name], compared_with[name]) for name in present]
    sentence = _listed(clauses, "and")
    if figure != "return":
        sentence = f"in {figure}, {sentence}"
    return f"{sentence[0].upper()}{sentence[1:]}."


def _clause(reference: str, compared: Compared) -> str:
    """How the policy did against one reference."""
    interval = compared["difference_interval"]
    if interval is None:
        return f"compared with {reference} on too few episodes to tell"
    low, high = interval
    if low == 0 and high == 0:
        return f"the same as {reference} in every episode"
    if compared["result"] == "unclear":
        return (
            f"not clearly different from {reference} "
            f"(95% interval {short_number(low)} to {short_number(high)})"
        )
    # "Better" or "worse" gives the direction, so the numbers have no sign.
    least, most = sorted([abs(low), abs(high)])
    return (
        f"{compared['result']} than {reference} by {short_number((least + most) / 2)} "
        f"(95% interval {short_number(least)} to {short_number(most)})"
    )


def short_number(value: float) -> str:
    """`value` as a whole number from 100 to a trillion, and otherwise to 3 significant digits."""
    return f"{value:,.0f}" if 100 <= abs(value) < 1e12 else f"{value:.3g}"


def _listed(parts: Sequence[str], conjunction: str) -> str:
    """Join `parts` as in "a", "a and b" or "a, b, and c"."""
    if len(parts) == 1:
        return parts[0]
    comma = "," if len(parts) > 2 else ""
    return f"{', '.join(parts[:-1])}{comma} {conjunction} {parts[-1]}"


def advice(diagnosis: Sequence[Cause]) -> str:
    """The causes in a diagnosis as sentences, each with the setting to try if it has one."""
    sentences = []
    for cause in diagnosis:
        sentences.append(cause["text"])
        if cause["setting"]:
            sentences.append(f"Try {cause['setting']}.")
    return " ".join(sentences)
