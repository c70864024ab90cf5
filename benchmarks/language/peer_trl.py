"""TRL's GRPOTrainer on one of llm_workloads. Runs in the peers' environment.

Usage: peer_trl.py WORKLOAD ITERATIONS. Prints one JSON object on its last line.
"""

import json
import sys
import tempfile
import time
from itertools import pairwise
from typing import Any

import llm_workloads as work
from datasets import Dataset
from peft import LoraConfig
from transformers import TrainerCallback
from trl import GRPOConfig, GRPOTrainer


class Clock(TrainerCallback):
    def __init__(self) -> None:
        self.ends: list[float] = []

    def on_step_end(self, *args: Any, **kwargs: Any) -> None:
        self.ends.append(time.perf_counter())


def reward(completions: list[list[dict[str, str]]], **kwargs: Any) -> list[float]:
    return [work.reward(messages[0]["content"]) for messages in completions]


def main(folder: str) -> None:
    (size, new_tokens), clock = work.WORKLOADS[sys.argv[1]], Clock()
    settings = GRPOConfig(
        folder,
        use_cpu=True,
        bf16=False,
        model_init_kwargs={"dtype": "float32"},
        gradient_checkpointing=False,
        num_generations=size,
        # One update from all groups. Passes of one group need a quarter of the memory.
        per_device_train_batch_size=size,
        gradient_accumulation_steps=work.GROUPS,
        max_completion_length=new_tokens,
        learning_rate=work.LEARNING_RATE,
        beta=0.0,
        max_steps=int(sys.argv[2]),
        logging_steps=1,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    prompts = [{"prompt": [{"role": "user", "content": prompt}]} for prompt in work.PROMPTS]
    trainer = GRPOTrainer(
        work.MODEL,
        reward,
        settings,
        Dataset.from_list(prompts),
        callbacks=[clock],
        peft_config=LoraConfig(r=8, lora_alpha=16, target_modules="all-linear"),
    )
    trainer.train()
    lengths = [line.get("completions/mean_length") for line in trainer.state.log_history]
    seconds = [after - before for before, after in pairwise(clock.ends)]
    print(json.dumps({"seconds": seconds, "answer_tokens": list(filter(None, lengths))[1:]}))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(scratch)
