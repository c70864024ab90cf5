"""The chat templates of real models, as the trl package ships them. `make trl` runs this."""

import importlib.util
import json
import re
from pathlib import Path

import pytest
from templates import Says, chat_setup_with, learned, replayed, sampled, tokenizer_with

from rllib_lite.language.programs.answering import CallAnswerer
from rllib_lite.language.programs.api.chat import ChatRequest
from rllib_lite.language.tools.template_form import TemplateForm

pytestmark = pytest.mark.slow

TRL = importlib.util.find_spec("trl")
FILES = sorted(Path(TRL.origin).parent.glob("chat_templates/*.jinja")) if TRL else []
TEMPLATES = {path.stem: path.read_text() for path in FILES if "_training" not in path.stem}
WITH_THEIR_OWN_CALLS = re.compile(
    r"qwen2_5(_v2|_base)?$|qwen3|llama3_[12]$|deepseekv3(?!_v3)|deepseekv4|glm|gemma4|gptoss|lfm2_2"
)
TOOLS = {"tools": ["templates:weather"]}
ARGUMENTS = {"city": "New York", "days": 3, "units": ["C"]}
RESULT = "sunny in New York for 3 days in ['C']"
QUESTION = {"role": "user", "content": "QUESTION"}
ANSWER = {"role": "assistant", "content": "ANSWER"}
CALL = {
    "role": "assistant",
    "content": "",
    "tool_calls": [
        {
            "type": "function",
            "id": "call00000",
            "function": {"name": "weather", "arguments": ARGUMENTS},
        }
    ],
}
TOOL = {"role": "tool", "name": "weather", "tool_call_id": "call00000", "content": RESULT}


@pytest.fixture(params=[True, False], ids=["control tokens", "bytes alone"])
def tokenizer(name, request):
    return tokenizer_with(TEMPLATES[name], markup_as_tokens=request.param)


each_template = pytest.mark.parametrize("name", TEMPLATES)


def thinking(message, thought):
    return message | {"reasoning_content": thought} if thought else message


def as_applied(tokenizer, messages, tools=None, prompting=False):
    """What transformers renders, given the messages in whichever shape shows the most of them."""

    def in_parts(message):
        return message | {"content": [{"type": "text", "text": message["content"]}]}

    def with_json(message):
        calls = [
            call | {"function": call["function"] | {"arguments": json.dumps(ARGUMENTS)}}
            for call in message.get("tool_calls", ())
        ]
        return message | {"tool_calls": calls} if calls else message

    for shape in (dict, in_parts, with_json):
        try:
            text = tokenizer.apply_chat_template(
                [shape(message) for message in messages],
                tools=tools,
                tokenize=False,
                add_generation_prompt=prompting,
            )
        except Exception:
            continue
        has_calls = any("tool_calls" in message for message in messages)
        before_result = text.partition("QUESTION")[2].partition("sunny")[0]
        if "QUESTION" in text and ("New York" in before_result or not has_calls):
            return undated(text)
    pytest.fail("the template takes the conversation in no shape")


def undated(text):
    return re.sub(r"\d\d \w{3} \d{4}|\d{4}-\d\d-\d\d", "DATE", text)


def is_balanced(text):
    """Whether no tag is doubled or left open. Some templates write a `</think>` alone."""
    text = text.partition("QUESTION")[2]
    tags = "".join(re.findall("</?think>", text))
    is_doubled = "<think><think>" in tags or re.search(r"</think>\s*</think>", text)
    return not is_doubled and not tags.endswith("<think>")


def test_all_templates_are_there():
    assert len(TEMPLATES) == 108


@each_template
def test_a_prompt_is_what_transformers_renders(tokenizer):
    dialogue, _ = sampled(chat_setup_with(tokenizer), ["<EOS>"])
    text = undated(dialogue.sequences[0].text)
    assert text == as_applied(tokenizer, [QUESTION], prompting=True) + "<EOS>"


@each_template
@pytest.mark.parametrize("thought", ["", "THOUGHT"])
def test_an_answer_is_learned_as_it_is_rendered_and_read_back(tokenizer, thought):
    chat_setup = chat_setup_with(tokenizer)
    messages = [QUESTION, thinking(ANSWER, thought)]
    dialogue = replayed(chat_setup, messages)
    (sequence,) = dialogue.sequences
    (said,) = learned(chat_setup, dialogue)
    text = undated(sequence.text)
    theirs = as_applied(tokenizer, messages)
    prompt = as_applied(tokenizer, [QUESTION], prompting=True)

    thought = thought if chat_setup.format.layout.keeps_thoughts else ""
    assert thought or "THOUGHT" not in theirs
    if thought in theirs if thought else theirs.startswith(prompt):
        assert theirs.startswith(text.removesuffix(chat_setup.chat.decode([chat_setup.chat.end])))
    else:  # The template's finished answer is none that the model could give to its prompt.
        assert text.startswith(prompt)
        assert thought in said
    assert "ANSWER" in said
    assert is_balanced(text)

    if text.startswith(prompt):
        again, _ = sampled(chat_setup, [said])
        message = again.messages()[-1]
        assert message | {"content": message["content"].rstrip()} == thinking(ANSWER, thought)


@each_template
def test_earlier_turns_are_shown_as_transformers_shows_them(tokenizer):
    chat_setup = chat_setup_with(tokenizer)
    first = [QUESTION, thinking(ANSWER, "THOUGHT")]
    example = replayed(chat_setup, first)
    prompt = as_applied(tokenizer, [QUESTION], prompting=True)
    if not undated(example.sequences[0].text).startswith(prompt):
        first = [QUESTION, ANSWER]  # Its prompt turns thinking off.
    (said,) = learned(chat_setup, replayed(chat_setup, first))

    dialogue, _ = sampled(chat_setup, [said, said], ["QUESTION", "AGAIN"])
    text = undated(dialogue.sequences[-1].text)
    assert is_balanced(text)
    if "THOUGHT" not in text.partition("AGAIN")[0] or chat_setup.chat.dialect.reads_reasoning:
        again = {"role": "user", "content": "AGAIN"}
        theirs = as_applied(tokenizer, [*first, again], prompting=True)
        # DeepSeek's cut the thoughts off an earlier answer, and keep the empty line after them.
        assert text.replace("\n\nANSWER", "ANSWER") == (theirs + said).replace(
            "\n\nANSWER", "ANSWER"
        )


@each_template
@pytest.mark.parametrize("think", [False, True])
def test_a_restricted_answer_closes_its_thoughts_once(tokenizer, think):
    chat_setup = chat_setup_with(tokenizer, legal_only=True, think=think)
    dialogue, actions = sampled(chat_setup, ["hm</think>"], legal=["left"])
    assert actions == [["left"]]
    assert is_balanced(dialogue.sequences[0].text)


@each_template
@pytest.mark.parametrize("thought", ["", "THOUGHT"])
def test_calls_take_the_templates_own_form_if_it_has_one(name, tokenizer, thought):
    chat_setup = chat_setup_with(tokenizer, **TOOLS)
    messages = [QUESTION, thinking(CALL, thought), TOOL, thinking(ANSWER, thought)]
    has_own_form = isinstance(chat_setup.format.tool_form, TemplateForm)
    assert has_own_form or not WITH_THEIR_OWN_CALLS.match(name)

    example = replayed(chat_setup, messages)
    call, answer = learned(chat_setup, example)
    text = undated(example.sequences[-1].text)
    assert is_balanced(text)
    assert ("CALL weather(" in call) != has_own_form

    dialogue, _ = sampled(chat_setup, [call, answer], ["QUESTION"])
    _, made, result, _ = dialogue.messages()
    assert made["tool_calls"][0]["function"] == {"name": "weather", "arguments": ARGUMENTS}
    assert result["content"] == RESULT
    if not has_own_form:
        return

    # Up to the call, and from the call to the next answer, it is the text of transformers.
    schemas = chat_setup.toolbox.schemas
    text = undated(dialogue.sequences[-1].text).replace("<EOS>", "")
    theirs = as_applied(tokenizer, messages[:3], schemas, prompting=True).replace("<EOS>", "")
    if chat_setup.format.tool_form.describes_tools:
        prompt = as_applied(tokenizer, [QUESTION], schemas, prompting=True)
        assert text.startswith(prompt.replace("<EOS>", ""))
    else:
        assert "The forecast for a city." in text
    start = re.compile("(?s).*QUESTION.*?weather")
    ours = start.sub("", text, 1).removesuffix(answer.replace("<EOS>", ""))
    assert ours == start.sub("", theirs, 1)

    # A later turn renders the call again.
    (plain,) = learned(chat_setup, replayed(chat_setup, [QUESTION, ANSWER]))
    later, _ = sampled(chat_setup, [call, answer, plain], ["QUESTION", "AGAIN"])
    assert "CALL " not in later.sequences[-1].text
    assert is_balanced(later.sequences[-1].text)


@each_template
def test_a_malformed_call_is_answered_and_later_turns_go_on(tokenizer):
    chat_setup = chat_setup_with(tokenizer, **TOOLS)
    call, answer = learned(chat_setup, replayed(chat_setup, [QUESTION, CALL, TOOL, ANSWER]))
    broken = call.partition("New")[0].replace("city", "town") + "<EOS>"
    dialogue, _ = sampled(chat_setup, [broken, answer, answer], ["QUESTION", "AGAIN"])
    assert dialogue.counts["malformed_calls"] == 1
    assert "Error: the call is malformed" in dialogue.sequences[0].text


@each_template
def test_tagged_answers_are_read_after_the_templates_own_thoughts(tokenizer):
    chat_setup = chat_setup_with(tokenizer, think=True)
    has_thoughts = chat_setup.format.layout.keeps_thoughts or chat_setup.format.layout.is_turned_off
    content = "<answer>4</answer>" if has_thoughts else "<think>so</think><answer>4</answer>"
    (said,) = learned(
        chat_setup, replayed(chat_setup, [QUESTION, thinking(ANSWER | {"content": content}, "so")])
    )
    if chat_setup.format.layout.is_turned_off:
        (said,) = learned(
            chat_setup, replayed(chat_setup, [QUESTION, ANSWER | {"content": content}])
        )
    assert sampled(chat_setup, [said.partition("</answer>")[0] + "</answer>"])[1] == [["4"]]


@each_template
@pytest.mark.parametrize("thought", ["", "THOUGHT"])
def test_a_program_is_shown_what_a_dialogue_is_shown(tokenizer, thought):
    chat_setup = chat_setup_with(tokenizer, **TOOLS)
    example = [QUESTION, thinking(CALL, thought), TOOL, thinking(ANSWER, thought)]
    call, answer = learned(chat_setup, replayed(chat_setup, example))
    (plain,) = learned(chat_setup, replayed(chat_setup, [QUESTION, ANSWER]))
    dialogue, _ = sampled(chat_setup, [call, answer, plain], ["QUESTION", "AGAIN"])

    answerer = CallAnswerer(chat_setup, episode_id=0, noise_key=None)
    engine = Says(chat_setup.chat, [call, answer, plain])
    messages = []
    for entry in (QUESTION, TOOL, {"role": "user", "content": "AGAIN"}):
        messages.append(entry)
        request = ChatRequest({"messages": messages, "tools": chat_setup.toolbox.schemas}, "any")
        prompt = answerer.prompt_for(request.call)
        completion = answerer.complete(prompt, engine.generate(answerer.requests(prompt)))
        message = request.response(completion)["choices"][0]["message"]
        for made in message.get("tool_calls", ()):
            made["id"] = TOOL["tool_call_id"]
        message.pop("reasoning_content", None)
        messages.append(message)
    assert answerer.record.sequences[-1].text == dialogue.sequences[-1].text
