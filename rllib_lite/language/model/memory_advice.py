"""Whether a language run fits its GPUs by the estimate, and which settings would make it fit."""

import itertools
from collections.abc import Iterator

from rllib_lite.agents.memory_plan import GIB, Card, MemoryPlan
from rllib_lite.cluster.embedded import machine_memory
from rllib_lite.config import Config, load_config
from rllib_lite.errors import InputError
from rllib_lite.language.model.memory import cards_of

_USABLE_SHARE = 0.9
"""CUDA's own buffers and the gaps between tensors take the rest of a GPU."""
_MOST_LEARNERS = 64
_SMALL_TOKEN_BUDGET = 512


def memory_plan(config: Config, is_served: bool) -> MemoryPlan:
    """The estimate for a language run. `is_served` says that vLLM generates its answers."""
    device = "cpu" if config.learner.device == "cpu" else "cuda"
    capacity = machine_memory() if device == "cpu" else int(config.learner.gpu_gib * GIB)

    def cards_with(changes: list[str]) -> list[Card]:
        changed = load_config(config, *changes) if changes else config
        assert changed.language
        return cards_of(changed, changed.language, device, is_served)

    def fits_with(changes: list[str]) -> bool:
        try:
            cards = cards_with(changes)
        except InputError:  # The changes conflict with another setting.
            return False
        if device == "cpu":
            return sum(card["count"] * sum(card["parts"].values()) for card in cards) <= capacity
        return all(sum(card["parts"].values()) <= _USABLE_SHARE * capacity for card in cards)

    cards = cards_with([])
    if fits_with([]):
        return MemoryPlan(cards=cards, capacity=capacity, fits=True, changes=[])
    changes = next(filter(fits_with, _candidates(config, device, is_served)), [])
    for change in list(changes):  # Leave out what turns out not to be needed.
        others = [other for other in changes if other != change]
        if fits_with(others):
            changes = others
    return MemoryPlan(cards=cards, capacity=capacity, fits=False, changes=changes)


def _candidates(config: Config, device: str, is_served: bool) -> Iterator[list[str]]:
    """Sets of changes to try, the mildest first. Training an adapter instead comes last."""
    assert config.language
    savings = ["language.gradient_checkpointing=true"]
    if config.language.token_budget > _SMALL_TOKEN_BUDGET:
        savings.insert(0, f"language.token_budget={_SMALL_TOKEN_BUDGET}")
    methods = [[]] if config.language.lora_rank else [[], ["language.lora_rank=8"]]
    for method in methods:
        for gpus, fewer_envs in itertools.product(_more_gpus(config, device), _fewer_envs(config)):
            if not (is_served and fewer_envs):
                yield [*fewer_envs, *savings, *gpus, *method]


def _more_gpus(config: Config, device: str) -> Iterator[list[str]]:
    """Ways to spread the run over more GPUs, beginning with none."""
    yield []
    if device == "cpu":
        return
    yield ["rollout.gpus=own"]
    for learners in range(max(config.learner.learners, 2), _MOST_LEARNERS + 1):
        yield ["rollout.gpus=own", "learner.sharding=fsdp", f"learner.workers={learners}"]


def _fewer_envs(config: Config) -> Iterator[list[str]]:
    """Ways to shrink the key-value cache, beginning with none. A group still plays at once."""
    yield []
    envs = config.rollout.envs // 2
    while envs >= config.rollout.group_size * config.rollout.collectors:
        yield [f"rollout.envs={envs}"]
        envs //= 2
