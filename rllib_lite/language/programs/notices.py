"""The warnings that a batch of a program's episodes calls for. A run gives each only once."""

from __future__ import annotations

import json
from typing import TYPE_CHECKING

from rllib_lite.config.sections.language import LanguageConfig
from rllib_lite.errors import counted
from rllib_lite.language.programs.record import COUNTS, REFUSED
from rllib_lite.storage.records import Notices

if TYPE_CHECKING:
    from rllib_lite.data.batch import Batch


def program_notices(played: Batch, config: LanguageConfig) -> Notices:
    """Warnings of overruled and refused calls, and of slow programs. None for other episodes."""
    info = played.rows["info"]
    if not set(COUNTS) <= set(info.keys()):
        return {}
    notices = {}
    if info["overruled_calls"].nansum():
        notices["overruled"] = (
            "The program asks for a temperature, top_p, seed, reasoning effort or verbosity of its "
            f"own, and the run's settings win. Training samples at language.temperature="
            f"{config.temperature:g} and language.top_p={config.top_p:g}."
        )

    refused = int(info["refused_calls"].nansum())
    if refused:
        notices["refused"] = (
            f"The endpoint refused {counted(refused, 'call')} of the program. metrics.jsonl counts "
            f"such calls as info.refused_calls. First: {_first_refusal(played)}"
        )

    slow = int(info["set_aside"].nansum())
    if slow:
        notices["set aside"] = (
            f"In {counted(slow, 'episode')}, the program kept the others waiting for over "
            f"{config.program.patience_seconds:g} s, and so went on after them. If that varies "
            "from run to run, resuming is not exact. Raise language.program.patience_seconds to "
            "wait longer, or set language.program.exact=false to wait for none."
        )
    return notices


def _first_refusal(played: Batch) -> str:
    for transcript in played.text["transcript"]:
        for message in json.loads(transcript or "[]"):
            if message["role"] == REFUSED:
                return message["content"]
    return ""
