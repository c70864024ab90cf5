"""What the name of a table's column says about its contents."""

import re
from collections.abc import Sequence

USUAL_NAMES = {
    "episode": "episode episode_id episode_index eps_id trajectory trajectory_id",
    "step": "step step_id step_index t timestep time_step time timestamp",
    "obs": "obs observation observations state",
    "action": "action actions",
    "reward": "reward rewards",
    "terminated": "terminated terminateds termination terminations terminal terminals",
    "truncated": "truncated truncateds truncation truncations timeout timeouts",
    "done": "done dones",
    "episode_start": "episode_start episode_starts",
    "next_obs": "next_obs next_observation next_observations next_state new_obs",
}
"""The names by which each role is found. They cover RLlib, Stable-Baselines3, D4RL and Minari."""

VECTORS = ("obs", "action", "next_obs")
"""The roles that may have several columns."""

END_FLAGS = ("terminated", "truncated", "done")

POLICY_OUTPUTS = frozenset(
    (
        "action_dist_inputs",
        "action_logp",
        "action_prob",
        "actions_for_env",
        "advantages",
        "log_probs",
        "value_targets",
        "vf_preds",
    )
)
"""Columns in which RLlib and Stable-Baselines3 log what their own policy computed."""

_END_FLAG = re.compile(
    r"(^|[_./-])(is|has)?"
    r"(dones?|term|terminals?|terminat(e|ed|ion)s?|trunc|truncat(e|ed|ion)s?|timed?_?outs?"
    r"|time_?limit|(game_?)?over|finished|completed?|(episode)?end(s|ed)?|last|final)"
    r"(_?(flag|mask|step|state|reached|(of_)?episode))?\??$"
)


def plain(name: str) -> str:
    """A column's name in lower case, with underscores for spaces."""
    return "_".join(name.lower().split())


def usual_columns(role: str, names: Sequence[str]) -> list[list[str]]:
    """The columns among `names` that have a usual name for `role`, grouped by that name.

    A group has several columns where a vector is spread over them, as in obs_0 and obs_1.
    """
    number = r"([_.]?\d+|\[\d+\])?" if role in VECTORS else ""
    groups = []
    for usual in USUAL_NAMES[role].split():
        group = [name for name in names if re.fullmatch(usual + number, name)]
        if group:
            groups.append(in_reading_order(group))
    return groups


def differ_only_in_numbers(names: Sequence[str]) -> bool:
    """Whether all names are the same apart from their digits, as obs_0 and obs_12 are."""
    return len({re.sub(r"\d+", "", name) for name in names}) <= 1


def in_reading_order(names: Sequence[str]) -> list[str]:
    """`names` sorted by their numbers if they differ in nothing else, and otherwise unchanged."""
    if not differ_only_in_numbers(names):
        return list(names)
    return sorted(names, key=lambda name: [int(digits) for digits in re.findall(r"\d+", name)])


def is_named_like_end_flag(name: str) -> bool:
    """Whether a name such as is_done or episode_end suggests that the column ends episodes."""
    return _END_FLAG.search(name) is not None
