"""Importing the user's code from several threads, as the members of a parallel sweep do."""

import sys
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

from rllib_lite.base.import_strings import look_in_working_directory


def test_two_threads_may_look_for_modules_at_once(tmp_path, monkeypatch):
    # Both threads would list the entry of the missing folder before either deletes it.
    slow_finder = SimpleNamespace(invalidate_caches=lambda: time.sleep(0.1))
    cache = {str(tmp_path): slow_finder, str(tmp_path / "missing"): None}
    monkeypatch.setattr(sys, "path_importer_cache", cache)
    with ThreadPoolExecutor(2) as pool:
        first, second = [pool.submit(look_in_working_directory) for _ in range(2)]
    assert first.result() == second.result()
