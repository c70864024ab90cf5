"""A hyperparameter search in words and in tables.

The functions take what `jobs/tuning/results.py` returns, for a search that may be unfinished.
"""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from rllib_lite.errors import counted
from rllib_lite.jobs.sweeps import label_of
from rllib_lite.reports.headlines import Headline
from rllib_lite.reports.labels import without_sections

Search = Mapping[str, Any]
Table = tuple[Sequence[str], list[Sequence[object]]]
"""A header and its rows."""
SEARCH_SCORES_NOTE = (
    "These scores are from one seed, and the best were partly lucky. They only choose what is "
    "confirmed. A stopped trial has its score at that iteration."
)
_TAGS = {
    "better": "beats your own",
    "worse": "your own is better",
    "unclear": "unclear vs your own",
}


def space_text(space: Mapping[str, str]) -> str:
    """The space on one line."""
    return ", ".join(f"{key}={values}" for key, values in space.items())


def trial_name(number: int, values: Mapping[str, Any]) -> str:
    """The Run Name of a trial, such as "trial 3 learning_rate=0.001"."""
    return f"trial {number} {without_sections(label_of(values))}"


def trial_outcome(search: Search, trial: Mapping[str, Any]) -> str:
    """How `trial` has ended, such as "stopped at iteration 10 with return 21"."""
    outcome = trial["status"]
    if outcome == "stopped":
        outcome += f" at iteration {trial['iteration']:,}"
    if trial["score"] is not None:
        return f"{outcome} with {search['metric']} {trial['score']:.5g}"
    return f"{outcome}: {trial['reason']}" if trial["reason"] else outcome


def trial_news(search: Search, number: int) -> str:
    """A line on how trial `number` has ended, and on the best so far."""
    outcome = trial_outcome(search, search["trials"][number]).removesuffix(".")
    return f"Trial {number} {outcome}. {_best_so_far(search)}".strip()


def _best_so_far(search: Search) -> str:
    if search["leading_trial"] is None:
        return ""
    trial = search["trials"][search["leading_trial"]]
    return f"Best so far, not confirmed: trial {trial['number']}, {trial['score']:.5g}."


def trials_line(search: Search) -> str:
    """How many trials there were, and how they ended."""
    statuses = [trial["status"] for trial in search["trials"]]
    words = {"finished": "finished", "stopped": "stopped early", "failed": "failed"}
    counts = [f"{statuses.count(each):,} {words[each]}" for each in words if each in statuses]
    line = f"{len(statuses):,}, of which {', '.join(counts) or 'none has ended'}"
    if search["why_fewer_trials"]:
        line += f". There are no more, since {search['why_fewer_trials']}"
    return line


def result_sentence(search: Search) -> str:
    """What the confirmation has shown, and which settings best.yaml therefore has."""
    confirmed = search["confirmed"]
    winner = confirmed["winner"]
    users_own = confirmed["own"]
    seeds = counted(len(users_own["runs"]), "fresh seed")
    if not winner:
        sentence = (
            f"No trial but your own settings has a score. On {seeds}, their {search['metric']} is "
            f"{_score(users_own['score'])}."
        )
        if len(search["trials"]) > 1:
            sentence += f" Trial 1 {trial_outcome(search, search['trials'][1])}"
        return sentence
    relations = {
        "better": "is better than",
        "worse": "is worse than",
        "unclear": "cannot be told from",
    }
    sentence = (
        f"On {seeds}, trial {winner['trial']} {relations[confirmed['result']]} your own settings: "
        f"{search['metric']} {_score(winner['score'])} against {_score(users_own['score'])}"
    )
    if confirmed["difference_interval"]:
        low, high = confirmed["difference_interval"]
        sentence += f", a difference of {low:.3g} to {high:.3g} (95% interval)"
    sentences = [f"{sentence}."]
    unscored = [run for run in winner["runs"] + users_own["runs"] if run["score"] is None]
    if unscored:
        reason = unscored[0]["reason"].removesuffix(".")
        sentences.append(f"Of these runs, {len(unscored)} gave no score. The first: {reason}.")
    if not confirmed["fresh_episodes"]:
        sentences.append("With under 20 held-out cases, these are the same that the search saw.")
    if search["best"]["trial"] == 0:
        sentences.append("So best.yaml has your own settings.")
    return " ".join(sentences)


def _score(score: float | None) -> str:
    return "none" if score is None else f"{score:.5g}"


def headline(search: Search) -> Headline:
    """The result of a search that has come to its end."""
    best = search["best"]
    tags = [_TAGS[search["confirmed"]["result"]]]
    if best["score"] is not None:
        tags.insert(0, f"{search['metric']} {best['score']:.5g}")
    return Headline(result_sentence(search), tuple(tags))


def unfinished_headline(search: Search, planned: int, state: str, advice: str) -> Headline:
    """How far a search has come. `state` opens the sentence, as "Interrupted" does."""
    ended = sum(trial["status"] != "running" for trial in search["trials"])
    sentences = [f"{state}, with {ended:,} of {counted(planned, 'trial')} done."]
    sentences += [_best_so_far(search), advice]
    return Headline(" ".join(filter(None, sentences)), (f"{ended:,} of {planned:,} done",))


def confirmation_table(search: Search) -> Table:
    """The scores on fresh seeds: of the two that are compared, and then of the finalists."""
    confirmed = search["confirmed"]
    roles = [("winner", confirmed["winner"]), ("your own", confirmed["own"])]
    roles += [("finalist", finalist) for finalist in confirmed["finalists"]]
    rows: list[Sequence[object]] = []
    for role, retrained in roles:
        if retrained:
            seeds = ", ".join(str(run["seed"]) for run in retrained["runs"])
            scores = ", ".join(_score(run["score"]) for run in retrained["runs"])
            rows.append((role, retrained["trial"], _score(retrained["score"]), seeds, scores))
    return ("role", "trial", f"mean {search['metric']}", "seeds", "each seed"), rows


def trials_table(search: Search) -> Table:
    """A row for each trial, with its values and how it ended."""
    keys = [label.partition("=")[0] for label in _short_labels(search["space"])]
    rows: list[Sequence[object]] = []
    for trial in search["trials"]:
        values = [json.dumps(value, ensure_ascii=False) for value in trial["settings"].values()]
        rows.append((trial["number"] or "0, your own", *values, trial_outcome(search, trial)))
    return ("trial", *keys, "in the search"), rows


def _short_labels(space: Mapping[str, str]) -> list[str]:
    return without_sections(" ".join(f"{key}=" for key in space)).split()
