"""Real programs in real processes: what they get, how they are batched, and how they fail."""

import json
import socket

import psutil
import pytest
from below_flow import evaluate, train, train_to
from program_runs import QUICK, collected, program_config, transcripts
from runs import IN_PROCESS, metrics
from talk import warm_up
from victims import is_alive

from rllib_lite.arguments.placeholders import read_secret
from rllib_lite.data.groups import Groups
from rllib_lite.errors import InputError
from rllib_lite.jobs.transcripts import Search, find_transcripts
from rllib_lite.language.programs.notices import program_notices
from rllib_lite.storage.history import History

ONE_EACH = ("rollout.group_size=1", "rollout.groups=3")
ALONE = ("rollout.group_size=1", "rollout.groups=1", QUICK)


def test_an_async_function_gets_its_llm_and_a_group_draws_alike(tiny):
    batch, _ = collected(program_config(tiny(), "one_call_async", QUICK), say=lambda _: "Yes")
    answers = [json.loads(answer) for answer in batch.text["answer"]]
    assert {(answer["said"], answer["model"]) for answer in answers} == {("Yes", tiny().name)}
    drawn = [answer["drawn"] for answer in answers]
    assert drawn == [drawn[0]] * 3 + [drawn[3]] * 3 != [drawn[0]] * 6
    assert batch.rows["episode_return"].tolist() == [4] * 6  # The reward gets the dict itself.
    assert transcripts(batch)[0][:3] == [
        ("user", "Go"),
        ("assistant", "Yes"),
        ("stderr", "thinking"),
    ]


def test_a_command_gets_its_problem_as_data_and_never_the_real_key(tiny, tmp_path, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "sk-real")
    row = {"text": f"$(touch {tmp_path}/a); `touch {tmp_path}/b` é"}
    script = 'cat; echo "$1"; echo "$OPENAI_API_KEY $OPENAI_MODEL" >&2; echo "  "'
    batch, _ = collected(program_config(tiny(), ["sh", "-c", script, "-", "$HOME"], *ALONE), [row])
    [[(_, log), (_, answer)]] = transcripts(batch)
    assert answer == json.dumps(row, ensure_ascii=False) + "\n$HOME"
    assert log.startswith("rllib-lite-")
    assert log.endswith(f" {tiny().name}")
    assert list(tmp_path.iterdir()) == []


FAILURES = {
    "raise": 'raise ValueError(f"broken by',
    "exit": "The function called exit(0)",
    "segfault": "ended with signal 11",
    "hang": "took over 1.5 s, which is the limit of language.program.timeout_seconds",
    "flood": "gave an answer of over 8 MiB",
    "overflow": "maximum context length is 200 tokens",
    "loop": "made over 5 calls",
    "ramble": "had over 50 tokens sampled",
}


def test_a_program_that_fails_scores_below_its_group_and_leaves_no_process(
    tiny, tmp_path, monkeypatch
):
    monkeypatch.setenv("SECRET_OF_THE_TEST", "hunter2-hunter2")
    read_secret("SECRET_OF_THE_TEST")
    orders = iter(["fine", *FAILURES])
    limits = "language.program={timeout_seconds: 1.5, max_calls: 5, max_tokens: 50}"
    sizes = ("rollout.groups=1", "rollout.group_size=9", "language.max_context=200")
    config = program_config(tiny(), "misbehaves", limits, QUICK, *sizes)
    rows = [{"pids": str(tmp_path / "pids")}]
    batch, _ = collected(config, rows, lambda prompt: next(orders) if "Go" in prompt else "x" * 20)

    errors = [error for error in batch.text["error"] if error]
    for error, expected in zip(errors, FAILURES.values(), strict=True):
        assert expected in error
    returns = Groups.of(batch).per_episode(batch.sum_per_row(batch.steps["reward"]))
    assert returns.tolist() == [5] + [0] * 8
    assert transcripts(batch)[1][-1][1].endswith("ValueError: broken by ***")
    assert "maximum context length" in program_notices(batch, config.language)["refused"]

    pids = [int(pid) for pid in (tmp_path / "pids").read_text().split()]
    assert len(pids) == 27
    assert not any(psutil.pid_exists(pid) for pid in pids)
    children = filter(is_alive, psutil.Process().children())
    assert not any("launcher_main" in " ".join(child.cmdline()) for child in children)


def test_a_default_socket_timeout_of_the_users_does_not_end_a_program(tiny):
    socket.setdefaulttimeout(5)
    try:
        batch, _ = collected(program_config(tiny(), ["sh", "-c", "sleep 0.2; echo hi"], *ALONE))
    finally:
        socket.setdefaulttimeout(None)
    assert list(batch.text["answer"]) == ["hi"]


def test_what_an_import_starts_is_ended_and_a_long_error_is_kept(tiny, tmp_path, monkeypatch):
    (tmp_path / "with_server.py").write_text(
        "import subprocess\n"
        "SERVER = subprocess.Popen(['sleep', '600'], start_new_session=True)\n"
        "def solve(problem, llm):\n"
        "    raise ValueError(f'{\"x\" * 50_000} from {SERVER.pid}')\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    batch, _ = collected(program_config(tiny(), "with_server:solve", *ALONE))
    (error,) = batch.text["error"]
    _, _, server_id = transcripts(batch)[0][-1][1].rpartition("x from ")
    assert "did not return" in error
    assert not psutil.pid_exists(int(server_id))


def rounds_of(engine):
    """Each round as the sorted ids of the problems that called in it."""
    return ["".join(sorted(prompt[8] for prompt in prompts)) for prompts in engine.rounds]


@pytest.mark.parametrize(
    ("setting", "rounds"),
    [
        ("patience_seconds=10", ["abc", "abc", "abc"]),
        ("patience_seconds=0.4", ["abc", "ab", "ab", "c", "c"]),
    ],
)
def test_a_round_waits_for_every_program_unless_one_is_slow(tiny, setting, rounds):
    waits = {"a": [0, 0, 0], "b": [0, 0.05, 0], "c": [0, 1.2, 0]}
    config = program_config(tiny(), "waits", *ONE_EACH, QUICK, f"language.program.{setting}")
    rows = [{"id": name, "waits": seconds} for name, seconds in waits.items()]
    batch, engine = collected(config, rows, say=lambda _: "Yes")
    assert rounds_of(engine) == rounds
    assert batch.rows["info", "model_calls"].tolist() == [3, 3, 3]
    assert ("set aside" in program_notices(batch, config.language)) == (len(rounds) > 3)


def test_a_round_waits_if_most_programs_are_slow(tiny):
    config = program_config(tiny(), "waits", *ONE_EACH, "language.program.patience_seconds=0.4")
    rows = [{"id": name, "waits": [0 if name == "a" else 1]} for name in "abc"]
    _, engine = collected(config, rows, say=lambda _: "Yes")
    assert rounds_of(engine) == ["abc"]


def test_without_exactness_no_program_waits_for_another(tiny):
    config = program_config(tiny(), "waits", *ONE_EACH, "language.program.exact=false")
    rows = [{"id": name, "waits": [0, name == "c", 0]} for name in "abc"]
    _, engine = collected(config, rows, say=lambda _: "Yes")
    assert rounds_of(engine)[-2:] == ["c", "c"]


@pytest.mark.slow
def test_a_run_trains_on_what_it_sampled_and_resumes_on_the_same_weights(tiny, tmp_path):
    train(warm_up(tiny()), start := tmp_path / "start")
    settings = (*IN_PROCESS, "language.lora_rank=null", "iterations=2", "rollout.envs=4")
    settings += ("evaluation.final_episodes=2", "language.program.gather_seconds=0.1")
    config = program_config(tiny(), "everything", *settings, reward="agent_programs:letters")
    whole = train(config, tmp_path / "whole", start)
    for line in metrics(tmp_path / "whole"):
        assert line["log_prob_gap"] < 1e-3
        assert line["grad_norm"] > 0
        assert line["info.tool_calls"] > 0.5
        assert line["info.model_calls"] > 4

    train_to(1, config, tmp_path / "resumed", start)
    assert train(config, tmp_path / "resumed")["weights_digest"] == whole["weights_digest"]

    found = find_transcripts(
        History.of(tmp_path / "whole"), Search(text="Edited"), 1, rendered=True
    )
    assert len(found["episodes"][0]["rendered"]) >= 3
    (tmp_path / "known.jsonl").write_text('{"known": "A"}')
    with pytest.raises(InputError, match="called the model in no evaluation episode"):
        evaluate(tmp_path / "whole", problems=tmp_path / "known.jsonl")


@pytest.mark.parametrize(
    ("program", "overrides", "message"),
    [
        ("never_calls", [], "never_calls got no answer.* it gave its answer.*llm.base_url"),
        ("calls_with_an_old_key", [], "Make the client inside the function"),
        ("takes_no_llm", [], r"takes \(problem\); it must take \(problem, llm\)"),
        ("one_cal", [], "Did you mean one_call"),
        ("__main__:solve", [], "Move it into a module"),
        (["no-such-program"], [], "(?s)OPENAI_BASE_URL.*no-such-program cannot be started"),
        (["sleep", "60"], ["language.program.timeout_seconds=1"], "passed language.program.time"),
        (["true"], ["env.kwargs.command=node agent.js"], r"give a list .*\[node, agent.js\]"),
        (["true"], ["env.kwargs.function=a:b"], "exactly one of"),
        (["true"], ["env.problems=null"], "needs a data set"),
        (["true"], ["language.tools=talk:f"], "language.tools has no effect on a program"),
        (["true"], ["env.max_episode_steps=3"], "takes no steps"),
    ],
)
def test_a_program_that_cannot_be_trained_is_named_at_the_start(
    tiny, tmp_path, program, overrides, message
):
    with pytest.raises(InputError, match=message):
        train(program_config(tiny(), program, *IN_PROCESS, *overrides), tmp_path)
    assert not (tmp_path / "checkpoints").exists()


def test_a_first_call_that_is_refused_is_named_at_the_start(tiny, tmp_path):
    problems = tmp_path / "problems.jsonl"
    problems.write_text(json.dumps({"fields": {"response_format": {"type": "json_object"}}}))
    config = program_config(tiny(), "one_call", *IN_PROCESS, f"env.problems={problems}")
    with pytest.raises(InputError, match=r"its call was refused.*Ask for the format in the prompt"):
        train(config, tmp_path / "run")
