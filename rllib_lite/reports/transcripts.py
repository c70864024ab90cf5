"""A language model's episodes as plain text. A caller that makes HTML or Markdown escapes it."""

from collections.abc import Mapping, Sequence
from typing import Any

from rllib_lite.jobs.transcripts import Transcript

_ROLE_WIDTH = 10


def conversation(messages: Sequence[Mapping[str, Any]]) -> list[str]:
    """The messages as lines of text, with each message's role in a column of its own."""
    lines = []
    for message in messages:
        lines += _labelled(message["role"], message["content"])
    return lines


def shared_messages(first: Transcript, second: Transcript) -> int:
    """How many opening messages two episodes have in common, not counting either's last."""
    count = 0
    pairs = zip(first["messages"][:-1], second["messages"][:-1], strict=False)
    for first_message, second_message in pairs:
        if first_message != second_message:
            break
        count += 1
    return count


def outcome(episode: Transcript) -> str:
    """How an episode ended, such as "return 0.5" or "no return, failed"."""
    text = "no return" if episode["reward"] is None else f"return {episode['reward']:.4g}"
    return f"{text}, failed" if episode["error"] else text


def title(episode: Transcript, rank: str | None = None) -> str:
    """A heading for an episode. `rank` is its place in its group, such as "best"."""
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
    """An episode's title, its conversation and any error. `rank` is as for `title`."""
    lines = [title(episode, rank)]
    if episode["rendered"]:
        # Rendered text is not indented, since its whitespace is part of what it shows.
        lines.append("\n-- shown again, with earlier turns changed --\n".join(episode["rendered"]))
    else:
        lines += [f"  {line}" for line in conversation(episode["messages"])]
    if episode["error"]:
        lines += [f"  {line}" for line in _labelled("error", episode["error"])]
    return "\n".join(lines)


def found_text(result: Mapping[str, Any]) -> str:
    """The result of `find_transcripts`, as the `transcripts` command prints it."""
    parts = [episode_text(episode) for episode in result["episodes"]]
    if result["more"]:
        parts.append("There are more. Raise --limit, or narrow the search.")
    return "\n\n".join(parts) or "No episode matches."


def _labelled(label: str, text: str) -> list[str]:
    """The lines of `text`, with `label` in a column to the left of the first."""
    first, *rest = text.split("\n")
    lines = [f"{label:{_ROLE_WIDTH}}{first}"]
    lines += [" " * _ROLE_WIDTH + line for line in rest]
    return lines
