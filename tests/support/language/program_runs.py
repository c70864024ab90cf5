"""Configs, collectors and a scripted model for the tests of agent programs."""

import contextlib
import json

from tiny_models import text_collector

from rllib_lite import load_config
from rllib_lite.language.engines.drafts import Draft
from rllib_lite.problems.table import Problem

QUICK = "language.program.gather_seconds=0"


def program_config(folder, program, *overrides, reward="agent_programs:length"):
    """`program` is a command, or the name of a function in `agent_programs`."""
    if isinstance(program, list):
        kwargs = {"command": program}
    else:
        kwargs = {"function": program if ":" in program else f"agent_programs:{program}"}
    settings = {
        "env": {"problems": "agent_programs:four_problems", "kwargs": kwargs | {"reward": reward}},
        "rollout": {"groups": 2, "group_size": 3},
        "language": {"model": str(folder), "max_new_tokens": 20},
    }
    return load_config(settings, *overrides)


class Scripted:
    """An engine whose answers are `say(prompt)`, sampled a letter at a time."""

    def __init__(self, chat, say):
        self.chat = chat
        self.say = say
        self.rounds = []
        """The prompts of each round, as text."""

    def generate(self, requests):
        self.rounds.append([self.chat.decode(request.prompt) for request in requests])
        drafts = [Draft(request, self.chat) for request in requests]
        for draft, prompt in zip(drafts, self.rounds[-1], strict=True):
            tokens = [token for letter in self.say(prompt) for token in self.chat.encode(letter)]
            for token in (*tokens, self.chat.end):
                if not draft.done:
                    draft.take(token, -1.0, 0.0)
        return [draft.answer for draft in drafts]

    def forget(self):
        pass


def collected(config, rows=({},), say=None):
    """The batch of one collection on the problems `rows`, and the engine that sampled it."""
    problems = [Problem(str(number), row) for number, row in enumerate(rows)]
    collector = text_collector(config, problems)
    policy = collector.player.policy
    if say:
        policy.engine = Scripted(policy.chat, say)
    with contextlib.closing(collector.player):
        return collector.collect(1, 0), policy.engine


def transcripts(batch):
    """For each episode, the role and the content of each entry of its transcript."""
    episodes = [json.loads(text) for text in batch.text["transcript"] if text]
    return [[(entry["role"], entry["content"]) for entry in episode] for episode in episodes]
