"""What reward functions get, in the conventions of TRL, verl, verifiers and our own."""

import json

import pytest
from graders import SEEN
from talk import PROMPTS, EachSays, prompted, template
from tiny_models import save_model, text_config

from rllib_lite.envs.text import conventions
from rllib_lite.envs.text.conventions import Parameters, convention_of
from rllib_lite.errors import InputError
from rllib_lite.pipeline.checks.dry_run import dry_run

CHAT = [{"role": "user", "content": "2+2?"}]
SHORT_TIMEOUT = "language.calls.timeout_seconds=0.5"
THOUGHT = "<think>hm</think><answer>4</answer>"


def played(folder, reward, row, says, *settings):
    """One group of three, with two slots, so that it is not all played at once."""
    SEEN.clear()
    sizes = ("rollout.groups=1", "rollout.envs=2")
    collector = prompted(folder, f"graders:{reward}", *sizes, *settings, row=row)
    policy = collector.player.policy
    policy.engine = EachSays(policy.chat, says)
    return collector.collect(4, 3)


def returns(batch):
    return batch.rows["episode_return"].tolist()


@pytest.mark.parametrize("prompt", ["2+2?", CHAT])
def test_trl_gets_the_whole_group_with_thoughts_tokens_and_columns(tiny, prompt):
    row = {"prompt": prompt, "solution": "4"}
    played(tiny(), "any_trl", row, [THOUGHT] * 3, "language.think=true", "iterations=9")
    (given,) = SEEN
    said = THOUGHT if prompt == "2+2?" else [{"role": "assistant", "content": THOUGHT}]
    assert given["prompts"] == [prompt] * 3
    assert given["completions"] == [said] * 3
    assert given["solution"] == ["4"] * 3
    assert [len(ids) for ids in given["completion_ids"]] == [len(THOUGHT)] * 3
    assert (given["trainer_state"].global_step, given["trainer_state"].max_steps) == (3, 9)


@pytest.mark.parametrize("reward", ["any_trl", "ours_with_messages"])
def test_calls_and_results_are_in_the_messages(tmp_path, reward):
    form = "<c>{{ {'name': c.name, 'arguments': c.arguments} | tojson }}</c>"
    folder = save_model("llama", tmp_path, template(form))
    call = 'So <c>{"name": "add", "arguments": {"a": 2}}</c>'
    says = [call, call, "3", "3", call, "3"]
    played(folder, reward, {"prompt": CHAT}, says, "language.tools=talk:add")
    function = {"name": "add", "arguments": {"a": 2}}
    completion = [
        {
            "role": "assistant",
            "content": "So",
            "tool_calls": [{"type": "function", "function": function}],
        },
        {"role": "tool", "name": "add", "content": "3"},
        {"role": "assistant", "content": "3"},
    ]
    if reward == "any_trl":
        assert SEEN[0]["completions"] == [completion] * 3
    else:
        assert [CHAT + completion] * 3 == SEEN


def test_a_function_can_compare_the_answers_of_a_group(tiny):
    batch = played(tiny(), "shortest_in_group", {"prompt": "Go"}, ["aa", "aaa", "a"])
    assert returns(batch) == [0, 0, 1]


@pytest.mark.parametrize("wrappers", ["[]", "gymnasium.wrappers:OrderEnforcing"])
def test_tokens_are_counted_with_the_end_and_logged_figures_become_info(tiny, wrappers):
    says = ["aa", "aaa", "a"]
    batch = played(tiny(), "fewer_tokens", {"prompt": "Go"}, says, f"env.wrappers={wrappers}")
    assert returns(batch) == [-3, -4, -2]
    assert batch.rows["info", "group size"].tolist() == [3 if wrappers == "[]" else 1] * 3


def test_verl_gets_the_whole_response_and_always_a_dict(tiny):
    row = {"prompt": CHAT, "data_source": "sums", "reward_model": {"ground_truth": "4"}}
    extra_info = {"num_turns": 2, "rollout_reward_scores": {}}
    played(tiny(), "verl", row | {"extra_info": None}, [THOUGHT] * 3, "language.think=true")
    assert [("sums", THOUGHT, "4", extra_info)] * 3 == SEEN

    batch = played(tiny(), "verl_batch", row, ["a", "b", "c"])
    assert [(["sums"] * 3, ["a", "b", "c"], ["4"] * 3, [extra_info] * 3)] == SEEN
    assert batch.rows["info", "acc"].tolist() == [0.5] * 3


def test_verifiers_gets_the_column_as_its_answer(tiny):
    row = {"prompt": CHAT, "answer": "4", "info": '{"level": 1}'}
    said = [{"role": "assistant", "content": "5"}]
    played(tiny(), "verifiers", row, "555")
    assert [(CHAT, said, "4", {"level": 1}, "4")] * 3 == SEEN
    played(tiny(), "verifiers_group", row, "555")
    assert [([said] * 3, ["4"] * 3, [{"level": 1}] * 3)] == SEEN
    assert returns(played(tiny(), "equals_gold", row | {"prompt": "2+2?"}, "454")) == [1, 0, 1]


def test_our_names_may_come_in_any_order(tiny):
    played(tiny(), "ours_in_another_order", {"prompt": "Go"}, "aaa")
    assert SEEN[0] == ("a", {"prompt": "Go"})


@pytest.mark.parametrize(
    ("signature", "expected"),
    [
        ("response, row", conventions.OURS),
        ("answer, problem, prompt=None", conventions.OURS),
        ("*args, **kwargs", conventions.OURS),
        ("messages", conventions.OURS),
        ("prompt, completion", conventions.VERIFIERS),
        ("state", conventions.VERIFIERS),
        ("completion_ids, **kwargs", conventions.TRL),
        ("prompts, completions, task", conventions.TRL),
        ("solution_str, ground_truth", conventions.VERL),
        ("response, ground_truth", None),
        ("answer, info", None),
        ("answer, **kwargs", None),
        ("**kwargs", None),
        ("a, b, c", None),
    ],
)
def test_the_names_decide_the_convention(signature, expected):
    assert convention_of(Parameters.of(eval(f"lambda {signature}: 0"))) is expected


def checked(tiny, tmp_path, reward, rows):
    (tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, rows)))
    settings = (f"env.problems={tmp_path / 'a.jsonl'}", f"env.kwargs.reward={reward}")
    return dry_run(text_config(tiny(), *settings, env=PROMPTS), tmp_path / "run", None, True)


@pytest.mark.parametrize(
    ("reward", "message"),
    [
        ("graders:trl", r"takes \(\*\*kwargs\).*TRL: prompts, completions.*verl: data_source"),
        ("graders:needs_a_column", "no column solution.*The columns are prompt, gold"),
        ("graders:equals_gold", "no column answer"),
        ("graders:verifiers_group", "no column answer"),
        ("graders:verl", "no column reward_model or ground_truth"),
    ],
)
def test_a_function_that_cannot_be_served_is_refused_before_the_run(
    tiny, tmp_path, reward, message
):
    with pytest.raises(InputError, match=f"(?s){message}"):
        checked(tiny, tmp_path, reward, [{"prompt": "a", "gold": 1}])


def test_a_column_that_only_some_rows_have_is_none_in_the_others(tiny, tmp_path):
    rows = [{"prompt": "a"}, {"prompt": "b", "solution": 1}]
    assert checked(tiny, tmp_path, "graders:needs_a_column", rows)["problems"]
    assert returns(played(tiny(), "needs_a_column", rows[0], "aaa")) == [0] * 3


def test_a_list_of_the_wrong_length_is_named(tiny):
    with pytest.raises(InputError, match="given 3 completions; return a list with a reward for"):
        played(tiny(), "only_one", {"prompt": "Go"}, "aaa")


def test_trls_none_leaves_an_episode_out_and_a_group_has_time_for_each_answer(tiny):
    batch = played(tiny(), "slowly_and_not_for_x", {"prompt": "Go"}, "axa", SHORT_TIMEOUT)
    assert batch.rows["episode_return"].isnan().tolist() == [False, True, False]
    assert not any(batch.text["error"])
