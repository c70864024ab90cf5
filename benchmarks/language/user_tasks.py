"""Two tasks as a user would bring them: a function that gives problems, and a reward."""

import itertools
import random
import re
from functools import cache
from typing import Any

_COUNT = 500
_COMPLAINTS = {
    "billing": [
        "I was charged twice for {thing}",
        "the invoice for {thing} shows the wrong amount",
        "my card was declined when I paid for {thing}",
        "I still wait for the refund on {thing}",
        "the discount on {thing} was not taken off",
        "I need a receipt for {thing}",
    ],
    "shipping": [
        "{thing} has not arrived yet",
        "the courier left {thing} at the wrong address",
        "the tracking number for {thing} does not update",
        "can you deliver {thing} on Saturday",
        "the parcel with {thing} is stuck at the depot",
        "{thing} was sent to my old flat",
    ],
    "repair": [
        "{thing} will not turn on",
        "{thing} makes a loud buzzing noise",
        "a button on {thing} is broken",
        "{thing} overheats after ten minutes",
        "the screen of {thing} flickers",
        "{thing} stopped working yesterday",
    ],
}
_THINGS = ("the oven", "my laptop", "the printer", "my phone", "the heater", "our router", "the TV")
_GREETINGS = ("Hello,", "Hi there,", "Good morning,", "Sorry to bother you, but", "Please help:")


def tickets() -> list[dict[str, str]]:
    """Generated messages to a help desk, each with the team that should get it."""
    rows = []
    for team, complaints in _COMPLAINTS.items():
        for greeting, complaint, thing in itertools.product(_GREETINGS, complaints, _THINGS):
            ticket = f"{greeting} {complaint.format(thing=thing)}."
            question = "Which team should get it: billing, shipping or repair? Answer in one word."
            rows.append({"prompt": f'A customer writes: "{ticket}"\n{question}', "team": team})
    return random.Random(0).sample(rows, _COUNT)


def names_the_team(answer: str, problem: dict[str, Any]) -> bool:
    """Whether the answer is the right team's name and no other word, as the prompt asks.

    A reward for naming the team anywhere teaches the model to write on until it has named one.
    """
    return re.findall("[a-z]+", answer.lower()) == [problem["team"]]


@cache
def _chain_sums() -> Any:
    import reasoning_gym

    sizes = {"min_terms": 2, "max_terms": 2, "min_digits": 1, "max_digits": 2}
    return reasoning_gym.create_dataset("chain_sum", size=2 * _COUNT, seed=0, **sizes)


def sums() -> list[dict[str, Any]]:
    """reasoning-gym's `chain_sum`, with two terms of up to two digits, and no question twice."""
    entries = {entry["question"]: entry for entry in _chain_sums()}
    return [{"prompt": question, "entry": entry} for question, entry in entries.items()][:_COUNT]


def sum_score(answer: str, problem: dict[str, Any]) -> float:
    """reasoning-gym's own score."""
    return _chain_sums().score_answer(answer, problem["entry"])
