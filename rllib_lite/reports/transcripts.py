"""A language model's episodes as text."""

from collections.abc import Mapping, Sequence
from typing import Any

from rllib_lite.jobs.transcripts import Transcript

_ROLE_WIDTH = 10


def conversation(messages: Sequence[Mapping[str, Any]]) -> list[str]:
    """Lines, with each message's role in a column of its own."""
    lines = []
    for message in messages:
        lines += _labelled(message["role"], message["content"])
    return lines


def shared_messages(one: Transcript, other: Transcript) -> int:
    """How many first messages two episodes have in common, short of either's last."""
    count = 0
    for ours, theirs in zip(one["messages"][:-1], other["messages"][:-1], strict=False):
        if ours != theirs:
            break
        count += 1
    return count


def outcome(episode: Transcript) -> str:
    text = "no return" if episode["reward"] is None else f"return {episode['reward']:.4g}"
    return f"{text}, failed" if episode["error"] else text


def title(episode: Transcript, rank: str | None = None) -> str:
    """`rank` is its place in its group, such as "best"."""
    if rank:
        parts = [f"{rank} of group {episode['group_id']}"]
    else:
        parts = [episode["source"], f"iteration {episode['iteration']}"]
        if episode["group_id"] is not None:
            parts.append(f"group {episode['group_id']}")
    if episode["problem_id"]:
        parts.append(f"problem {episode['problem_id']}")
    return f"{', '.join(parts)}: {outcome(episode)}"


def episode_text(episode: Transcript, rank: str | None = None) -> str:
    """Rendered text is not indented, since its whitespace is part of what it shows."""
    lines = [title(episode, rank)]
    if episode["rendered"]:
        lines.append("\n-- shown again, with earlier turns changed --\n".join(episode["rendered"]))
    else:
        lines += [f"  {line}" for line in conversation(episode["messages"])]
    if episode["error"]:
        lines += [f"  {line}" for line in _labelled("error", episode["error"])]
    return "\n".join(lines)


def found_text(found: Mapping[str, Any]) -> str:
    """What `find_transcripts` returned."""
    parts = [episode_text(episode) for episode in found["episodes"]]
    if found["more"]:
        parts.append("There are more. Raise --limit, or narrow the search.")
    return "\n\n".join(parts) or "No episode matches."


def _labelled(label: str, text: str) -> list[str]:
    first, *rest = text.split("\n")
    return [f"{label:{_ROLE_WIDTH}}{first}", *(" " * _ROLE_WIDTH + line for line in rest)]
