"""What the server of `serve` gives out beside Prefect's pages."""

import pytest
from starlette.applications import Starlette
from starlette.testclient import TestClient

from rllib_lite.hosting.own_pages import own_routes
from rllib_lite.jobs.outputs import REPORT_TITLE
from rllib_lite.reports import links

REPORT = f"<!doctype html>\n{REPORT_TITLE}<p>the scores</p>"


@pytest.fixture
def runs(tmp_path, monkeypatch):
    runs = tmp_path / "runs"
    (runs / "a sweep").mkdir(parents=True)
    (tmp_path / "runs-2").mkdir()
    for path in ("runs/a sweep/report.html", "outside.html", "runs-2/report.html", "runs/a.txt"):
        (tmp_path / path).write_text(REPORT)
    (runs / "notes.html").write_text("<p>the user's own</p>")
    (runs / "link.html").symlink_to(tmp_path / "outside.html")
    (runs / "up").symlink_to(tmp_path)
    (runs / "loop.html").symlink_to(runs / "loop.html")
    monkeypatch.setenv("RLLIB_LITE_RUNS_DIR", str(runs))
    return runs


def get(path, auth=("me", "secret"), page="report/content"):
    client = TestClient(Starlette(routes=own_routes("unused", "me:secret")))
    return client.get(links.report(str(path)).replace("report?", f"{page}?"), auth=auth)


def test_a_report_needs_the_password(runs):
    report = runs / "a sweep/report.html"
    assert get(report).text == REPORT
    for auth in (None, ("me", "guess"), ("me", "")):
        assert (get(report, auth).status_code, "scores" in get(report, auth).text) == (401, False)
    viewer = get(report, None, page="report").text
    assert ("scores" in viewer, "a sweep" in viewer) == (False, False)


@pytest.mark.parametrize(
    "name",
    [
        "../outside.html",
        "../runs-2/report.html",
        "link.html",
        "up/outside.html",
        "loop.html",
        "notes.html",
        "a.txt",
        "a sweep",
        "missing.html",
        "a\0.html",
    ],
)
def test_nothing_but_our_reports_inside_the_runs_folder_is_given_out(runs, name):
    answer = get(f"{runs}/{name}")
    assert (answer.status_code, "no such report" in answer.text) == (404, True)


def test_a_report_in_a_bucket_is_given_out_only_from_the_runs_folder(bucket, monkeypatch):
    from rllib_lite.storage import storage_at

    for folder in ("runs", "other"):
        storage_at(f"{bucket}/{folder}").write("report.html", REPORT.encode())
    monkeypatch.setenv("RLLIB_LITE_RUNS_DIR", f"{bucket}/runs")
    assert get(f"{bucket}/runs/report.html").text == REPORT
    assert get(f"{bucket}/other/report.html").status_code == 404
    assert get(f"{bucket}/runs/../other/report.html").status_code == 404
