"""Agent programs for the tests. They import little, since each episode is a process of its own."""

import asyncio
import http.client
import json
import os
import random
import signal
import subprocess
import sys
import time
import urllib.parse
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

PARAMETERS = {"type": "object", "properties": {"x": {"type": "string"}}, "required": ["x"]}
TOOL = {
    "type": "function",
    "function": {"name": "f", "description": "F.", "parameters": PARAMETERS},
}


def send(llm, body, path="/chat/completions", headers=(), timeout=60):
    """The status and the text of the endpoint's response. Without a body, it is a GET."""
    url = urllib.parse.urlsplit(llm.base_url)
    connection = http.client.HTTPConnection(url.netloc, timeout=timeout)
    headers = {"Authorization": f"Bearer {llm.api_key}", **dict(headers)}
    data = body if body is None or isinstance(body, bytes) else json.dumps(body)
    try:
        connection.request("GET" if body is None else "POST", url.path + path, data, headers)
        response = connection.getresponse()
        return response.status, response.read().decode()
    finally:
        connection.close()


def user(text):
    return {"role": "user", "content": text}


def ask(llm, messages, **fields):
    status, text = send(llm, {"messages": messages, **fields})
    assert status == 200, text
    return json.loads(text)["choices"][0]["message"]


def ask_streamed(llm, messages, **fields):
    _, text = send(llm, {"messages": messages, "stream": True, **fields})
    return json.loads(text.split("\n\n")[0].removeprefix("data: "))["choices"][0]["delta"]


def jitter(most=0.03):
    time.sleep(random.SystemRandom().random() * most)


def one_call(problem, llm):
    return ask(llm, [user("Go")], **problem.get("fields", {}))["content"]


async def one_call_async(problem, llm):
    await asyncio.sleep(0)
    print("thinking")
    return {"said": one_call(problem, llm), "drawn": random.random(), "model": llm.model}


def everything(problem, llm):
    """Streams, calls a tool, edits its history and calls in parallel, at random moments."""
    if "known" in problem:
        return problem["known"]
    messages = [user("Go")]
    messages.append(ask_streamed(llm, messages, tools=[TOOL]))
    for call in messages[-1].get("tool_calls", ()):
        arguments = json.loads(call["function"]["arguments"])
        call["function"]["arguments"] = json.dumps(arguments, indent=3)
        result = str(arguments.get("x")).upper()
        messages.append({"role": "tool", "tool_call_id": call["id"], "content": result})
    jitter()
    messages.append(ask(llm, messages, tools=[TOOL]))

    edited = [messages[0], {"role": "assistant", "content": "Edited"}, user("Well?")]
    histories = [edited, [user("Aside")]]
    if "tool_calls" not in messages[-1]:
        histories += [[*messages, user("Why?")], [*messages, user("How?")]]

    def ask_later(history):
        jitter()
        return ask(llm, history, tools=[TOOL], max_tokens=4)["content"] or ""

    with ThreadPoolExecutor() as pool:
        return "".join(pool.map(ask_later, histories))


def leaves_a_daemon(problem, llm):
    """Plays `everything`, and leaves a process behind in a session of its own."""
    subprocess.Popen(["daemon-of-a-program", "600"], executable="sleep", start_new_session=True)
    return everything(problem, llm)


def waits(problem, llm):
    """Three calls, each after the problem's wait for it."""
    messages = []
    for seconds in problem["waits"]:
        time.sleep(seconds)
        messages.append(user(problem["id"]))
        messages.append(ask(llm, messages))
    return "done"


def misbehaves(problem, llm):
    """Does what the model's first answer says."""
    order = ask(llm, [user("Go")])["content"]
    if "pids" in problem:
        children = [subprocess.Popen(["sleep", "600"], start_new_session=own) for own in (0, 1)]
        with Path(problem["pids"]).open("a") as file:
            print(os.getpid(), *(child.pid for child in children), file=file)
    if order == "raise":
        raise ValueError(f"broken by {os.environ.get('SECRET_OF_THE_TEST')}")
    if order == "exit":
        sys.exit(0)
    if order == "segfault":
        os.kill(os.getpid(), signal.SIGSEGV)
    if order == "hang":
        time.sleep(600)
    if order == "flood":
        return "x" * 2**24
    if order == "overflow":
        ask(llm, [user("x" * 1000)])
    while order == "loop":
        ask(llm, [user("More")], max_tokens=1)
    while order == "ramble":
        ask(llm, [user("More")])
    return order


def never_calls(problem, llm):
    return "42"


def calls_with_an_old_key(problem, llm):
    llm.api_key = KEY_AT_IMPORT
    return one_call(problem, llm)


def takes_no_llm(problem):
    return "42"


KEY_AT_IMPORT = os.environ.get("OPENAI_API_KEY")
if KEY_AT_IMPORT == "no-episode-has-begun":  # As a .env file does that overrides variables.
    os.environ["OPENAI_BASE_URL"] = "the user's own address"


def length(answer, problem):
    return len(answer) + 1.0


def letters(answer, problem):
    return sum(map(ord, answer)) % 7 / 7


def four_problems():
    return [{"id": name} for name in "abcd"]
