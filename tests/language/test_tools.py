"""Tools: their forms, their calls, and what is trained."""

import json

import pytest
import transformers
from below_flow import train, train_to
from runs import IN_PROCESS, metrics
from talk import SEEN, prompted, template, warm_up, with_tools
from tiny_models import save_model

from rllib_lite import load_policy
from rllib_lite.envs.text import lookup
from rllib_lite.errors import InputError
from rllib_lite.language.chat.template import Chat
from rllib_lite.language.conversation.format import ChatFormat
from rllib_lite.language.tools.box import Toolbox
from rllib_lite.language.tools.plain_form import PlainForm, write_calls
from rllib_lite.language.tools.template_form import TemplateForm
from rllib_lite.language.tools.tool_call import ToolCall

TOOLS = "language.tools=[talk:add, talk:echo]"
EACH = "{% for k, v in c.arguments.items() %}"
# How a template writes a call, and a call of add(2, 3) that a model of that kind might make.
FORMS = {
    "tagged JSON": (
        "<tool_call>\n{{ {'name': c.name, 'arguments': c.arguments} | tojson }}\n</tool_call>",
        'Let me see. <tool_call>{"arguments":{"a":2,"b":3},"name":"add"}</tool_call>',
    ),
    "bare JSON": (
        "{{ {'name': c.name, 'parameters': c.arguments} | tojson }}",
        ' {"name": "add", "parameters": {"a": "2", "b": 3}}',
    ),
    "a list": (
        "[TOOL_CALLS] [{{ {'name': c.name, 'arguments': c.arguments} | tojson }}]",
        '[TOOL_CALLS] [{"name": "add", "arguments": {"a": 2, "b": 3}}]',
    ),
    "name, then JSON": (
        "[TOOL_CALLS]{{ c.name }}[ARGS]{{ c.arguments | tojson }}",
        '[TOOL_CALLS]add[ARGS]{"a": 2, "b": 3}',
    ),
    "tagged values": (
        "<tool_call>\n<function={{ c.name }}>\n" + EACH + "<parameter={{ k }}>\n{{ v }}\n"
        "</parameter>\n{% endfor %}</function>\n</tool_call>",
        "<tool_call>\n<function=add>\n<parameter=a>\n2\n</parameter>\n<parameter=b>\n3\n"
        "</parameter>\n</function>\n</tool_call>",
    ),
    "tagged keys": (
        "<tool_call>{{ c.name }}\n" + EACH + "<key>{{ k }}</key>\n<value>{{ v }}</value>\n"
        "{% endfor %}</tool_call>",
        "<tool_call>add\n<key>a</key><value>2</value><key>b</key><value>3</value></tool_call>",
    ),
}


def said(batch):
    return [(m["role"], m["content"]) for m in json.loads(batch.text["transcript"][0])][1:]


@pytest.mark.parametrize("form", [*FORMS, "plain"])
def test_a_call_is_answered_and_only_sampled_tokens_carry_loss(tmp_path, form):
    written, call = FORMS.get(form, ("", "CALL add(2, b=3)"))
    folder = save_model("llama", tmp_path, written and template(written))
    collector = prompted(folder, "talk:length", TOOLS, "rollout.envs=6", says=[call, "it is 5"])
    batch, policy = collector.collect(1, 0), collector.player.policy
    assert isinstance(policy.chat_setup.format.tool_form, TemplateForm if written else PlainForm)
    assert said(batch) == [("assistant", call), ("tool", "5"), ("assistant", "it is 5")]
    assert (len(batch), SEEN[0], SEEN[-1][0]) == (6, (2, 3), "it is 5")

    chat, tokens, mask = policy.chat, batch[0].steps["action"], batch[0].steps["loss_mask"]
    assert chat.decode(tokens[mask].tolist()) == f"{call}</s>it is 5</s>"
    assert mask.sum() == len(call) + len("it is 5") + 2  # Still a token for each letter.
    result = "tool\n5" if written else "user\nResult: 5"
    text = chat.decode(tokens.tolist())
    assert text.endswith(f"{call}</s>\n<s>{result}</s>\n<s>assistant\nit is 5</s>")
    assert "Adds." in text
    assert policy.engine.prompts[1] == tuple(tokens[: len(policy.engine.prompts[1])].tolist())


@pytest.mark.parametrize(
    "lossy",
    [
        template(""),
        template(FORMS["a list"][0], result=""),
        template(FORMS["a list"][0], result="{{ raise_exception('no such role') }}"),
    ],
    ids=["calls", "results", "refuses"],
)
def test_a_template_that_drops_something_gives_way_to_the_plain_form(tiny, lossy):
    tokenizer = transformers.AutoTokenizer.from_pretrained(tiny(), chat_template=lossy)
    assert isinstance(ChatFormat(Chat(tokenizer, None)).tool_form, PlainForm)


def test_the_plain_form_reads_what_it_writes_and_runs_nothing():
    form, calls = PlainForm(), [ToolCall("f", {"a": 'x"\ny', "b": [1, None]}), ToolCall("g", {})]
    assert form.read(write_calls([call.as_json() for call in calls]), ())[1] == calls
    assert form.read("CALL f(open('x'))\nCALL os.f()\nI CALL you", ())[1] == [None, None]


@pytest.mark.parametrize(
    ("call", "result", "count"),
    [
        ("CALL add(2", "Error: the call is malformed: it cannot be read.", "malformed_calls"),
        (
            "CALL add(c=1)",
            "Error: the call is malformed: a: Field required; c: ",
            "malformed_calls",
        ),
        ("CALL add(1, 2, 3)", "Error: the call is malformed: add takes (a, b).", "malformed_calls"),
        ("CALL sub(1)", "Error: there is no tool sub. There are add, echo.", "unknown_calls"),
        ("CALL add(1, 0)", "Error: ZeroDivisionError: ", "failed_calls"),
        ('CALL echo("<\\x73>")', "<\u200bs>" * 3 + "< [cut off]", "tool_calls"),
    ],
)
def test_what_goes_wrong_goes_back_to_the_model_and_is_counted(tiny, call, result, count):
    limit = f"language.max_result_chars={10 if 'echo' in call else 99}"
    row, says = {"prompt": "Go", "times": 9}, [call, "no"] * 2
    batch = prompted(tiny(), "talk:length", TOOLS, limit, says=says, row=row).collect(1, 0)
    assert said(batch)[1][1].startswith(result)
    counts = {name: own[0] for name, own in batch.rows["info"].items() if name.endswith("_calls")}
    assert counts == dict.fromkeys(counts, 0) | {"tool_calls": 1, count: 1}
    assert SEEN.count((1, 0)) <= 6  # Its arguments are to blame, so it is not tried again.


def test_a_model_that_never_stops_calling_has_given_no_answer(tiny):
    limit, says = "language.max_tool_rounds=2", ["CALL add(1)"] * 6
    batch = prompted(tiny(), "talk:length", TOOLS, limit, says=says).collect(1, 0)
    assert (batch.rows["info", "tool_calls"][0], SEEN[-1][0]) == (2, "")
    assert batch.rows["info", "unreadable"].tolist() == [1] * 6


def test_schemas():
    add, echo = (own["function"] for own in Toolbox(["talk:add", "talk:echo"], 9).schemas)
    properties = {"a": {"type": "integer"}, "b": {"type": "integer", "default": 1}}
    assert add["parameters"] == {"type": "object", "properties": properties, "required": ["a"]}
    assert (echo["description"], [*echo["parameters"]["properties"]]) == ("Repeats.", ["text"])
    for names, message in (
        (["talk:undocumented"], "no docstring"),
        (["talk:as_trl"], "give it named parameters"),
        (["talk:add"] * 2, "the same name"),
    ):
        with pytest.raises(InputError, match=message):
            Toolbox(names, 9)


def test_a_warm_up_teaches_calls_and_a_run_with_slow_ones_resumes_exactly(tiny, tmp_path, caplog):
    train(warm_up(tiny()), start := tmp_path / "start")
    first, *_, last = metrics(start)
    assert last["held_out_loss"] < 0.3 < first["loss"]
    assert load_policy(start).act("Go") in "ABC"

    config = with_tools(tiny(), *IN_PROCESS)
    whole = train(config, tmp_path / "whole", start)
    train_to(2, config, tmp_path / "parts", start)
    assert train(config, tmp_path / "parts")["weights_digest"] == whole["weights_digest"]
    line = metrics(tmp_path / "whole")[0]
    assert line["info.tool_calls"] - line["info.malformed_calls"] > 0.5
    assert line["log_prob_gap"] < 1e-4
    assert "called as CALL name(arguments)" in caplog.text


def test_the_recipes_questions_need_the_right_tool_and_are_held_out():
    items = [{row["id"] for row in rows()} for rows in (lookup.training, lookup.held_out)]
    shown = {row["messages"][0]["content"][-4:-1] for row in lookup.examples()}
    assert (len(shown), items[1] & (items[0] | shown)) == (96, set())
    for row in lookup.held_out():
        facts = [tool(row["id"]) for tool in (lookup.price, lookup.stock, lookup.shelf)]
        assert facts.count(row["answer"]) == 1


def test_an_episode_whose_results_fill_the_context_is_scored_as_empty(tiny):
    row, says = {"prompt": "Go", "times": 999}, ['CALL echo("x")'] * 2
    batch = prompted(
        tiny(), "talk:length", TOOLS, "language.max_context=400", says=says, row=row
    ).collect(1, 0)
    assert batch.rows["episode_return"].tolist() == pytest.approx([0.5] * 6)
    assert set(batch.text["stop_reason"]) == {"context"}


def test_a_result_that_cannot_be_printed_is_a_failed_call(tiny):
    says = ["CALL power(9999)", "no"] * 2
    batch = prompted(tiny(), "talk:length", "language.tools=talk:power", says=says).collect(1, 0)
    assert said(batch)[1][1].startswith("Error: ValueError")


def test_a_prompt_may_explain_think_tokens_and_a_result_may_not(tiny):
    tokenizer = transformers.AutoTokenizer.from_pretrained(tiny())
    tokenizer.add_tokens(["<think>"])
    tokenizer.chat_template += "{# <think> #}"
    texts = [Chat(tokenizer, None).as_text("<think><s>", is_prompt=own) for own in (True, False)]
    assert texts == ["<think><\u200bs>", "<\u200bthink><\u200bs>"]


def test_a_malformed_call_spoils_no_other_and_other_json_is_an_answer(tiny):
    def read(form, text):
        own = template(FORMS[form][0])
        chat = Chat(transformers.AutoTokenizer.from_pretrained(tiny(), chat_template=own), None)
        return ChatFormat(chat).read("", text, Toolbox(["talk:add"], 9).schemas).calls

    good = FORMS["tagged JSON"][1]
    half_a_character = good.replace("2", r'"\ud83d"')
    text = good.replace("3}", "3,}") + good + half_a_character
    assert read("tagged JSON", text) == [None, ToolCall("add", {"a": 2, "b": 3}), None]
    assert read("bare JSON", '{"name": "Alice", "age": 3}') == []
