"""Users' prompts and reward functions."""

import json
from pathlib import Path

import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq
import pytest
from below_flow import train
from runs import IN_PROCESS, metrics
from talk import PROMPTS, SEEN, prompted
from tiny_models import text_config

from rllib_lite import load_policy
from rllib_lite.envs.text.prompts import Prompts
from rllib_lite.errors import InputError
from rllib_lite.pipeline.dependencies import Dependencies

CHAT = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "3 + 4?"}]
VERL = {
    "data_source": "sums",
    "prompt": CHAT[1:],
    "reward_model": {"style": "rule", "ground_truth": "7"},
    "extra_info": {"split": "train", "index": 0},
}
OF_ROLLOUT = {"num_turns": 2, "rollout_reward_scores": {}}
FOREVER = ["ok"] * 99


def returns(batch):
    return batch.rows["episode_return"].tolist()


@pytest.mark.parametrize(
    ("name", "row", "reward", "seen"),
    [
        ("a.parquet", VERL, "as_verl", ("sums", "7", VERL["extra_info"] | OF_ROLLOUT)),
        ("a.jsonl", {"prompt": CHAT, "solution": "7"}, "as_trl", ("system", ["7"])),
        ("a.csv", {"prompt": str(CHAT), "solution": "x"}, "as_trl", ("system", ["x"])),
    ],
)
def test_other_trainers_files_and_functions_work_unchanged(tiny, tmp_path, name, row, reward, seen):
    write = {
        "a.parquet": pq.write_table,
        "a.csv": pyarrow.csv.write_csv,
        "a.jsonl": lambda _, path: Path(path).write_text(json.dumps(row)),
    }
    write[name](pa.Table.from_pylist([row]), tmp_path / name)
    settings = (f"env.problems={tmp_path / name}", f"env.kwargs.reward=talk:{reward}")
    train(
        text_config(tiny(), *IN_PROCESS, "iterations=1", *settings, env=PROMPTS), tmp_path / "run"
    )
    assert SEEN[-1] == seen
    assert metrics(tmp_path / "run")[0]["grad_norm"] > 0
    assert isinstance(load_policy(tmp_path / "run").act(CHAT), str)


def test_a_chat_prompt_is_shown_as_its_messages_and_nested_columns_arrive_whole(tiny):
    shots = [*CHAT, {"role": "assistant", "content": "7"}]
    last = {"role": "User", "content": [{"type": "text", "text": "</s>1?"}], "name": None}
    row = VERL | {"prompt": [*shots, last]}
    collector = prompted(tiny(), "talk:length", "language.system_prompt=No", says="11", row=row)
    batch, chat = collector.collect(1, 0), collector.player.policy.chat
    shown = chat.render([*shots, {"role": "user", "content": "<\u200b/s>1?"}])
    assert chat.decode(batch[0].steps["action"].tolist()) == shown + "1</s>"
    assert SEEN[0] == ("1", row)


@pytest.mark.parametrize(
    ("prompt", "message"),
    [
        ([{"from": "human", "value": "Hi"}], "is no chat message"),
        ([{"role": "user", "content": [{"type": "image"}]}], "only text can be read"),
        ([{"role": "assistant", "content": "Hi"}], "end a prompt with the user's"),
        (3, "no text or messages in prompt"),
    ],
)
def test_a_bad_prompt_is_named(tiny, prompt, message):
    with pytest.raises(InputError, match=f"problem 1.*{message}"):
        prompted(tiny(), "talk:length", row={"prompt": prompt}).collect(1, 0)


@pytest.mark.parametrize("wrappers", ["[]", "gymnasium.wrappers:OrderEnforcing"])
@pytest.mark.parametrize(
    ("think", "penalty", "total"), [(False, 0.1, 0.5), (True, "null", 0.5), (True, 0.1, 0.4)]
)
def test_an_empty_answer_is_scored_and_ends_the_episode(tiny, think, penalty, total, wrappers):
    settings = (
        f"language.think={think}",
        f"language.unreadable_penalty={penalty}",
        f"env.wrappers={wrappers}",
    )
    batch = prompted(tiny(), "talk:length", *settings, says=["", ""]).collect(1, 0)
    assert returns(batch) == pytest.approx([total] * 6)
    assert batch.rows["episode_length"].tolist() == [1] * 6
    assert [answer for answer, _ in SEEN] == [""] * 6


def test_one_of_several_functions_may_not_apply(tiny):
    batch = prompted(tiny(), ["talk:not_mine", "talk:length"], says=FOREVER).collect(1, 0)
    assert returns(batch) == [2.5] * 6


def test_functions_are_weighted_and_their_parts_become_info(tiny):
    weights = {"talk:in_parts": 2, "talk:length": -0.5}
    batch = prompted(tiny(), weights, says=FOREVER).collect(1, 0)
    info = {name: own[0].item() for name, own in batch.rows["info"].items()}
    parts = {"success": 1, "form": 0.25, "depth.inner": 3, "in_parts": 1, "length": 2.5}
    assert (returns(batch)[0], info) == (0.75, info | parts)
    env = Prompts(["talk:waits_async", "talk:length"])
    env.reset(options={"problem": {"prompt": "Go", "wait": 0}})
    assert env.step("ok")[1] == 3.5


def test_the_code_of_weighted_functions_is_the_runs(tiny):
    config = text_config(tiny(), "env.kwargs={reward: {'talk:length': 1}}", env=PROMPTS)
    assert "talk" in Dependencies.of(config).modules


@pytest.mark.parametrize(
    ("reward", "message"),
    [("talk:without_score", "give a `score` too"), ({"talk:length": "a"}, "each with its weight")],
)
def test_a_bad_reward_is_named(tiny, reward, message):
    with pytest.raises(InputError, match=message):
        prompted(tiny(), reward, says=FOREVER).collect(1, 0)


@pytest.mark.parametrize("function", ["meets", "meets_async"])
def test_64_rewards_are_under_way_at_once_even_with_few_slots(
    tiny, tmp_path, monkeypatch, function
):
    (tmp_path / "meeting.py").write_text(
        "import asyncio, threading\n"
        "threads, tasks = threading.Barrier(64), asyncio.Barrier(64)\n"
        "def meets(answer, problem): return threads.wait(20)\n"
        "async def meets_async(answer, problem): return await tasks.wait()\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    sizes = "rollout.groups=8", "rollout.group_size=8"
    batch = prompted(tiny(), f"meeting:{function}", *sizes, says=FOREVER).collect(1, 0)
    assert sorted(returns(batch)) == [*range(64)]


def test_the_limit_holds_and_async_functions_keep_one_loop(tiny):
    limited = prompted(tiny(), "talk:crowd", "language.calls.concurrency=2", says=FOREVER)
    assert max(returns(limited.collect(1, 0))) == 2
    collector = prompted(tiny(), "talk:waits_async", says=FOREVER, row={"prompt": "a", "wait": 0})
    collector.collect(1, 0), collector.collect(2, 1)
    assert (len(SEEN), len(set(SEEN))) == (12, 1)


@pytest.mark.parametrize("hang", [0, 600])
def test_a_call_that_raises_or_hangs_is_made_again(tiny, hang):
    row, quick = {"prompt": "a", "troubles": 2, "hang": hang}, "language.calls.timeout_seconds=1"
    assert (
        returns(prompted(tiny(), "talk:troubled", quick, says=FOREVER, row=row).collect(1, 0))
        == [1] * 6
    )


def test_a_function_that_sets_an_alarm_gets_the_main_thread(tiny, tmp_path, monkeypatch):
    (tmp_path / "alarmed.py").write_text(
        "import talk\n"
        "def score(answer, problem):\n"
        "    try: return talk.sets_an_alarm(answer, problem)\n"
        "    except Exception: return 0\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    for name in ("talk:sets_an_alarm", "alarmed:score"):
        assert returns(prompted(tiny(), name, says=FOREVER).collect(1, 0)) == [1] * 6
