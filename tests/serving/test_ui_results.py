"""`make ui`: the result of a run, as the list of runs, the ranking and its page show it."""

import re
import shlex
import subprocess
import sys

import httpx
import pytest
from runs import cli, eventually

from rllib_lite.storage.history import History

pytestmark = pytest.mark.slow
QUICK = ("iterations=2", "evaluation.final_episodes=10")
HOSTILE = "**x** | <img src=x onerror=alert(1)> [a](b) `c`"


def completed(served, flow_run):
    state = served.api.ended(flow_run, 400)
    assert state["type"] == "COMPLETED", state["message"]
    served.wait_until_idle()
    return flow_run


def score_in(run_dir):
    return f"return {History.of(run_dir).summary()['eval_return']:.5g}"


def run_dir_of(served, flow_run):
    return served.api.flow_run(flow_run)["labels"]["rllib-lite.run-dir"]


def test_the_home_page_of_a_newcomer_leads_to_the_form(ui):
    ui.look("empty ranking")
    ui.page.locator("main").last.get_by_role("link", name="Deployments").click()
    ui.page.get_by_role("link", name="train", exact=True).first.wait_for()


def test_two_submits_with_no_name_each_show_and_evaluate_to_their_own_score(served, ui):
    flow_runs = [
        completed(served, ui.submit(None, "", f"iterations={iterations}")) for iterations in (3, 60)
    ]
    names = [served.api.flow_run(flow_run)["name"] for flow_run in flow_runs]
    assert names == ["cartpole-ppo-seed-0", "cartpole-ppo-seed-0-2"]
    scores = [score_in(run_dir_of(served, flow_run)) for flow_run in flow_runs]
    assert scores[0] != scores[1]

    for flow_run, name, score in zip(flow_runs, names, scores, strict=True):
        assert score in ui.entry_in_list(flow_run)
        assert score in served.api.log_lines(flow_run)[-1]["message"]
        evaluation = completed(served, ui.submit(None, name, deployment="evaluate"))
        assert score in ui.entry_in_list(evaluation)
        assert score in served.api.log_lines(evaluation)[-1]["message"]
    assert "beats random" in ui.entry_in_list(flow_runs[1])

    log = served.api.logs(flow_runs[1])
    assert not re.search("Finished in state|Cache key", log)
    assert re.search(
        "Checking the form.*Training cartpole-ppo on CartPole-v1.*iteration 1/", log, re.S
    )


def test_a_finished_run_that_is_submitted_again_says_that_nothing_was_trained(served, ui):
    first, again = (completed(served, ui.submit(None, "team/alice", *QUICK)) for _ in range(2))
    assert "nothing trained" not in ui.entry_in_list(first)
    assert "nothing trained" in ui.entry_in_list(again)
    assert re.search("Nothing was trained.*raise `iterations`", ui.cards(again)["summary"])

    evaluation = completed(served, ui.submit(None, "", deployment="evaluate"))
    assert "Score of team/alice" in ui.cards(evaluation)["evaluation"]
    assert "runs/team/alice/evaluations" in ui.artifact(evaluation, "evaluation")


def test_a_tick_says_whether_it_promoted_and_whose_each_score_is(served, ui):
    for _ in range(2):
        tick = completed(served, ui.submit("cartpole-ppo", "job", *QUICK, deployment="retrain"))
    assert re.search("tick 2 (promoted|rejected)", ui.entry_in_list(tick))
    assert re.match("Tick 2 (promoted|rejected)", served.api.log_lines(tick)[-1]["message"])
    text = ui.artifact(tick, "summary")
    assert re.search(r"candidate\s+return .*champion\s+return .*same 10 unseen", text, re.S)
    champion = re.search(r"The champion, from tick (\d)", text)[1]
    assert f"export {served.folder}/runs/job/champions/00000{champion} policy.onnx" in text
    assert "Score of the champion from tick 1" in ui.cards(tick)["evaluation"]
    assert re.search(r"policy of\s+the champion from tick 1", ui.artifact(tick, "evaluation"))


def test_a_sweep_shows_its_winner_its_curves_and_its_report(served, ui):
    grid = "grid", "algorithm.learning_rate=[0.003, 0.000001]"
    fields = {"parallel": "2"}
    rows = grid, "iterations=12", "evaluation.final_episodes=10"
    sweep = completed(served, ui.submit(None, "rates", *rows, deployment="sweep", fields=fields))
    assert "learning_rate=0.003" in ui.entry_in_list(sweep)
    ui.look("list of runs")
    assert "Best on CartPole-v1" in served.api.log_lines(sweep)[-1]["message"]
    names = {member["name"] for member in served.api.subflows(sweep)}
    assert {f"learning_rate=0.003 seed={seed}" for seed in range(3)} < names

    cards = ui.cards(sweep)  # It fails if two have one key.
    assert (set(cards), "100%" in cards["progress"]) == (
        {"progress", "summary", "learning-curve"},
        True,
    )
    ui.artifact(sweep, "learning-curve")
    ui.page.wait_for_function("document.querySelector('img[alt^=Learning]')?.naturalWidth > 0")
    text = ui.artifact(sweep, "summary")
    assert re.search(r"1\s+learning_rate=0.003.*2\s+learning_rate=1e-06", text, re.S)

    address = ui.page.get_by_role("link", name="Open the whole report").get_attribute("href")
    ui.page.goto(served.api.address + address)
    ui.page.frame_locator("iframe").get_by_text("6 runs, 2 settings").wait_for()
    ui.look("report")

    evaluation = completed(served, ui.submit(None, "", deployment="evaluate"))
    assert re.search(
        r"Score of rates/learning_rate-\S+-seed-2-", ui.cards(evaluation)["evaluation"]
    )


def test_without_the_password_no_report_and_no_ranking_can_be_read(served, browser):
    query = {"path": str(served.folder / "runs/rates/report.html")}
    viewer = httpx.URL(f"{served.api.address}/rllib-lite/report", params=query)
    content = viewer.copy_with(path="/rllib-lite/report/content")
    assert "What differs" in httpx.get(content, auth=served.api.http.auth).text
    assert httpx.get(content).status_code == httpx.get(content, auth=("a", "b")).status_code == 401

    stranger = browser.new_page()
    stranger.goto(str(viewer))
    stranger.get_by_text("A report needs the password.").wait_for()
    stranger.goto(served.api.address)
    stranger.locator("input[type=password]").wait_for()
    assert "CartPole" not in stranger.content()
    stranger.close()


def test_the_best_policy_of_many_runs_is_one_click_from_the_home_page(served, ui, tmp_path):
    grid = ["algorithm.learning_rate=[0.003, 0.0003, 0.00003]"]
    overrides = ["env.id=Acrobot-v1", "iterations=30", "evaluation.final_episodes=10"]
    completed(served, served.api.start("sweep", grid=grid, overrides=overrides, name="acrobot"))
    journals = served.folder.glob("runs/**/journal.jsonl")
    runs = [History.of(path.parent) for path in journals if "champions" not in path.parts]
    assert len(runs) == 20
    cartpoles = [run for run in runs if run.config.env.id == "CartPole-v1"]
    best_score = max(run.summary()["eval_return"] for run in cartpoles)

    page = ui.page
    page.goto(served.api.address)
    table = page.get_by_role("heading", name="CartPole-v1").locator("xpath=following::table[1]")
    best_row = table.get_by_role("row").nth(1)
    assert f"{best_score:.5g}" in best_row.inner_text()
    assert re.search(r"\d\d:\d\d UTC.*\(\S+ to \S+\).*beats random", best_row.inner_text(), re.S)
    ui.look("ranking")
    ui.picture("ui-ranking")
    ranking_address = page.url.partition("?")[0]
    page.goto(best_row.get_by_role("link", name="policy").evaluate("link => link.href"))

    page.get_by_text("To export it").first.wait_for()
    policy_file, command, python = page.locator("pre").all_inner_texts()
    arguments = shlex.split(command)[1:]
    assert History.of(arguments[1]).summary()["eval_return"] == best_score
    assert (tmp_path / policy_file.strip()).is_file()
    assert cli(*arguments, cwd=tmp_path).returncode == 0
    assert (tmp_path / "policy.onnx").is_file()
    subprocess.run([sys.executable, "-c", f"{python}\npolicy.act([0, 0, 0, 0])"], check=True)
    link = page.get_by_role("link", name="All runs, ranked")
    assert link.evaluate("link => link.href") == ranking_address


def test_a_tie_is_called_a_tie(served, ui):
    rows = ("grid", "algorithm.epochs=[1, 2]"), "env.id=toy_envs:Counter", *QUICK
    sweep = completed(served, ui.submit(None, "ties", *rows, deployment="sweep"))
    assert "tie of 2 settings" in ui.entry_in_list(sweep)
    text = ui.artifact(sweep, "summary")
    assert ("A tie on toy_envs:Counter" in text, text.count("1 (tie)")) == (True, 2)


def test_markdown_and_html_stay_text(served, ui):
    rows = "env.id=toy_envs:Noted", f"env.kwargs.note='{HOSTILE}'", *QUICK
    completed(served, served.api.start("train", overrides=[rows[0], *QUICK]))
    flow_run = completed(served, ui.submit(None, "hostile", *rows, fields={"Run Name": HOSTILE}))
    assert HOSTILE in ui.entry_in_list(flow_run)
    ui.artifact(flow_run, "summary")
    ui.page.goto(served.api.address)
    row = ui.page.get_by_role("row").filter(has_text="onerror")
    assert row.get_by_role("link").first.inner_text() == HOSTILE
    assert row.inner_text().count("`c`") == 2  # In the name, and in the setting that differs.
    assert (row.get_by_role("cell").count(), row.locator("img, code").count()) == (3, 0)

    grid = "grid", f"env.kwargs.note=['{HOSTILE}', '<b>bold</b>']"
    rows = grid, "env.id=toy_envs:Noted", *QUICK
    sweep = completed(served, ui.submit(None, "hostile-sweep", *rows, deployment="sweep"))
    assert "<b>bold</b>" in ui.cards(sweep)["summary"]
    assert HOSTILE in ui.artifact(sweep, "summary")
    assert ui.page.locator("main").last.locator("img, b").count() == 0


def test_a_deleted_flow_run_leaves_the_ranking(served, ui):
    link = ui.page.get_by_role("link", name="cartpole-ppo-seed-0-2")
    flow_run = link.get_attribute("href").rpartition("/")[2]
    ui.page.goto(link.evaluate("link => link.href"))
    ui.page.get_by_role("tab", name="Artifacts").wait_for()
    ui.choose(flow_run, "Delete")

    def ranking():
        only = {"key": {"any_": ["rllib-lite-ranking"]}}
        return served.api.post("/artifacts/filter", artifacts=only)[0]["data"]

    eventually(lambda: flow_run not in ranking(), 20, 0.5)
    assert "CartPole" in ranking()


def test_a_search_shows_its_best_so_far_and_then_its_confirmed_result(served, ui):
    space = "space", "algorithm.learning_rate=log(1e-3, 3e-3)"
    rows = space, "algorithm.learning_rate=1e-8", "iterations=12", "evaluation.final_episodes=10"
    search = ui.submit(None, "search", *rows, deployment="tune", fields={"trials": "3"})
    eventually(lambda: "finished with return" in str(served.api.artifacts(search)), 200, 1)
    assert "Best so far, not confirmed: trial" in ui.cards(search)["summary"]
    completed(served, search)
    assert "beats your own" in ui.entry_in_list(search)
    cards = ui.cards(search)
    assert (set(cards), "100%" in cards["progress"]) == ({"progress", "summary", "trials"}, True)
    assert "is better than your own settings" in cards["summary"]
    ui.artifact(search, "trials")
    text = ui.artifact(search, "summary")
    assert re.search(r"rllib-lite train \S+/search/best.yaml.*rllib-lite export", text, re.S)

    address = ui.page.get_by_role("link", name="Open the whole report").get_attribute("href")
    ui.page.goto(served.api.address + address)
    ui.page.frame_locator("iframe").get_by_text("Hyperparameter search").wait_for()
    ui.look("report of a search")
