"""The filter stage's work, done by a learner: deciding which groups of episodes to train on.

The stored batches stay whole. `select` writes a verdict for each group to a Parquet file, and
`selected_rows` applies those verdicts when the update reads the batches.
"""

import json
from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from rllib_lite.agents.evaluation import finished_episodes
from rllib_lite.config.sections.filtering import FilterConfig
from rllib_lite.data.batch import Batch
from rllib_lite.filters.reward_filter import Verdicts, judge_groups
from rllib_lite.filters.selection import KEPT
from rllib_lite.storage import Storage
from rllib_lite.storage.layout import verdicts_name
from rllib_lite.storage.records import File, Selection
from rllib_lite.workers.batches import load_batch

_METADATA = {"rllib_lite": json.dumps({"format": "groups", "version": 1})}


def select(
    storage: Storage, config: FilterConfig, iteration: int, batches: Sequence[File]
) -> Selection:
    """Judge the groups of `batches` together. There is one batch for each round so far.

    If too few groups are kept and another round is allowed, the result asks for one, and nothing
    is stored.
    """
    batch = load_batch(storage, batches)
    verdicts = judge_groups(batch, config.for_any_counts())
    if verdicts.kept.sum() < config.min_groups and len(batches) < config.max_rounds:
        return Selection(enough=False)
    episodes = verdicts.episodes
    groups = episodes.groups
    columns = {
        "iteration": np.full(len(groups), iteration),
        "group_id": groups.ids,
        "episodes": groups.sizes,
        "return_mean": groups.mean(episodes.returns, episodes.magnitudes),
        "return_std": groups.std(episodes.returns, episodes.magnitudes),
        "score": verdicts.scores,
        "verdict": verdicts.verdicts,
    }
    table = pa.table(columns, metadata=_METADATA)
    return Selection(
        verdicts=storage.write(verdicts_name(iteration), lambda path: pq.write_table(table, path)),
        why_empty=None if verdicts.kept.any() else _why_empty(batch, verdicts, config.metric),
        metrics={**verdicts.metrics()},
    )


def selected_rows(storage: Storage, batches: Sequence[File], selection: Selection) -> Batch:
    """Read `batches` as one, without the groups that `selection` dropped."""
    batch = load_batch(storage, batches)
    if selection.verdicts is None:
        return batch
    table = pq.ParquetFile(storage.fetch(selection.verdicts)).read().to_pydict()
    kept_groups = np.compress(np.array(table["verdict"]) == KEPT, table["group_id"])
    return batch[np.isin(batch.rows["group_id"].numpy(), kept_groups)]


def _why_empty(batch: Batch, verdicts: Verdicts, metric: str) -> str:
    """Tell the user why the filter kept no group, and what to try."""
    returns = verdicts.episodes.returns
    success = finished_episodes(batch)["success"]
    low = f"{returns.min():g}"
    high = f"{returns.max():g}"
    evidence = f"return {low}" if low == high else f"returns {low} to {high}"
    if np.isnan(success).any():
        success = returns > 0
        evidence += "; the environment reports no success, so a return above 0 is taken for it"
    if success.all():
        return f"every episode succeeds ({evidence}). There is nothing left to learn here"
    if not success.any():
        return (
            f"every episode fails ({evidence}). The policy gets no signal: try easier problems, "
            "a denser reward or a larger rollout.group_size"
        )
    return (
        f"some episodes succeed and some fail ({evidence}), but every group scores zero on "
        f"{metric}. The outcome depends on the reset, not on what the policy samples"
    )
