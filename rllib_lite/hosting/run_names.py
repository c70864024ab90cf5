"""Naming flow runs, and finding the run directory that a name in a form stands for.

Prefect gives each flow run a random name, which we replace by a telling one. A flow run that trains
is labelled with its run directory, so a later form can name a run by its folder or by its flow run.
"""

import contextlib
import functools
import re
from collections import defaultdict
from typing import Any, NamedTuple
from uuid import UUID

from coolname.data import config as word_lists
from prefect import get_client
from prefect.client.orchestration import SyncPrefectClient
from prefect.client.schemas import FlowRun
from prefect.client.schemas.filters import FlowFilter, FlowRunFilter
from prefect.client.schemas.sorting import FlowRunSort
from prefect.runtime import flow_run

from rllib_lite.errors import InputError, nearest_names
from rllib_lite.jobs.stored_runs import stored_runs
from rllib_lite.pipeline.folders import inside_runs_folder
from rllib_lite.storage.history import History
from rllib_lite.storage.layout import CHECKPOINTS, checkpoint_folder, iteration_of
from rllib_lite.storage.places import (
    Place,
    followed,
    inside,
    name_in_runs_folder,
    place,
    runs_folder,
)

_LABEL = "rllib-lite.run-dir"
_MOST_SUGGESTED = 3
_MOST_LISTED = 20
"""How many runs the error about an unknown name lists."""
_OFFERED_BY_THE_FORM = re.compile(
    "(Awesome|Ergonomic|Fantastic|Generic|Gorgeous|Handcrafted|Handmade|Incredible|Intelligent"
    "|Licensed|Practical|Refined|Rustic|Sleek|Small|Tasty|Unbranded)-[A-Z].{1,5}"
)
"""The random names that the UI's form fills in. The server draws others, from `coolname`."""


def is_made_up(name: str) -> bool:
    """Whether Prefect could have drawn `name`. It keeps no record of whether one was typed."""
    adjective, _, noun = name.partition("-")
    is_from_server = adjective in _words("adj_any") and noun in _words("subj")
    return is_from_server or bool(_OFFERED_BY_THE_FORM.fullmatch(name))


@functools.cache
def _words(list_name: str) -> set[str]:
    """Every word and phrase in one of `coolname`'s lists, and in the lists that it includes."""
    word_list: Any = word_lists.get(list_name, {})
    words = set(word_list.get("words", ()))
    for phrase in word_list.get("phrases", ()):
        words.add("-".join(phrase))
    for included in word_list.get("lists", ()):
        words |= _words(included)
    return words


def name_flow_run(name: str, *, unique: bool = False) -> None:
    """Rename the current flow run, unless a person has named it. A later call renames it again.

    With `unique`, a name that another flow run has gets a number, as in "cartpole-ppo-seed-0-2".
    """
    original_name = flow_run.name or ""
    if not is_made_up(original_name):
        return
    with contextlib.suppress(Exception), get_client(sync_client=True) as client:
        # A person may have typed such a name after all, so it stays as a tag for `find_run`.
        if original_name.islower() and "auto-scheduled" not in flow_run.tags:
            client.update_flow_run(UUID(flow_run.id), tags=[*flow_run.tags, original_name])
        client.set_flow_run_name(flow_run.id, _unused(client, name) if unique else name)


def _unused(client: SyncPrefectClient, name: str) -> str:
    """`name`, or else `name` with a number that no other flow run has."""

    def count_others(condition: dict[str, Any]) -> int:
        others = {"name": condition, "id": {"not_any_": [flow_run.id]}}
        return client.count_flow_runs(flow_run_filter=FlowRunFilter.model_validate(others))

    if not count_others({"any_": [name]}):
        return name
    number = count_others({"like_": f"{name}-"}) + 2
    while count_others({"any_": [f"{name}-{number}"]}):
        number += 1
    return f"{name}-{number}"


def record_run_dir(client: SyncPrefectClient, root: Place) -> None:
    """Label the current flow run with the run directory `root`."""
    client.update_flow_run_labels(UUID(flow_run.id), {_LABEL: str(root)})


def run_dir_of(trained: FlowRun) -> Place | None:
    """The run directory in which the flow run `trained` has trained, if it has."""
    label = trained.labels.get(_LABEL)
    return place(str(label)) if label else None


def flow_runs_own_folder(config_name: str) -> Place:
    """A folder that only this flow run trains in. Retry keeps the flow run, and so the folder."""
    with get_client(sync_client=True) as client:
        recorded = run_dir_of(client.read_flow_run(UUID(flow_run.id)))
    if recorded and flow_run.run_count > 1:
        return recorded
    # The end of the id, since its start is a time. It is longer than the digest in a default run
    # directory's name, so that no command takes this folder for its own.
    return runs_folder() / f"{config_name[:60]}-{flow_run.id[-12:]}"


class FoundRun(NamedTuple):
    """The run that a name stands for."""

    run_dir: Place
    iteration: int | None = None
    """Where the flow run of that name finished, if another has trained the folder on since."""

    @property
    def weights(self) -> Place:
        """The path to give as `from_run`, to start from these weights."""
        if self.iteration is None:
            return self.run_dir
        return self.run_dir / checkpoint_folder(self.iteration)


def find_run(name: str, key: str) -> FoundRun:
    """The run called `name`: a path inside the runs folder, or the Run Name of a flow run.

    A name that fits several runs is refused. `key` is the form's field that holds the name, for
    error messages.
    """
    folder = None
    path_error = None
    try:
        folder = inside_runs_folder(name.removesuffix("/"), key)
    except InputError as error:
        path_error = error

    fitting = _results_of(_flow_runs_called(name))
    if folder and followed(folder).exists():
        # A flow run is named after its folder, and that name means the folder as it is now.
        others = [run for run in fitting if run.run_dir.resolve() != folder.resolve()]
        fitting = [_in_folder(folder), *others]
    if len(fitting) == 1:
        return fitting[0]
    if fitting:
        choices = _listed([_way_to_name(run) for run in fitting])
        raise InputError(
            f"{key} is {name!r}, which fits {len(fitting)} runs; give one of {choices}"
        )
    if path_error and re.search(r"^[./~]|/\.", name):  # It was meant as a path.
        raise path_error
    raise _unknown(name, key)


def _in_folder(folder: Place) -> FoundRun:
    """The run in `folder`, which may also be the folder of one of its checkpoints."""
    iteration = iteration_of(folder.name) if folder.parent.name == CHECKPOINTS else None
    return FoundRun(folder) if iteration is None else FoundRun(folder.parent.parent, iteration)


def _way_to_name(run: FoundRun) -> str:
    """What to type for `run` and no other. The closing slash says that a folder is meant."""
    name = inside(run.weights.absolute(), runs_folder().absolute())
    return f"{name}/" if name else f"{run.weights} (outside the runs folder: use the command line)"


def _unknown(name: str, key: str) -> InputError:
    """The error for a name that fits no run. It suggests the nearest names that do."""
    folders = [name_in_runs_folder(run) for run in stored_runs()]
    run_names = list(dict.fromkeys([*_recent_run_names(), *folders]))
    message = f"{key} is {name!r}, which is neither a Run Name nor a run in {runs_folder()}."
    nearest = nearest_names(name, run_names, _MOST_SUGGESTED)
    if nearest:
        message += f" Did you mean {' or '.join(repr(near) for near in nearest)}?"
    listing = f"The runs are {_listed(run_names)}" if run_names else "There is no run"
    return InputError(f"{message} {listing}")


def _listed(names: list[str]) -> str:
    text = ", ".join(names[:_MOST_LISTED])
    if len(names) > _MOST_LISTED:
        text += f", and {len(names) - _MOST_LISTED:,} more"
    return text


def _recent_run_names() -> list[str]:
    """The Run Names of the latest flow runs that trained, the latest first."""
    with get_client(sync_client=True) as client:
        flow_runs = client.read_flow_runs(
            flow_filter=FlowFilter.model_validate({"name": {"any_": ["train"]}}),
            flow_run_filter=FlowRunFilter.model_validate({"start_time": {"is_null_": False}}),
            sort=FlowRunSort.START_TIME_DESC,
        )
    return [run.name for run in flow_runs if run_dir_of(run)]


def _flow_runs_called(name: str) -> list[FlowRun]:
    """The flow runs that have `name` as their name, or as a tag from before they were renamed."""
    condition: dict[str, Any] = {"operator": "or_", "name": {"any_": [name]}}
    if is_made_up(name):
        condition["tags"] = {"all_": [name]}
    with get_client(sync_client=True) as client:
        return client.read_flow_runs(flow_run_filter=FlowRunFilter.model_validate(condition))


def _results_of(flow_runs: list[FlowRun]) -> list[FoundRun]:
    """The distinct weights that `flow_runs` have ended on, in the folders that still exist."""
    ids_by_run_dir: dict[Place, set[str]] = defaultdict(set)
    for trained in flow_runs:
        run_dir = run_dir_of(trained)
        if run_dir and run_dir.exists():
            ids_by_run_dir[run_dir].add(str(trained.id))

    results = []
    for run_dir in sorted(ids_by_run_dir, key=str):
        history = History.of(run_dir)
        last = max(history.iterations, default=0)
        ids = ids_by_run_dir[run_dir]
        ends = {ending.iteration for ending in history.endings if ending.flow_run_id in ids}
        for end in sorted(ends or {last}):
            results.append(FoundRun(run_dir, None if end == last else end))
    return results
