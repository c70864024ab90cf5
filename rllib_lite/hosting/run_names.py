"""Naming flow runs, and finding the run directory that a name in a form stands for.

Prefect gives each flow run a random name, which we replace by a telling one. A flow run that trains
is labelled with its run directory, so a later form can name a run by its folder or by its flow run.
"""

import contextlib
import functools
import re
from typing import Any, NamedTuple
from uuid import UUID

from coolname.data import config as word_lists
from prefect import get_client
from prefect.client.orchestration import SyncPrefectClient
from prefect.client.schemas import FlowRun
from prefect.client.schemas.filters import FlowRunFilter
from prefect.runtime import flow_run

from rllib_lite.errors import InputError, did_you_mean
from rllib_lite.pipeline.folders import inside_runs_folder
from rllib_lite.storage.history import History
from rllib_lite.storage.layout import CHAMPION, CHECKPOINTS, HISTORY, JOURNAL, checkpoint_folder
from rllib_lite.storage.places import Place, followed, inside, modified, place, runs_folder

_LABEL = "rllib-lite.run-dir"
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


def name_flow_run(name: str) -> None:
    """Rename the current flow run, unless a person has named it. A later call renames it again."""
    original_name = flow_run.name or ""
    if not is_made_up(original_name):
        return
    with contextlib.suppress(Exception), get_client(sync_client=True) as client:
        # A person may have typed such a name after all, so it stays as a tag for `find_run`.
        if original_name.islower() and "auto-scheduled" not in flow_run.tags:
            client.update_flow_run(UUID(flow_run.id), tags=[*flow_run.tags, original_name])
        client.set_flow_run_name(flow_run.id, name)


def record_run_dir(client: SyncPrefectClient, root: Place) -> None:
    """Label the current flow run with the run directory `root`."""
    client.update_flow_run_labels(UUID(flow_run.id), {_LABEL: str(root)})


def flow_runs_own_folder(config_name: str) -> Place:
    """A folder that only this flow run trains in. Retry keeps the flow run, and so the folder."""
    with get_client(sync_client=True) as client:
        recorded = client.read_flow_run(UUID(flow_run.id)).labels.get(_LABEL)
    if recorded and flow_run.run_count > 1:
        return place(str(recorded))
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
    """The run called `name`: a path inside the runs folder, or else a flow run that trained.

    `key` is the form's field that holds the name, for error messages.
    """
    path_error = None
    try:
        path = inside_runs_folder(name, key)
        if followed(path).exists():
            return FoundRun(path)
    except InputError as error:
        path_error = error

    flow_runs = _flow_runs_called(name)
    run_dirs = _run_dirs_of(flow_runs)
    if len(run_dirs) == 1:
        return _result_of(run_dirs[0], {str(run.id) for run in flow_runs})
    if run_dirs:
        raise InputError(
            f"{key} is {name!r}, the name of flow runs in {len(run_dirs)} folders; give one of "
            + ", ".join(_as_name(run_dir) for run_dir in run_dirs)
        )
    names = [_as_name(run) for run in _runs()]
    unknown = f"{key} is {name!r}, which is neither a run in {runs_folder()} nor a flow run"
    raise InputError(f"{path_error or unknown}.{did_you_mean(name, names)} {_listing(names)}")


def latest_run() -> Place:
    """The run that was written to last, of those in the runs folder that have a checkpoint."""
    for run in _runs():
        if any(followed(run).glob(f"{CHECKPOINTS}/*")):
            return run
    raise InputError(f"no run in {runs_folder()} has a checkpoint; train one first")


def _flow_runs_called(name: str) -> list[FlowRun]:
    """The flow runs that have `name` as their name, or as a tag from before they were renamed."""
    with get_client(sync_client=True) as client:
        name_or_tag = {"operator": "or_", "name": {"any_": [name]}, "tags": {"all_": [name]}}
        return client.read_flow_runs(flow_run_filter=FlowRunFilter.model_validate(name_or_tag))


def _run_dirs_of(flow_runs: list[FlowRun]) -> list[Place]:
    """The folders that `flow_runs` trained in and that still exist."""
    labels = {str(run.labels[_LABEL]) for run in flow_runs if run.labels.get(_LABEL)}
    run_dirs = [place(label) for label in sorted(labels)]
    return [run_dir for run_dir in run_dirs if run_dir.exists()]


def _result_of(run_dir: Place, flow_run_ids: set[str]) -> FoundRun:
    """The run in `run_dir`, as the last of those flow runs left it."""
    history = History.of(run_dir)
    ends = [ending.iteration for ending in history.endings if ending.flow_run_id in flow_run_ids]
    if ends and ends[-1] != max(history.iterations, default=0):
        return FoundRun(run_dir, ends[-1])
    return FoundRun(run_dir)


def _listing(names: list[str]) -> str:
    if not names:
        return "There is no run"
    text = f"The runs are {', '.join(names[:_MOST_LISTED])}"
    if len(names) > _MOST_LISTED:
        text += f", and {len(names) - _MOST_LISTED:,} older"
    return text


def _runs() -> list[Place]:
    """The runs and the jobs' champions in the runs folder, the last to be written first."""
    runs = [journal.parent for journal in runs_folder().glob(f"*/{JOURNAL}")]
    for job_history in runs_folder().glob(f"*/{HISTORY}"):
        champion = job_history.parent / CHAMPION
        if (followed(champion) / JOURNAL).is_file():
            runs.append(champion)
    return sorted(runs, key=lambda run: -modified(followed(run) / JOURNAL))


def _as_name(run: Place) -> str:
    """The path of `run` inside the runs folder, or its full path if it lies elsewhere."""
    return inside(run.absolute(), runs_folder().absolute()) or str(run.absolute())
