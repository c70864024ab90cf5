"""What our flow and TRL are both given. Imports nothing of either."""

import time
from typing import Any

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
GROUPS, LEARNING_RATE = 4, 1e-5
WORKLOADS = {  # Episodes in a group, and new tokens in an answer.
    "short": (16, 4),
    "long": (4, 96),
}
PROMPT_TOKENS = 72
# Each is 72 tokens in the chat template, and they part at their first word.
PROMPTS = [
    "Tell a long story about a lighthouse keeper who finds a locked chest on the beach after a "
    "storm. Describe the weather, the island, the people of the village and what was inside it, "
    "step by step.",
    "Write a detailed guide for a beginner who wants to bake bread at home for the first time. "
    "Cover the flour, the water, the yeast, the oven and all the most common mistakes, "
    "step by step.",
    "Explain at length how a river shapes the land on its way from the mountains to the sea. "
    "Cover the rocks, the valleys, the floods and the old towns that grow along its banks, "
    "step by step.",
    "Describe in full a day in the life of a farmer in the hills at the end of the summer. Cover "
    "the animals, the fields, the market and the evening meal with the family, step by step.",
]


def problems() -> list[dict[str, str]]:
    return [{"prompt": prompt} for prompt in PROMPTS]


def reward(answer: str, problem: Any = None) -> float:
    """Anything that differs between answers will do."""
    return len(answer) % 7 / 7


def slow_reward(answer: str, problem: Any) -> float:
    time.sleep(0.5)
    return reward(answer)
