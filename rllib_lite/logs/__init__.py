"""Logged steps, as `offline.data` names them. Only reading their episodes may import torch."""

import os

from rllib_lite.config.offline import OfflineConfig
from rllib_lite.errors import InputError
from rllib_lite.logs.base import Logs
from rllib_lite.logs.minari_sets import MinariLogs, minari_folder
from rllib_lite.logs.runs import RunLogs
from rllib_lite.logs.tables import TableLogs
from rllib_lite.problems.data_set import DataSet
from rllib_lite.storage.layout import JOURNAL
from rllib_lite.storage.places import followed, place


def logs_of(offline: OfflineConfig) -> list[Logs]:
    columns: dict[str, list[str]] = {}
    found = [_find(name, offline, columns) for name in offline.names]
    for key in ("columns", "observation_space", "action_space"):
        is_set = getattr(offline, key) != OfflineConfig.model_fields[key].default
        if is_set and not any(isinstance(own, TableLogs) for own in found):
            raise InputError(
                f"offline.{key} is for tables, and offline.data has none; leave it out"
            )
    return found


def _find(name: str, offline: OfflineConfig, columns: dict[str, list[str]]) -> Logs:
    path = followed(place(os.path.expanduser(name)))  # noqa: PTH111 - it may be an address
    if (path / JOURNAL).is_file():
        return RunLogs(path)
    if folder := minari_folder(name):
        return MinariLogs(folder)
    if inside := sorted(str(journal.parent) for journal in path.glob(f"*/{JOURNAL}")):
        raise InputError(f"{name} is a folder of runs; list them, as in [{inside[0]}, ...]")
    return TableLogs(DataSet.find(name, "offline.data", offline.data_encoding), offline, columns)
