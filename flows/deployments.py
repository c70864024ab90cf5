"""The flows behind the deployments: a flat form each, round the flow of the same name.

Prefect's form ignores unions and nested defaults, so fields are plain values and choices. What
the form cannot check fails the flow run with our own message.
"""

import functools
import inspect
import json
import os
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal, get_args

from prefect import Flow, flow, get_run_logger
from prefect.runtime import flow_run
from prefect.states import Cancelled, Failed
from pydantic import Field

from rllib_lite.config import Config, load_config
from rllib_lite.config.schedules import promotion
from rllib_lite.errors import BusyError, Error
from rllib_lite.flows.evaluation import supervised_evaluation
from rllib_lite.flows.retraining import announcing_failure, run_retraining
from rllib_lite.flows.sweeping import run_sweep
from rllib_lite.flows.training import run_name, train_to_completion
from rllib_lite.flows.tuning import run_search
from rllib_lite.hosting.forms import mask_credentials_in_form
from rllib_lite.hosting.messages import in_a_forms_words, warnings_shown
from rllib_lite.hosting.run_names import (
    FoundRun,
    find_run,
    flow_runs_own_folder,
    name_flow_run,
)
from rllib_lite.hosting.server import patience
from rllib_lite.hosting.supervision import whole_flow_run
from rllib_lite.jobs.evaluation import open_evaluation
from rllib_lite.jobs.stored_runs import latest_run
from rllib_lite.jobs.sweeps import default_sweep_dir, parse_grid
from rllib_lite.jobs.tuning.search import Budget
from rllib_lite.jobs.tuning.space import split_lines
from rllib_lite.pipeline.folders import inside_runs_folder
from rllib_lite.recipes import recipe_paths
from rllib_lite.storage.places import name_in_runs_folder
from rllib_lite.tasks.page import clear_earlier_attempt

_AS_IS = "as in the config"
if TYPE_CHECKING:
    RecipeName = str
else:
    RecipeName = Literal[tuple(recipe_paths())]
Recipe = Annotated[
    RecipeName, Field(description="A ready config. Unused if a config file is given.")
]
ConfigPath = Annotated[str, Field(description="A YAML file on the machine that runs the flow.")]
Rows = list[str | None]
"""A list in a form. Prefect sends a row that was left blank as None."""
Overrides = Annotated[
    Rows, Field(description="Any other settings, each as key=value: algorithm.epochs=8.")
]


def _deployed(function: Callable[..., Any]) -> Flow[..., Any]:
    """Make `function` a flow whose errors are worded for a form, and shown without a traceback."""

    @whole_flow_run
    @functools.wraps(function)
    def explained(*args: Any, **kwargs: Any) -> Any:
        try:
            with patience(), warnings_shown(in_a_forms_words):
                mask_credentials_in_form()
                get_run_logger().info("Checking the form, and the files and code that it names.")
                clear_earlier_attempt()
                return function(*args, **kwargs)
        except Error as error:
            message = in_a_forms_words(str(error))
            is_tick = function.__name__ == "retrain" or "auto-scheduled" in flow_run.tags
            if is_tick and isinstance(error, BusyError):
                return Cancelled(name="Skipped", message=f"Ticks never overlap: {message}")
            get_run_logger().error("%s", message)
            return Failed(message=message)

    signature = inspect.signature(function)
    fields = [_telling_its_default(field) for field in signature.parameters.values()]
    vars(explained)["__signature__"] = signature.replace(parameters=fields)
    return flow(persist_result=False)(explained)


def _telling_its_default(field: inspect.Parameter) -> inspect.Parameter:
    """`field` with its default added to its description.

    The schedule dialog leaves every field blank, and shows every switch as off.
    """
    value_type, field_info = get_args(field.annotation)
    default = field.default
    if isinstance(default, bool):
        default = "on" if default else "off"
    elif default in ("", []):
        default = "empty"
    text = f"{field_info.description} Default: {default}."
    return field.replace(annotation=Annotated[value_type, Field(description=text)])


def _filled(rows: Iterable[str | None]) -> list[str]:
    """The rows of a list in a form, without the blank ones."""
    return [row for row in rows if row and row.strip()]


def _config(recipe: str, config_path: str, *overrides: str | None) -> Config:
    """The config that a form describes. Blank fields and rows are ignored."""
    config = load_config(config_path.strip() or recipe, *_filled(overrides))
    address = os.environ.get("RLLIB_LITE_RAY_ADDRESS")  # Set on a Prefect worker with a cluster.
    if address and not (config.cluster.address or config.cluster.kuberay):
        return load_config(config, f"cluster.address={json.dumps(address)}")
    return config


@_deployed
def train(
    recipe: Recipe = "cartpole-ppo",
    config_path: ConfigPath = "",
    name: Annotated[
        str,
        Field(
            description="Its folder inside the runs folder. The same name and settings continue "
            "a run. Without a name, each submit is a new run."
        ),
    ] = "",
    iterations: Annotated[
        int, Field(description="How often to collect and train. 0 keeps the config's.")
    ] = 0,
    seed: Annotated[
        int, Field(description="Every random number derives from it. 0 keeps the config's.")
    ] = 0,
    device: Annotated[
        Literal["as in the config", "auto", "cpu", "cuda"],
        Field(description="Where the update runs."),
    ] = "as in the config",
    overrides: Overrides = [],
    from_run: Annotated[
        str, Field(description="A run or champion to start from, by its folder or its Run Name.")
    ] = "",
) -> Any:
    """Train a policy. Retry continues the run from its last checkpoint."""
    fields = {"iterations": iterations, "seed": seed, "learner.device": device}
    from_fields = [f"{key}={value}" for key, value in fields.items() if value not in (0, _AS_IS)]
    name = name.strip()
    run_dir = inside_runs_folder(name, "`name`") if name else None
    name_flow_run(name.replace("/", "-") or Path(config_path.strip() or recipe).stem)
    config = _config(recipe, config_path, *from_fields, *overrides)
    if not name:
        name_flow_run(run_name(config), unique=True)
        run_dir = flow_runs_own_folder(config.name)
    origin = find_run(from_run.strip(), "`from_run`").weights if from_run.strip() else None
    return train_to_completion(config, run_dir, origin)


@_deployed
def evaluate(
    name: Annotated[
        str,
        Field(
            description="A folder inside the runs folder, such as nightly/champion, or the Run "
            "Name of a training run. Without one, the run that trained last."
        ),
    ] = "",
    episodes: Annotated[
        int, Field(description="0 plays every held-out problem, or else 100 episodes.")
    ] = 0,
    problems: Annotated[
        str, Field(description="A data set to play instead, each problem once.")
    ] = "",
    best: Annotated[bool, Field(description="Take the best-evaluated one, not the last.")] = False,
    encoding: Annotated[
        str, Field(description="The encoding of the problems, such as cp1251. Usually not needed.")
    ] = "",
    checkpoint: Annotated[
        str, Field(description="first, best, last or an iteration. Without one, the run's result.")
    ] = "",
    data: Annotated[
        str, Field(description="A log of steps to estimate the policy from, with no simulator.")
    ] = "",
) -> Any:
    """Score a run's policy on episodes that training never saw."""
    name = name.strip()
    run_dir, iteration = find_run(name, "`name`") if name else FoundRun(latest_run())
    name_flow_run(f"evaluate-{name or name_in_runs_folder(run_dir)}".strip("/").replace("/", "-"))
    default_checkpoint = None if best else iteration
    with open_evaluation(
        run_dir,
        episodes or None,
        problems.strip() or None,
        best,
        encoding=encoding.strip() or None,
        checkpoint=checkpoint.strip() or default_checkpoint,
        data=data.strip() or None,
    ) as job:
        return supervised_evaluation(job)


@_deployed
def retrain(
    name: Annotated[
        str, Field(description="Its folder inside the runs folder holds the champion.")
    ] = "nightly",
    recipe: Recipe = "order-execution-ppo",
    config_path: ConfigPath = "",
    overrides: Overrides = [],
    confidence: Annotated[
        float, Field(description="How sure it must be that the candidate is better.")
    ] = 0.95,
    skip_unchanged: Annotated[
        bool, Field(description="Do nothing if config, code and data are as last time.")
    ] = False,
    from_champion: Annotated[
        bool, Field(description="Start from the champion, and not from new weights.")
    ] = True,
    keep_runs: Annotated[
        int, Field(description="Of the latest candidates. 0 keeps all. Champions stay.")
    ] = 0,
) -> Any:
    """Train a candidate from the champion, and promote it if it is better on held-out episodes."""
    job_dir = inside_runs_folder(name.strip(), "`name`")
    name_flow_run(f"retrain-{job_dir.name}")
    with announcing_failure(job_dir):
        rules = promotion(
            confidence=confidence,
            skip_unchanged=skip_unchanged,
            from_champion=from_champion,
            keep_runs=keep_runs or None,
        )
        return run_retraining(_config(recipe, config_path, *overrides), job_dir, rules)


@_deployed
def sweep(
    recipe: Recipe = "cartpole-ppo",
    config_path: ConfigPath = "",
    grid: Annotated[
        Rows, Field(description="Each a key and its values: algorithm.epochs=[4, 10].")
    ] = [],
    seeds: Annotated[
        list[int | None], Field(description="Every combination runs with each of them.")
    ] = [0, 1, 2],
    name: Annotated[
        str, Field(description="Its folder inside the runs folder, or else NAME-sweep.")
    ] = "",
    overrides: Overrides = [],
    parallel: Annotated[
        int, Field(description="Most members at a time, as far as the cluster has room.")
    ] = 1,
) -> Any:
    """Train a grid of settings with several seeds, and write a report. Retry continues it."""
    config = _config(recipe, config_path, *overrides)
    name = name.strip()
    folder = inside_runs_folder(name, "`name`") if name else None
    name_flow_run((folder or default_sweep_dir(config)).name)
    given_seeds = tuple(seed for seed in seeds if seed is not None)
    state = run_sweep(config, parse_grid(_filled(grid)), given_seeds, folder, parallel)
    return Failed(message=state.message) if state.data["failed"] else state


@_deployed
def tune(
    recipe: Recipe = "cartpole-ppo",
    config_path: ConfigPath = "",
    space: Annotated[
        Rows,
        Field(
            description="Each a key and its range: algorithm.learning_rate=log(1e-5, 1e-2), or "
            "linear(a, b), or a list. Without any, the algorithm's own space."
        ),
    ] = [],
    trials: Annotated[
        int, Field(description="How many combinations to try. Raise it to extend a search.")
    ] = 30,
    minutes: Annotated[
        float, Field(description="No more trials begin once it would take longer. 0 is no limit.")
    ] = 0,
    name: Annotated[
        str, Field(description="Its folder inside the runs folder, or else NAME-tune.")
    ] = "",
    overrides: Overrides = [],
    parallel: Annotated[
        int, Field(description="Most runs at a time, as far as there is room.")
    ] = 1,
) -> Any:
    """Search for better settings, and confirm the winner on fresh seeds. Retry continues it."""
    config = _config(recipe, config_path, *overrides)
    name = name.strip()
    folder = inside_runs_folder(name, "`name`") if name else None
    name_flow_run(folder.name if folder else f"{config.name}-tune")
    budget = Budget(trials, parallel, minutes or None)
    return run_search(config, split_lines(_filled(space)), budget, folder)


ALL = (train, evaluate, retrain, sweep, tune)
