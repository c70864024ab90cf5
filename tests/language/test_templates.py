"""Chat templates that think, and what is learned of an example. `make trl` tries real ones."""

import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from below_flow import train
from runs import IN_PROCESS
from templates import chat_setup_with, learned, replayed, sampled, tokenizer_with

from rllib_lite import load_config
from rllib_lite.errors import InputError

TURN = "<|turn|>{{ m.role }}\n{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>"
TURN += "{% endif %}{{ m.content }}<|end|>"
READS_THOUGHTS = "{% for m in messages %}" + TURN + "{% endfor %}"
READS_THOUGHTS += "{% if add_generation_prompt %}<|turn|>assistant\n{% endif %}"
OPENS_THOUGHTS = READS_THOUGHTS.replace("assistant\n{% endif", "assistant\n<think>{% endif")
ASKED = {"role": "user", "content": "2+2?"}


def answer(content, **more):
    return {"role": "assistant", "content": content, **more}


@pytest.mark.parametrize(
    ("template", "message", "text"),
    [
        (READS_THOUGHTS, answer("4", reasoning_content="so"), "<think>so</think>4<|end|>"),
        (READS_THOUGHTS, answer("4", thinking="so"), "<think>so</think>4<|end|>"),
        (OPENS_THOUGHTS, answer("4", reasoning_content="so"), "so</think>4<|end|>"),
        (OPENS_THOUGHTS, answer("<think>so</think>4"), "so</think>4<|end|>"),
        (OPENS_THOUGHTS, answer("4"), "</think>4<|end|>"),
    ],
    ids=["reads", "another key", "opens", "in the content", "none"],
)
def test_thoughts_are_learned_between_one_pair_of_tags(template, message, text):
    chat_setup = chat_setup_with(tokenizer_with(template))
    assert learned(chat_setup, replayed(chat_setup, [ASKED, message])) == [text]


def test_thoughts_that_the_prompt_opened_are_no_action_and_are_whole_in_later_turns():
    chat_setup = chat_setup_with(tokenizer_with(OPENS_THOUGHTS))
    dialogue, actions = sampled(chat_setup, ["so</think>4<|end|>", "cut<|end|>"], ["2+2?", "Sure?"])
    assert actions[0] == ["4"]
    assert dialogue.transcript()[1]["content"] == "<think>so</think>4"
    (sequence,) = dialogue.sequences
    assert "<think>so</think>4<|end|><|turn|>user\nSure?" in sequence.text


def test_a_legal_action_is_read_after_the_thoughts():
    chat_setup = chat_setup_with(tokenizer_with(OPENS_THOUGHTS))
    assert sampled(chat_setup, ["up?</think>Left.<|end|>"], legal=["left", "up"])[1] == [["left"]]


@pytest.mark.parametrize(
    ("think", "text"),
    [
        (False, "<think></think>left<|end|>"),
        (True, "<think>so</think><answer>left</answer><|end|>"),
    ],
)
def test_a_restricted_answer_closes_what_the_prompt_opened(think, text):
    chat_setup = chat_setup_with(tokenizer_with(OPENS_THOUGHTS), legal_only=True, think=think)
    dialogue, _ = sampled(chat_setup, ["so</think>"], legal=["left"])
    assert dialogue.sequences[0].text.endswith(f"assistant\n{text}")


def test_thoughts_may_quote_the_form_of_the_answer():
    chat_setup = chat_setup_with(tokenizer_with(OPENS_THOUGHTS), think=True)
    says = ["I must say <answer>...</answer>", " so</think><answer>4</answer>"]
    assert sampled(chat_setup, says)[1] == [["4"]]


def test_a_template_for_images_gets_the_prompt_and_one_that_drops_it_is_refused():
    in_parts = READS_THOUGHTS.replace("m.content }}", "m.content[0].text }}")
    dialogue, _ = sampled(chat_setup_with(tokenizer_with(in_parts)), ["<|end|>"], ["2+2?"])
    assert "2+2?" in dialogue.sequences[0].text
    with pytest.raises(InputError, match="chat template of the-model drops the text of a prompt"):
        chat_setup_with(tokenizer_with(READS_THOUGHTS.replace("{{ m.content }}", "")))


@pytest.mark.parametrize("mark", [{"loss_mask": 0}, {"weight": 0.0}, {"loss_mask": False}])
def test_a_masked_answer_is_only_context(mark):
    chat_setup = chat_setup_with(tokenizer_with(READS_THOUGHTS))
    no = {"role": "user", "content": "No."}
    dialogue = replayed(chat_setup, [ASKED, answer("5", **mark), no, answer("4", weight=1)])
    assert learned(chat_setup, dialogue) == ["4<|end|>"]
    assert "5<|end|>" in dialogue.sequences[0].text
    with pytest.raises(InputError, match="no answer of the assistant to learn"):
        replayed(chat_setup, [ASKED, answer("5", **mark)])
    with pytest.raises(InputError, match=r"weight is 0.5; give 1"):
        replayed(chat_setup, [ASKED, answer("5", weight=0.5)])


def cloned(folder, data):
    settings = {
        "iterations": 1,
        "offline": {"data": str(data), "holdout": 0},
        "language": {"model": str(folder)},
        "algorithm": {"type": "bc", "updates": 1, "minibatch_size": 2},
    }
    return train(load_config(settings, *IN_PROCESS), data.with_suffix(f"{data.suffix}-run"))


def test_the_nulls_of_parquet_are_not_learned_and_dropped_thoughts_are_named(
    tiny, tmp_path, caplog
):
    def row(name, **properties):
        call = {"function": {"name": name, "arguments": dict.fromkeys(properties, "a")}}
        tool = {"function": {"name": name, "parameters": {"properties": properties}}}
        return {"messages": [ASKED, answer("", tool_calls=[call], thinking="so")], "tools": [tool]}

    rows = [row("heat", room={"type": "string"}), row("dim", lamp={"enum": ["a"]})]
    (tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, rows)))
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "a.parquet")
    padded, plain = (cloned(tiny(), tmp_path / name) for name in ("a.parquet", "a.jsonl"))
    assert padded["weights_digest"] == plain["weights_digest"]
    assert "The thoughts of 2 examples are not learned" in caplog.text
