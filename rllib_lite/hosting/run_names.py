"""What a flow run is called, and which run a name in a form stands for."""

import contextlib
import functools
import re
from typing import Any, NamedTuple
from uuid import UUID

from coolname.data import config as word_lists
from prefect import get_client
from prefect.client.orchestration import SyncPrefectClient
from prefect.client.schemas.filters import FlowRunFilter
from prefect.runtime import flow_run

from rllib_lite.errors import InputError, did_you_mean
from rllib_lite.pipeline.folders import inside_runs_folder, runs_folder
from rllib_lite.storage.history import History
from rllib_lite.storage.layout import CHAMPION, CHECKPOINTS, HISTORY, JOURNAL, checkpoint_folder
from rllib_lite.storage.places import Place, followed, inside, modified, place

_LABEL = "rllib-lite.run-dir"
_MOST_LISTED = 20
_OFFERED_BY_THE_FORM = re.compile(
    "(Awesome|Ergonomic|Fantastic|Generic|Gorgeous|Handcrafted|Handmade|Incredible|Intelligent"
    "|Licensed|Practical|Refined|Rustic|Sleek|Small|Tasty|Unbranded)-[A-Z].{1,5}"
)


def is_made_up(name: str) -> bool:
    """Whether Prefect could have drawn `name`. It keeps no record of whether one was typed."""
    first, _, second = name.partition("-")
    drawn = first in _words("adj_any") and second in _words("subj")
    return drawn or bool(_OFFERED_BY_THE_FORM.fullmatch(name))


@functools.cache
def _words(kind: str) -> set[str]:
    found: Any = word_lists.get(kind, {})
    phrases = ("-".join(phrase) for phrase in found.get("phrases", ()))
    return {*found.get("words", ()), *phrases}.union(*map(_words, found.get("lists", ())))


def name_flow_run(name: str) -> None:
    """Unless a person has named it. A later call replaces the name of an earlier one."""
    if is_made_up(given := flow_run.name or ""):
        with contextlib.suppress(Exception), get_client(sync_client=True) as client:
            if given.islower() and "auto-scheduled" not in flow_run.tags:  # It may be typed.
                client.update_flow_run(UUID(flow_run.id), tags=[*flow_run.tags, given])
            client.set_flow_run_name(flow_run.id, name)


def record_run_dir(client: SyncPrefectClient, root: Place) -> None:
    client.update_flow_run_labels(UUID(flow_run.id), {_LABEL: str(root)})


def flow_runs_own_folder(config_name: str) -> Place:
    """A folder that only this flow run trains in. Retry keeps the flow run, and so the folder."""
    with get_client(sync_client=True) as client:
        recorded = client.read_flow_run(UUID(flow_run.id)).labels.get(_LABEL)
    if recorded and flow_run.run_count > 1:
        return place(str(recorded))
    # The end of the id, since its start is a time. Longer than a digest, so no command takes it.
    return runs_folder() / f"{config_name[:60]}-{flow_run.id[-12:]}"


class FoundRun(NamedTuple):
    run_dir: Place
    iteration: int | None = None
    """Where the flow run of that name finished, if another has trained the folder on since."""

    @property
    def weights(self) -> Place:
        """What `--from` takes for it."""
        if self.iteration is None:
            return self.run_dir
        return self.run_dir / checkpoint_folder(self.iteration)


def _result_of(run_dir: Place, flow_run_ids: set[str]) -> FoundRun:
    history = History.of(run_dir)
    ends = [ending.iteration for ending in history.endings if ending.flow_run_id in flow_run_ids]
    if ends and ends[-1] != max(history.iterations, default=0):
        return FoundRun(run_dir, ends[-1])
    return FoundRun(run_dir)


def find_run(name: str, key: str) -> FoundRun:
    """What the field `key` names: a path inside the runs folder, or a flow run that trained."""
    refusal = None
    try:
        if followed(path := inside_runs_folder(name, key)).exists():
            return FoundRun(path)
    except InputError as error:
        refusal = error
    with get_client(sync_client=True) as client:
        either = {"operator": "or_", "name": {"any_": [name]}, "tags": {"all_": [name]}}
        named = FlowRunFilter.model_validate(either)
        flow_runs = client.read_flow_runs(flow_run_filter=named)
    labels = [run.labels.get(_LABEL) for run in flow_runs]
    found = [own for own in map(place, sorted({str(one) for one in labels if one})) if own.exists()]
    if len(found) == 1:
        return _result_of(found[0], {str(run.id) for run in flow_runs})
    if found:
        raise InputError(
            f"{key} is {name!r}, the name of flow runs in {len(found)} folders; give one of "
            + ", ".join(map(_as_name, found))
        )
    names = [_as_name(run) for run in _runs()]
    more = f", and {len(names) - _MOST_LISTED:,} older" * (len(names) > _MOST_LISTED)
    known = f"The runs are {', '.join(names[:_MOST_LISTED])}{more}" if names else "There is no run"
    unknown = f"{key} is {name!r}, which is neither a run in {runs_folder()} nor a flow run"
    raise InputError(f"{refusal or unknown}.{did_you_mean(name, names)} {known}")


def latest_run() -> Place:
    for run in _runs():
        if any(followed(run).glob(f"{CHECKPOINTS}/*")):
            return run
    raise InputError(f"no run in {runs_folder()} has a checkpoint; train one first")


def _runs() -> list[Place]:
    """With the champions, and the last to be written first."""
    runs = [journal.parent for journal in runs_folder().glob(f"*/{JOURNAL}")]
    champions = (history.parent / CHAMPION for history in runs_folder().glob(f"*/{HISTORY}"))
    runs += [own for own in champions if (followed(own) / JOURNAL).is_file()]
    return sorted(runs, key=lambda run: -modified(followed(run) / JOURNAL))


def _as_name(run: Place) -> str:
    return inside(run.absolute(), runs_folder().absolute()) or str(run.absolute())
