"""Checks that this machine's GPU trains correctly, with neither Ray, Prefect nor a download.

It prints a line for each result. The exit status is 0 if all passed, 1 if any failed, and 2 if no
GPU was used. Without --config or language.model, it builds a model with random weights.
"""

import argparse
import logging
import math
import sys
import tempfile
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import torch
import transformers
from built_model import save_model

from rllib_lite import load_config, load_policy
from rllib_lite.agents.memory_plan import GIB, fullest, plan_lines
from rllib_lite.config import Config
from rllib_lite.errors import Error
from rllib_lite.fast_paths import UPDATE_PATH, Method
from rllib_lite.language.model.loading import load_model
from rllib_lite.language.model.network import Decisions, LanguageNetwork
from rllib_lite.pipeline.loop import advance
from rllib_lite.pipeline.opening import open_run
from rllib_lite.pipeline.stages import directly
from rllib_lite.storage.history import History
from rllib_lite.workers.agents import agent_for

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
IN_PROCESS = (
    "rollout.workers=0",
    "rollout.gpus=shared",
    "learner.workers=0",
    f"learner.device={DEVICE}",
    "evaluation.every=null",
    "iterations=2",
)
BUILT_RUN = {
    "env": {"problems": "built_model:prompts", "kwargs": {"reward": "built_model:even_share"}},
    "rollout": {"groups": 8 if DEVICE == "cuda" else 2},
    "language": {
        "max_new_tokens": 128 if DEVICE == "cuda" else 8,
        "token_budget": 4096 if DEVICE == "cuda" else 512,
    },
}
ROW_LENGTHS = (17, 64, 129, 257, 1000)
"""Wrong attention and NaN gradients have been reported at some lengths only."""


class Result(NamedTuple):
    """What one check found. `passed` is None if it could not be made."""

    passed: bool | None
    finding: str


def train_to(iteration: int, config: Config, folder: Path) -> History:
    with open_run(config, folder) as run:
        while run.store.progress is None or run.iteration < iteration:
            advance(run, directly)
    return History.of(folder)


def distance(first: Path, second: Path) -> float:
    """The largest difference between the weights of two runs."""
    one, other = (load_policy(folder).state_dict() for folder in (first, second))
    return max(float((one[name] - other[name]).abs().max()) for name in one)


class Checks:
    """The checks of the language run `config`, in the order of `ALL`. They work in `folder`."""

    def __init__(self, config: Config, folder: Path) -> None:
        assert config.language
        self._config = config
        self._language = config.language
        self._folder = folder
        self._peak_bytes = 0

    def cuda_graphs(self) -> Result:
        if DEVICE == "cpu":
            return Result(None, "needs a GPU")
        # Each update takes the whole batch, so that the order of shuffling plays no part.
        settings = ("cartpole-ppo", *IN_PROCESS, "algorithm.minibatch_size=100000")
        recorded, plain = self._folder / "recorded", self._folder / "plain"
        progress = train_to(1, load_config(*settings), recorded).progress()
        train_to(1, load_config(*settings, "learner.fast_path=false"), plain)
        assert progress
        method = progress.resolved[UPDATE_PATH]
        apart = distance(recorded, plain)
        finding = f"PPO's updates by {method} end {apart:.1g} from plain torch's (at most 0.001)"
        return Result(method == Method.CUDA_GRAPH and apart < 1e-3, finding)

    def bfloat16(self) -> Result:
        rows = self._rows(64)
        with torch.no_grad():
            full = self._network(torch.float32).assess(rows).log_probs
            half = self._network(torch.bfloat16).assess(rows).log_probs
        gap = float((full - half).abs().mean())
        return Result(gap < 0.25, f"log-probabilities lie {gap:.2g} from float32's (at most 0.25)")

    def attention(self) -> Result:
        masked = self._network(torch.bfloat16 if DEVICE == "cuda" else torch.float32)
        plain_settings = self._language.model_copy(update={"share_prefixes": False})
        unmasked = LanguageNetwork(masked.model, plain_settings)
        if not masked.shares:
            return Result(None, "this model shares no prefixes, and so has no mask to compare")
        embeddings = masked.model.get_input_embeddings().weight.requires_grad_()
        gaps = []
        for length in ROW_LENGTHS:
            rows = self._rows(min(length, masked.max_context))
            log_probs = masked.assess(rows).log_probs
            (gradient,) = torch.autograd.grad(log_probs.mean(), embeddings)
            if not gradient.isfinite().all():
                return Result(False, f"rows of {length} tokens give a gradient that is not finite")
            with torch.no_grad():
                gaps.append(float((log_probs - unmasked.assess(rows).log_probs).abs().mean()))
        finding = f"with a mask and without, log-probabilities lie {max(gaps):.2g} apart"
        return Result(all(gap < 0.25 for gap in gaps), f"{finding} (at most 0.25)")

    def language_run(self) -> Result:
        if DEVICE == "cuda":
            torch.cuda.empty_cache()
            torch.cuda.reset_peak_memory_stats()
        last = train_to(2, self._config, self._folder / "whole").metrics()[-1]
        if DEVICE == "cuda":
            self._peak_bytes = torch.cuda.max_memory_allocated()
        sampled = last["answer_tokens"] * last["episodes"] / last["collect_seconds"]
        trained = last["steps"] / last["update_seconds"]
        gap, norm = last["log_prob_gap"], last["grad_norm"]
        finding = (
            f"samples {sampled:,.0f} tokens/s, and trains on {trained:,.0f} with the prompts; "
            f"log_prob_gap is {gap:.2g} (at most 0.1), and grad_norm {norm:.2g} (above 0)"
        )
        return Result(gap < 0.1 and 0 < norm < math.inf, finding)

    def resuming(self) -> Result:
        whole, parts = self._folder / "whole", self._folder / "parts"
        last = train_to(2, self._config, whole).metrics()[-1]
        for iteration in (1, 2):
            train_to(iteration, self._config, parts)
        allowed = 0.0
        if DEVICE == "cuda":  # Its sums vary in their order, and Adam moves a weight by its rate.
            allowed = 4 * last["learning_rate"] * last["updates"]
        apart = distance(whole, parts)
        finding = f"ends {apart:.2g} from an undisturbed run's weights (at most {allowed:.2g})"
        return Result(apart <= allowed, finding)

    def memory(self) -> Result:
        if not self._peak_bytes:
            return Result(None, "needs a language run on a GPU")
        plan = agent_for(self._config).checks.memory()
        assert plan
        estimate = sum(fullest(plan).values())
        finding = (
            f"peaked at {self._peak_bytes / GIB:.1f} GiB (estimated at most {estimate / GIB:.1f})"
        )
        return Result(self._peak_bytes <= 1.2 * estimate, finding)

    def _network(self, dtype: torch.dtype) -> LanguageNetwork:
        model = load_model(self._language.model, dtype, self._language.max_context)
        return LanguageNetwork(model.requires_grad_(False).to(DEVICE), self._language)

    def _rows(self, length: int) -> list[Decisions]:
        """Two rows of random tokens, whose first halves are the same."""
        generator = torch.Generator().manual_seed(length)
        tokens = torch.randint(2, 100, (2, length), generator=generator)
        tokens[1, : length // 2] = tokens[0, : length // 2]
        positions = range(length - 8, length)
        return [
            Decisions(tuple(row[:-1]), positions, row[-8:], [None] * 8) for row in tokens.tolist()
        ]


ALL: dict[str, Callable[[Checks], Result]] = {
    "CUDA graphs": Checks.cuda_graphs,
    "bfloat16": Checks.bfloat16,
    "attention": Checks.attention,
    "language run": Checks.language_run,
    "resuming": Checks.resuming,
    "memory": Checks.memory,
}


def failed_checks(checks: Checks) -> list[str]:
    """Make every check and print its result. One that raises does not stop the others."""
    failed = []
    for name, check in ALL.items():
        try:
            result = check(checks)
        except Error as error:
            result = Result(False, str(error))
        except Exception as error:
            traceback.print_exc()
            result = Result(False, f"{type(error).__name__}: {error}")
        word = {True: "ok", False: "FAILED", None: "not made"}[result.passed]
        print(f"{word:9}{name}: {result.finding}", flush=True)
        if result.passed is False:
            failed.append(name)
    return failed


def config_of(options: argparse.Namespace, folder: Path) -> Config:
    """The run to check. Its model is built into `folder` unless the user names one."""
    overrides = list(options.overrides)
    names_a_model = any(override.startswith("language.model=") for override in overrides)
    if not (options.config or names_a_model):
        overrides.insert(0, f"language.model={save_model(folder, DEVICE)}")
    config = load_config(options.config or BUILT_RUN, *overrides)
    if not config.language:
        sys.exit(f"error: {options.config} trains no language model; give one that does")
    return config


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE")
    parser.add_argument("--config", help="a recipe or a file, to be trained on one GPU")
    parser.add_argument("--dry-run", action="store_true", help="only estimate the GPUs' memory")
    options = parser.parse_intermixed_args()
    logging.getLogger("rllib_lite").setLevel(logging.ERROR)  # A random model earns many warnings.
    with tempfile.TemporaryDirectory() as folder:
        config = config_of(options, Path(folder, "model"))
        if options.dry_run:
            plan = agent_for(config).checks.memory()
            assert plan
            print("\n".join(plan_lines(plan, config.learner.device)))
            return 0 if plan["fits"] else 1
        device = torch.cuda.get_device_name() if DEVICE == "cuda" else "the CPU"
        print(
            f"On {device}, with torch {torch.__version__}, transformers {transformers.__version__}"
        )
        failed = failed_checks(Checks(load_config(config, *IN_PROCESS), Path(folder)))

    if failed:
        print(f"FAILED: {', '.join(failed)}.")
    if DEVICE == "cpu":
        print("NO GPU WAS USED: torch sees none here, so this shows nothing of a GPU.")
    elif not failed:
        print(f"All passed on {device}.")
    return 1 if failed else {"cuda": 0, "cpu": 2}[DEVICE]


if __name__ == "__main__":
    try:
        sys.exit(main())
    except Error as error:
        sys.exit(f"error: {error}")
