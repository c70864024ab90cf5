"""Reading the logged steps that `offline.data` names: runs, Minari data sets and tables.

`logs_of` gives a reader for each entry, and `importing.py` copies their episodes into a run.
Only reading the episodes may import torch, so that checking a config stays quick.
"""

import os

from rllib_lite.config.sections.offline import OfflineConfig
from rllib_lite.errors import InputError
from rllib_lite.offline.base import Logs
from rllib_lite.offline.columns import PolicyColumns
from rllib_lite.offline.minari_sets import MinariLogs, minari_folder
from rllib_lite.offline.runs import RunLogs
from rllib_lite.offline.tables import TableLogs
from rllib_lite.storage.layout import JOURNAL
from rllib_lite.storage.places import followed, place
from rllib_lite.tables.data_set import DataSet


def logs_of(offline: OfflineConfig, columns: PolicyColumns | None = None) -> list[Logs]:
    """A reader for each entry of `offline.data`.

    Args:
        offline: The run's `offline` settings.
        columns: The "obs" and "action" columns that an earlier policy was trained on, as
            `columns_of` gave them. Every table is then read with exactly these, in this order.
            Without them, all tables are read with the columns of the first.
    """
    readers: list[Logs] = []
    first_table: TableLogs | None = None
    for name in offline.names:
        reader = _recorded_logs(name)
        if reader is None:
            data_set = DataSet.find(name, "offline.data", offline.data_encoding)
            reader = TableLogs(data_set, offline, columns or {}, first_table)
            first_table = first_table or reader
        readers.append(reader)
    for key in ("columns", "observation_space", "action_space"):
        is_set = getattr(offline, key) != OfflineConfig.model_fields[key].default
        if is_set and first_table is None:
            raise InputError(
                f"offline.{key} is for tables, and offline.data has none; leave it out"
            )
    return readers


def columns_of(
    offline: OfflineConfig, columns: PolicyColumns | None = None
) -> dict[str, list[str]]:
    """The names of the "obs" and "action" columns, in the order in which they are read.

    The result is empty if `offline.data` has no table. The arguments are those of `logs_of`, and
    a table that lacks one of the columns is refused.
    """
    tables = [reader for reader in logs_of(offline, columns) if isinstance(reader, TableLogs)]
    columns_by_table = [table.policy_columns() for table in tables]
    return columns_by_table[0] if tables else {}


def _recorded_logs(name: str) -> Logs | None:
    """The run directory or the Minari data set that `name` refers to, if it is either."""
    path = followed(place(os.path.expanduser(name)))  # noqa: PTH111 - it may be an address
    if (path / JOURNAL).is_file():
        return RunLogs(path)
    folder = minari_folder(name)
    if folder:
        return MinariLogs(folder)
    runs = sorted(str(journal.parent) for journal in path.glob(f"*/{JOURNAL}"))
    if runs:
        raise InputError(f"{name} is a folder of runs; list them, as in [{runs[0]}, ...]")
    return None
