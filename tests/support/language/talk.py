"""Reward functions, tools, chat templates and a scripted engine, for language agents' tests."""

import asyncio
import json
import random
import time

from tiny_models import text_collector, text_config

from rllib_lite import load_config
from rllib_lite.language.engines.drafts import Draft
from rllib_lite.problems.table import Problem

PROMPTS = "rllib_lite.envs.text.prompts:Prompts"
SEEN = []
"""What the functions here were called with."""


class Script:
    """An engine that says `texts` in turn, to every episode alike."""

    def __init__(self, chat, texts):
        self.chat, self.texts, self.prompts = chat, iter(texts), []

    def generate(self, requests):
        self.prompts.append(requests[0].prompt)
        # A letter at a time, which is not how its tokenizer would split the text.
        tokens = [token for letter in next(self.texts) for token in self.chat.encode(letter)]
        drafts = [Draft(request, self.chat) for request in requests]
        for draft in drafts:
            for token in (*tokens, self.chat.end):
                if not draft.done:
                    draft.take(token, -1.0, 0.0)
        return [draft.answer for draft in drafts]

    def forget(self):
        pass


def prompted(folder, reward, *overrides, says=None, row=None):
    """A collector on one problem, whose model says what the script does if there is one."""
    kwargs = f"env.kwargs={json.dumps({'reward': reward})}"
    config = text_config(folder, kwargs, "language.max_new_tokens=150", *overrides, env=PROMPTS)
    collector = text_collector(config, [Problem("1", row or {"prompt": "Go"})])
    if says:
        collector.player.policy.engine = Script(collector.player.policy.chat, says)
    SEEN.clear()
    return collector


def length(answer, problem):
    SEEN.append((answer, problem))
    return len(answer) + 0.5


def in_parts(answer, problem):
    return {"score": True, "form": 0.25, "depth": {"inner": 3}, "why": "text is left out"}


def not_mine(completions):
    return [None] * len(completions)


def power(a: int):
    """Nine to the a."""
    return 9**a


def without_score(answer, problem):
    return {"points": 1}


async def waits_async(answer, problem):
    SEEN.append(asyncio.get_running_loop())
    await asyncio.sleep(problem["wait"])
    return 1


async def crowd(answer, problem):
    """The most calls that are under way with it."""
    SEEN.append(answer)
    await asyncio.sleep(0.02)
    count = len(SEEN)
    SEEN.pop()
    return count


def troubled(answer, problem):
    """Its first calls hang or raise."""
    SEEN.append(answer)
    if len(SEEN) <= problem["troubles"]:
        time.sleep(problem.get("hang", 0))
        raise ConnectionError("the judge is away")
    return 1


def sets_an_alarm(answer, problem):
    import signal

    signal.signal(signal.SIGALRM, signal.signal(signal.SIGALRM, signal.SIG_IGN))
    return 1


def as_verl(data_source, solution_str, ground_truth, extra_info=None):
    SEEN.append((data_source, ground_truth, extra_info))
    return {"score": len(solution_str) % 3}


def as_trl(completions, solution, **kwargs):
    SEEN.append((kwargs["prompts"][0][0]["role"], solution))
    return [len(own[0]["content"]) % 3 for own in completions]


def add(a: int, b: int = 1) -> int:
    """Adds."""
    SEEN.append((a, b))
    return 12 // b and a + b


def echo(text, problem):
    """Repeats."""
    return text * problem["times"]


def undocumented(text):
    return text


async def f(x: str):
    """F."""
    await asyncio.sleep(random.SystemRandom().random() / 50)
    return x.upper()


async def slowly(answer, problem):
    await asyncio.sleep(random.SystemRandom().random() / 50)
    return {"score": answer == "A", "length": len(answer)}


def calls_of_f():
    for letter in "abc" * 8:
        call = {"function": {"name": "f", "arguments": json.dumps({"x": letter})}}
        turns = [("user", "Go"), ("assistant", None), ("tool", letter.upper())]
        messages = [{"role": role, "content": text} for role, text in turns]
        messages[1]["tool_calls"] = [call]
        yield {"messages": [*messages, {"role": "assistant", "content": letter.upper()}]}


def go():
    return [{"prompt": "Go"}] * 4


def warm_up(folder):
    """Teaches a tiny model to call `f`."""
    return load_config(
        {
            "iterations": 3,
            "offline": {"data": "talk:calls_of_f"},
            "language": {"model": str(folder), "lora_rank": None, "tools": "talk:f"},
            "algorithm": {"type": "bc", "updates": 30, "minibatch_size": 4, "learning_rate": 0.01},
            "rollout": {"workers": 0},
            "learner": {"workers": 0},
        }
    )


def with_tools(folder, *overrides):
    own = ("env.problems=talk:go", "env.kwargs.reward=talk:slowly", "language.tools=talk:f")
    rest = ("language.lora_rank=null", "language.max_new_tokens=20", "evaluation.every=2")
    return text_config(folder, *own, *rest, "iterations=4", *overrides, env=PROMPTS)


def template(call, result="<s>tool\n{{ m.content }}</s>\n"):
    """`call` writes the call `c`."""
    return (
        "{% if tools %}<s>system\n{{ tools | tojson }}</s>\n{% endif %}{% for m in messages %}"
        f"{{% if m.role == 'tool' %}}{result}{{% else %}}<s>{{{{ m.role }}}}\n"
        "{{ m.content | trim }}{% for c in (m.tool_calls or []) | map(attribute='function') %}"
        f"{call}{{% endfor %}}</s>\n{{% endif %}}{{% endfor %}}"
        "{% if add_generation_prompt %}<s>assistant\n{% endif %}"
    )


class EachSays(Script):
    """An engine whose requests get `texts` in turn, so that a group's episodes differ."""

    def generate(self, requests):
        return [Script.generate(self, [request])[0] for request in requests]
