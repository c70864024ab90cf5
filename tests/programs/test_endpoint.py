"""The endpoint over real HTTP, with a scripted model and no program's process."""

import contextlib
import json
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import psutil
import pytest
from agent_programs import TOOL, send, user
from program_runs import Scripted
from runs import eventually
from templates import tokenizer_with
from tiny_models import KINDS

from rllib_lite.config.sections.language import LanguageConfig
from rllib_lite.errors.redaction import hide
from rllib_lite.language.chat.template import Chat
from rllib_lite.language.conversation.setup import ChatSetup
from rllib_lite.language.programs.answering import CallAnswerer
from rllib_lite.language.programs.api.endpoint import MOST_BODY_BYTES, Endpoint
from rllib_lite.language.programs.running import RunningProgram

GO = {"messages": [user("Go")]}
CALL = 'CALL f(x="a")'


@pytest.fixture(scope="module")
def endpoint():
    with contextlib.closing(Endpoint("the-model")) as endpoint:
        yield endpoint


@pytest.fixture(scope="module")
def chat_setup():
    tokenizer = tokenizer_with(KINDS["llama"][1].replace("</s>", "<EOS>"))
    return ChatSetup(LanguageConfig(model="any", max_new_tokens=40), Chat(tokenizer, None), 300)


class Client:
    """One episode's key, and the model that answers it."""

    def __init__(self, endpoint, chat_setup, pool):
        self.inbox = endpoint.open_inbox()
        self.llm = SimpleNamespace(base_url=endpoint.base_url, api_key=self.inbox.key)
        answerer = CallAnswerer(chat_setup, episode_id=0, noise_key=1)
        self.program = RunningProgram(None, None, self.inbox, answerer, chat_setup.config.program)
        self.counts = answerer.record.counts
        self.engine = Scripted(chat_setup.chat, None)
        self.pool = pool

    def answer_waiting(self, text):
        self.engine.say = lambda prompt: text
        self.program.deliver(iter(self.engine.generate(self.program.requests())))

    def text(self, body, says="Fine", **options):
        sent = self.pool.submit(send, self.llm, body, **options)
        while not sent.done():
            if self.inbox.waiting_count:
                self.answer_waiting(says)
            time.sleep(0.001)
        return sent.result()

    def json(self, body, says="Fine", status=200, **options):
        given_status, text = self.text(body, says, **options)
        assert given_status == status, text
        return json.loads(text)

    def choice(self, body, says):
        (choice,) = self.json(body, says)["choices"]
        return choice

    @property
    def last_prompt(self):
        return self.engine.rounds[-1][-1]


@pytest.fixture
def client(endpoint, chat_setup):
    with ThreadPoolExecutor() as pool:
        yield Client(endpoint, chat_setup, pool)


def test_it_listens_on_loopback_and_answers_only_a_live_key(endpoint, client):
    port = int(endpoint.base_url.removesuffix("/v1").rpartition(":")[2])
    listening = [c.laddr for c in psutil.Process().net_connections() if c.status == "LISTEN"]
    assert [address.ip for address in listening if address.port == port] == ["127.0.0.1"]
    assert client.json(None, path="/models")["data"][0]["id"] == "the-model"

    endpoint.close_inbox(client.inbox)
    for headers in ({}, {"Authorization": ""}, {"Authorization": "Bearer sk-other"}):
        for body, path in ((GO, "/chat/completions"), (None, "/models"), (None, "/other")):
            error = client.json(body, status=401, path=path, headers=headers)["error"]
            assert error["code"] == "invalid_api_key"


def test_a_plain_answer_with_its_usage(client):
    parts = [{"type": "text", "text": "G"}, {"type": "text", "text": "o"}]
    messages = [{"role": "developer", "content": "Be brief"}, user(parts)]
    response = client.json({"model": "gpt-4o", "messages": messages, "n": 2, "user": "u"})
    prompt = "<s>system\nBe brief<EOS>\n<s>user\nGo<EOS>\n<s>assistant\n"
    assert client.engine.rounds == [[prompt, prompt]]
    assert [choice["index"] for choice in response["choices"]] == [0, 1]
    assert response["choices"][1]["message"] == {"role": "assistant", "content": "Fine"}
    assert response["choices"][1]["finish_reason"] == "stop"
    # A token for each letter, and one for each <EOS>.
    assert response["usage"] == {"prompt_tokens": 45, "completion_tokens": 10, "total_tokens": 55}


@pytest.mark.parametrize(
    ("fields", "content", "reason", "cut_answers"),
    [
        ({"stop": "cd"}, "ab", "stop", 0),
        ({"stop": ["x", "ef"]}, "abcd", "stop", 0),
        ({"max_tokens": 3}, "abc", "length", 0),
        ({"max_completion_tokens": 2, "max_tokens": 3}, "ab", "length", 0),
        ({"max_tokens": 9999}, "abcdef" * 6 + "abcd", "length", 1),
    ],
)
def test_what_ends_an_answer(client, fields, content, reason, cut_answers):
    choice = client.choice(GO | fields, says="abcdef" * 10)
    assert (choice["message"]["content"], choice["finish_reason"]) == (content, reason)
    assert client.counts["cut_answers"] == cut_answers


def test_a_tool_call_is_structured_and_its_result_continues_the_sampled_text(client):
    says = "Hm\nCALL f( 'a' )"
    choice = client.choice(GO | {"tools": [TOOL]}, says)
    (call,) = choice["message"]["tool_calls"]
    assert (choice["finish_reason"], choice["message"]["content"]) == ("tool_calls", "Hm")
    assert call["function"] == {"name": "f", "arguments": '{"x": "a"}'}

    call["function"]["arguments"] = '{ "x":"a" }'
    result = {"role": "tool", "tool_call_id": call["id"], "content": "<EOS>"}
    client.json({"messages": [user("Go"), choice["message"], result], "tools": [TOOL]})
    assert client.last_prompt.endswith(
        f"{says}<EOS>\n<s>user\nResult: <\u200bEOS><EOS>\n<s>assistant\n"
    )
    assert (client.counts["tool_calls"], client.counts["model_calls"]) == (1, 2)


STRICT = TOOL | {"function": TOOL["function"] | {"strict": True}}


@pytest.mark.parametrize(
    ("fields", "says", "malformed"),
    [
        ({"tools": [TOOL]}, "CALL f(", 1),
        ({"tools": [TOOL]}, "CALL g()", 1),
        ({"tools": [TOOL]}, "CALL f(x=1e999)", 1),
        ({"tools": [TOOL]}, "CALL f(1, 2)", 1),
        ({"tools": [STRICT]}, "CALL f(x=1)", 1),
        ({"tools": [TOOL], "parallel_tool_calls": False}, f"{CALL}\n{CALL}", 2),
        ({"tools": [TOOL], "tool_choice": "none"}, CALL, 0),
    ],
)
def test_a_call_that_the_program_must_not_get_stays_text(client, fields, says, malformed):
    choice = client.choice(GO | fields, says)
    assert choice["message"] == {"role": "assistant", "content": says}
    assert client.counts["malformed_calls"] == malformed


def tool_with(schema, **fields):
    parameters = {"properties": {"x": schema}}
    return TOOL | {"function": {"name": "f", "parameters": parameters, **fields}}


@pytest.mark.parametrize(
    ("tool", "says", "arguments"),
    [
        (TOOL, "CALL f(x={1: (2,), 'a': 3})", '{"x": {"1": [2], "a": 3}}'),
        (tool_with({"pattern": r"\p{L}"}, strict=True), CALL, '{"x": "a"}'),
        (tool_with({"$ref": "other.json"}, strict=True), CALL, '{"x": "a"}'),
    ],
)
def test_no_odd_call_or_schema_stops_the_run(client, tool, says, arguments):
    (call,) = client.choice(GO | {"tools": [tool]}, says)["message"]["tool_calls"]
    assert call["function"]["arguments"] == arguments


def test_results_are_shown_in_the_order_of_their_calls_and_without_secrets(client):
    hide("key-of-a-tool")
    answer = client.choice(GO | {"tools": [TOOL]}, f"{CALL}\n{CALL}")["message"]
    results = [
        {"role": "tool", "tool_call_id": call["id"], "content": text}
        for call, text in zip(answer["tool_calls"], ["one", "two key-of-a-tool"], strict=True)
    ]
    client.json({"messages": [user("Go"), answer, *reversed(results)], "tools": [TOOL]})
    assert "Result: one\nResult: two ***<EOS>" in client.last_prompt


def test_a_stream_has_the_answer_its_end_and_its_usage(client):
    fields = {"tools": [STRICT], "stream": True, "stream_options": {"include_usage": True}}
    _, text = client.text(GO | fields, says=CALL)
    *events, done = [event.removeprefix("data: ") for event in text.strip().split("\n\n")]
    answer, end, usage = map(json.loads, events)
    assert answer["choices"][0]["delta"]["tool_calls"][0]["index"] == 0
    assert end["choices"][0]["finish_reason"] == "tool_calls"
    assert (usage["usage"]["completion_tokens"], done) == (len(CALL) + 1, "[DONE]")


def test_the_responses_api_continues_a_call_with_its_output(client):
    request = {"instructions": "Be brief", "tools": [{"type": "function", **STRICT["function"]}]}
    first = client.json(request | {"input": "Go"}, says=f"Hm\n{CALL}", path="/responses")
    message, call = first["output"]
    assert (message["content"][0]["text"], call["arguments"]) == ("Hm", '{"x": "a"}')

    output = {"type": "function_call_output", "call_id": call["call_id"], "output": "A"}
    items = [user("Go"), message, call, output]
    second = client.json(request | {"input": items, "max_output_tokens": 2}, path="/responses")
    assert second["incomplete_details"] == {"reason": "max_output_tokens"}
    assert len(client.program.record.sequences) == 1

    cut_by_the_run = client.json({"input": "Go"}, says="x" * 99, path="/responses")
    assert cut_by_the_run["status"] == "completed"
    assert cut_by_the_run["output"][0]["status"] == "incomplete"


IMAGE = [{"type": "image_url", "image_url": {"url": "data:,"}}]


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ({"messages": [user(IMAGE)]}, "only text, and not a part of type image_url"),
        (GO | {"response_format": {"type": "json_object"}}, "Ask for the format in the prompt"),
        (GO | {"tools": [TOOL], "tool_choice": "required"}, "cannot be forced"),
        (GO | {"logprobs": True}, "does not support logprobs=true"),
        (GO | {"presence_penalty": 0.5}, "does not support presence_penalty=0.5"),
        (GO | {"top_k": 5}, "does not support top_k=5"),
        (GO | {"n": 0}, "Invalid n"),
        (GO | {"stop": ""}, "Invalid stop"),
        (GO | {"tools": [tool_with(True)]}, "needs an object as its schema"),
        ({"messages": []}, "Invalid messages"),
        ({"messages": [{"role": "robot"}]}, "Invalid role"),
        ({"messages": [{"role": "tool", "tool_call_id": "1"}]}, "does not follow an answer"),
        ([], "Invalid request"),
        (b"{", "not JSON"),
        (b"[" * 100_000, "nested too deeply"),
        ({"input": "Go", "previous_response_id": "resp_1"}, "Send the whole conversation"),
        ({"input": "Go", "text": {"format": {"type": "json_schema"}}}, "Ask for the format"),
        ({"input": "Go", "tools": [{"type": "web_search"}]}, "web_search"),
        ({"input": [{"type": "item_reference", "id": "1"}]}, "item_reference"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_cannot_be_honoured_is_refused(client, body, message):
    path = "/responses" if isinstance(body, dict) and "input" in body else "/chat/completions"
    assert message in client.json(body, status=400, path=path)["error"]["message"]
    assert (client.inbox.refusal_count, client.engine.rounds) == (1, [])


def test_neutral_values_and_half_a_character_are_taken(client):
    neutral = {"presence_penalty": 0.0, "logprobs": False, "audio": None, "temperature": 1}
    client.json({"messages": [user("\ud83d")]} | neutral)
    assert client.counts["overruled_calls"] == 0
    client.json(GO | {"temperature": 0})
    assert client.counts["overruled_calls"] == 1


def test_no_part_of_a_request_brings_a_secret_or_half_a_character_to_the_model(client):
    secret = "open-sesame-1234"
    hide(secret)
    arguments = json.dumps({"x": f"{secret} \ud83d"})
    call = {"id": "1", "function": {"name": "f", "arguments": arguments}}
    written = {"role": "assistant", "content": secret, "tool_calls": [call]}
    result = {"role": "tool", "tool_call_id": "1", "content": "Done"}
    tool = {"type": "function", "function": {"name": "f", "description": secret}}
    client.json({"messages": [user("Go"), written, result], "tools": [tool], "max_tokens": 1})
    client.json(GO | {"api_key": secret}, status=400)
    ((prompt,),) = client.engine.rounds
    assert (secret in prompt, prompt.count("***")) == (False, 3)
    assert 'api_key="***"' in client.inbox.refusals[0]


def test_the_limits_on_a_context_a_body_and_the_paths(client):
    error = client.json({"messages": [user("x" * 300)]}, status=400)["error"]
    assert error["code"] == "context_length_exceeded"
    assert error["message"].startswith("This model's maximum context length is 300 tokens.")
    assert client.json(b" " * (MOST_BODY_BYTES + 1), status=413)["error"]["code"]
    assert "/v1/embeddings" in client.json({}, status=404, path="/embeddings")["error"]["message"]


@pytest.mark.parametrize("is_marked", [False, True])
@pytest.mark.parametrize("is_answered_meanwhile", [False, True])
def test_a_retry_gets_the_first_requests_answer(client, is_marked, is_answered_meanwhile):
    with pytest.raises(socket.timeout):
        send(client.llm, GO, timeout=0.05)
    eventually(lambda: client.inbox.waiting_count)
    time.sleep(0.1)  # As clients do before a retry.
    if is_answered_meanwhile:
        client.answer_waiting("Fine")
    headers = {"x-stainless-retry-count": "1"} if is_marked else {}
    assert client.json(GO, headers=headers)["choices"][0]["message"]["content"] == "Fine"
    assert client.counts["model_calls"] == 1


def test_only_a_marked_repeat_of_a_delivered_call_is_a_retry(client):
    first = client.json(GO, says="One")
    retried = client.json(GO, says="Two", headers={"x-stainless-retry-count": "1"})
    again = client.json(GO, says="Three", headers={"x-stainless-retry-count": "0"})
    said = [each["choices"][0]["message"]["content"] for each in (first, retried, again)]
    assert said == ["One", "One", "Three"]
