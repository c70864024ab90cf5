"""The report of a hyperparameter search. The confirmed result comes first, and then the trials."""

import json

from rllib_lite.reports.html.page import picture, table, tag, write_page
from rllib_lite.reports.search import charts, words
from rllib_lite.storage.places import Place


def write_search_report(search: words.Search, out: Place) -> None:
    """Write the page `out`. `search` is the result of a search that has come to its end."""
    best = search["best"]
    own_values = search["trials"][0]["settings"]
    settings = []
    for key, values in search["space"].items():
        best_value = json.dumps(best["settings"][key], ensure_ascii=False)
        own_value = json.dumps(own_values[key], ensure_ascii=False)
        settings.append((key, best_value, own_value, values))
    files = [("config", best["config"]), ("best confirmed run", best["run_dir"] or "none")]
    parts = [
        tag("h1", "Hyperparameter search"),
        tag("p", words.result_sentence(search)),
        table(("setting", "best", "your own", "range"), settings),
        tag("h2", "On fresh seeds"),
        table(*words.confirmation_table(search)),
        tag("h2", f"Trials: {words.trials_line(search)}"),
        tag("p", words.SEARCH_SCORES_NOTE),
        picture(charts.scores_by_setting(search), "The score against each setting"),
        picture(charts.trial_curves(search), "The learning curves of all trials"),
        table(*words.trials_table(search)),
        tag("h2", "Files"),
        table(("what", "where"), files),
    ]
    write_page(parts, out)
