"""The artifacts on the page of a hyperparameter search, in the Prefect UI."""

import json
import shlex

from rllib_lite.reports import artifacts, links, markdown
from rllib_lite.reports.headlines import Headline
from rllib_lite.reports.search import charts
from rllib_lite.reports.search.words import (
    SEARCH_SCORES_NOTE,
    Search,
    confirmation_table,
    trials_table,
)
from rllib_lite.storage.history import History

_MOST_ROWS = 200


def search_cards(search: Search, headline: Headline, links_report: bool = False) -> artifacts.Cards:
    """The summary, and at the end a chart. `links_report` is whether the server has the report."""
    sections = []
    if search["report"] and links_report:
        sections.append(markdown.link("Open the whole report", links.report(search["report"])))
    if search["best"]:
        sections += _best_sections(search)
    header, rows = trials_table(search)
    sections += ["### Trials", SEARCH_SCORES_NOTE, markdown.table(header, rows[-_MOST_ROWS:])]
    if len(rows) > _MOST_ROWS:
        sections.append(f"These are the last {_MOST_ROWS} of {len(rows):,}.")
    paths = {"files": search["tune_dir"], "report": search["report"]}
    sections.append(artifacts.named_values("Search", paths))
    page = {"summary": artifacts.summary_card(headline, *sections)}
    if search["best"]:
        chart = artifacts.picture("Scores", "svg+xml", charts.scores_by_setting(search))
        page["trials"] = artifacts.Card(chart, "The score of each trial against each setting.")
    return page


def _best_sections(search: Search) -> list[str]:
    best = search["best"]
    values = {key: json.dumps(value, ensure_ascii=False) for key, value in best["settings"].items()}
    sections = [
        markdown.table(("The best settings", ""), values.items()),
        "To train with them:",
        markdown.block(shlex.join(["rllib-lite", "train", best["config"]])),
        "### On fresh seeds",
        markdown.table(*confirmation_table(search)),
    ]
    if best["run_dir"]:
        sections.append("### The best confirmed run")
        sections.append(artifacts.policy_section(History.of(best["run_dir"])))
    return sections
