"""Completing the page of a training run, once its flow run has no more to do."""

from collections.abc import Callable

from rllib_lite.hosting.pages.page import Page
from rllib_lite.hosting.pages.ranking import add_entry, update_ranking
from rllib_lite.reports import artifacts
from rllib_lite.reports.headlines import Headline
from rllib_lite.reports.ranking import entry_of
from rllib_lite.storage.history import History


def complete_page(
    page: Page, history: History, headline: Headline, reword: Callable[[str], str] = str
) -> None:
    """Show how the run has ended or how far it came. The slow artifacts come last.

    `reword` is applied to the reason why the run ended, before it is shown.
    """
    summary = history.summary()
    share = summary["iteration"] / max(summary["iterations"], 1)
    page.show({"summary": artifacts.run_summary(history, headline, reword)})
    page.show({"progress": artifacts.progress_bar(share)})
    if has_finished(page, history):
        enter_in_ranking(page, history)
    page.tag(headline.tags)  # After the entry, since `serve` ranks only runs that have no tags.
    page.show(artifacts.run_details(history))


def has_finished(page: Page, history: History) -> bool:
    """Whether the run is at its end, and the flow run of `page` is the one that took it there."""
    has_ended = history.status["status"] in ("finished", "stopped")
    return has_ended and history.endings[-1].flow_run_id == str(page.flow_run_id)


def enter_in_ranking(page: Page, history: History) -> None:
    """Add a finished run to the ranking, under the flow run of `page`, if it has a score."""
    if store_entry(page, history):
        update_ranking(page.client)


def store_entry(page: Page, history: History) -> bool:
    """Like `enter_in_ranking`, but leave the table as it is. False if the run has no score."""
    run_name = page.client.read_flow_run(page.flow_run_id).name
    entry = entry_of(history, str(page.flow_run_id), run_name, str(page.artifact_ids["summary"]))
    if entry:
        add_entry(page.client, entry)
    return entry is not None
