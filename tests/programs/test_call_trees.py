"""What a program's episode trains on, for any tree of calls. No process or server takes part."""

import json
import random
from collections import Counter

import pytest
import transformers
from agent_programs import TOOL, user
from program_runs import Scripted
from talk import template
from templates import chat_setup_with, tokenizer_with

from rllib_lite.language.programs.answering import CallAnswerer
from rllib_lite.language.programs.api.chat import ChatRequest

OWN_CALLS = template("<call>{{ c | tojson }}</call>")
THINKING = (
    "{% for m in messages %}<s>{{ m.role }}\n"
    "{% if m.reasoning_content and loop.last %}<think>{{ m.reasoning_content }}</think>{% endif %}"
    "{{ m.content }}<EOS>\n{% endfor %}{% if add_generation_prompt %}<s>assistant\n{% endif %}"
)


class Model:
    """Answers requests as the endpoint would, and remembers each token with its context."""

    def __init__(self, chat_setup):
        self.chat = chat_setup.chat
        self.answerer = CallAnswerer(chat_setup, episode_id=0, noise_key=1)
        self.sequences = self.answerer.record.sequences
        self.sampled = Counter()

    def ask(self, say, **body):
        """The prompt's tokens, and each choice's message with its tokens."""
        request = ChatRequest(body, "any")
        prompt = self.answerer.prompt_for(request.call)
        engine = Scripted(self.chat, lambda _: say() if callable(say) else say)
        answers = engine.generate(self.answerer.requests(prompt))
        for answer in answers:
            whole = (*prompt.tokens, *answer.tokens)
            self.sampled.update(whole[: end + 1] for end in range(len(prompt.tokens), len(whole)))
        choices = request.response(self.answerer.complete(prompt, answers))["choices"]
        pairs = zip(choices, answers, strict=True)
        return prompt.tokens, [(choice["message"], answer.tokens) for choice, answer in pairs]

    def trained(self):
        """Each token that carries loss, with all that stands before it."""
        return Counter(
            tuple(sequence.tokens[: position + 1])
            for sequence in self.sequences
            for position, is_sampled in enumerate(sequence.sampled)
            if is_sampled
        )


@pytest.fixture(scope="module", params=["plain calls", "own calls", "rewriting"])
def chat_setup(request, tiny):
    folder = tiny("rewriting" if request.param == "rewriting" else "llama")
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    if request.param == "own calls":
        tokenizer.chat_template = OWN_CALLS
    return chat_setup_with(tokenizer)


def random_answer(rng, has_own_calls):
    """Its letters are sampled one by one, where the tokenizer would merge them."""
    word = "".join(rng.choices("then ", k=rng.randrange(6))) + str(rng.randrange(10**6))
    if rng.random() < 0.6:
        return rng.choice(["", " "]) + word
    if has_own_calls:
        return f'<call>{{"name":"f", "arguments":{{"x":"{word}","y":1.0}}}}</call>'
    return f"CALL f(x='{word}', y=1.0)"


def as_a_client_returns(message):
    """The answer with its arguments serialised anew, other ids, and a result for each call."""
    calls = []
    results = []
    for call in message.get("tool_calls", ()):
        x = json.loads(call["function"]["arguments"])["x"]
        function = {"arguments": json.dumps({"y": 1, "x": x}, indent=1), "name": "f"}
        calls.append({"id": f"own{len(calls)}", "function": function})
        results.append({"role": "tool", "tool_call_id": calls[-1]["id"], "content": "then"})
    content = (message["content"] or "").strip()
    return [
        {"role": "assistant", "content": content, "tool_calls": calls, "refusal": None},
        *results,
    ]


def test_each_sampled_token_is_trained_once_in_the_context_that_it_was_sampled_in(chat_setup):
    has_own_calls = "<call>" in chat_setup.chat.source
    keeps_answers = "..." not in chat_setup.chat.source
    seen = Counter()
    for seed in range(25):
        rng = random.Random(seed)
        model = Model(chat_setup)
        branches = []  # Each is a conversation, and the tokens that a call on it must begin with.
        for _ in range(rng.randint(1, 10)):
            step = rng.choice(["continue", "continue", "edit", "begin"]) if branches else "begin"
            messages, stored = ([], ()) if step == "begin" else rng.choice(branches)
            if step == "edit":
                messages, stored = [user("summary"), *messages[1:]], ()
            if not messages or messages[-1]["role"] != "tool" or rng.random() < 0.3:
                messages = [*messages, user(rng.choice(["the", "then"]))]
            fields = rng.choice([{}, {}, {"n": 3}, {"max_tokens": 4}, {"stop": "en"}])
            prompt, choices = model.ask(
                lambda rng=rng: random_answer(rng, has_own_calls),
                messages=messages,
                tools=[TOOL],
                **fields,
            )
            if keeps_answers and stored:
                assert prompt[: len(stored)] == stored, seed
                seen["continued"] += 1
            for message, tokens in choices:
                seen["calls"] += "tool_calls" in message
                # Short answers may repeat, and then either one's tokens may be continued.
                is_whole = tokens[-1] == chat_setup.chat.end
                stored = (*prompt, *tokens) if is_whole else ()
                branches.append(([*messages, *as_a_client_returns(message)], stored))
        assert model.trained() == model.sampled, seed
    assert seen["calls"] > 20
    assert seen["continued"] > 20 or not keeps_answers


def test_one_conversation_is_one_sequence_with_the_templates_text(tiny):
    tokenizer = transformers.AutoTokenizer.from_pretrained(tiny())
    model = Model(chat_setup_with(tokenizer))
    messages = []
    for fields in ({}, {"max_tokens": 3}, {}):
        messages.append(user("then"))
        _, [(message, _)] = model.ask("then", messages=messages, **fields)
        messages.append(message)
    (sequence,) = model.sequences
    assert sequence.text + "\n" == tokenizer.apply_chat_template(messages, tokenize=False)
    assert tuple(sequence.tokens) != model.chat.encode(sequence.text)


def test_a_stop_text_is_trained_but_no_later_call_sees_it(tiny):
    model = Model(chat_setup_with(transformers.AutoTokenizer.from_pretrained(tiny())))
    _, [(message, _)] = model.ask("then STOP now", messages=[user("Go")], stop="STOP")
    model.ask("Yes", messages=[user("Go"), message, user("On")])
    opening = "<s>user\nGo</s>\n<s>assistant\nthen "
    texts = [sequence.text for sequence in model.sequences]
    assert texts == [f"{opening}STOP", f"{opening}</s>\n<s>user\nOn</s>\n<s>assistant\nYes</s>"]
    assert model.trained() == model.sampled


def test_empty_thoughts_that_the_template_drops_are_not_shown_again():
    model = Model(chat_setup_with(tokenizer_with(THINKING)))
    _, [(message, _)] = model.ask("<think>\n</think>Yes", messages=[user("Go")])
    model.ask("No", messages=[user("Go"), message, user("On")])
    assert ["<think>" in sequence.text for sequence in model.sequences] == [True, False]
    assert model.trained() == model.sampled


def test_thoughts_that_the_template_drops_begin_a_new_sequence():
    model = Model(chat_setup_with(tokenizer_with(THINKING)))
    _, [(message, _)] = model.ask("<think>Hm</think>Yes", messages=[user("Go")])
    assert message == {"role": "assistant", "content": "Yes", "reasoning_content": "Hm"}
    model.ask("No", messages=[user("Go"), {"role": "assistant", "content": "Yes"}, user("On")])
    assert ["Hm" in sequence.text for sequence in model.sequences] == [True, False]
    assert model.trained() == model.sampled
