"""Upgrading what earlier releases stored, at the moment when it is read.

Each migration is a pure function from one format version to the next, on JSON values. The rest
of the package sees only the current formats, and stored files are never rewritten.

To change a format, add a function to the end of its list, and a sample to tests/samples.
"""

import copy
import json
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

Json = dict[str, Any]


# Configs. A number at the end of a name is the format version that it belongs to.


_PPO_DEFAULTS_1 = {
    "learning_rate": 3e-4,
    "learning_rate_schedule": "constant",
    "epochs": 4,
    "minibatch_size": 256,
    "gamma": 0.99,
    "gae_lambda": 0.95,
    "normalize_rewards": False,
    "center_rewards": False,
}
_ALGORITHM_DEFAULTS_1: dict[str, Json] = {
    "ppo": _PPO_DEFAULTS_1,
    "sac": {"normalize_rewards": False},
    "dqn": {
        "normalize_rewards": False,
        "gamma": 0.99,
        "huber_delta": 1.0,
        "n_step": 3,
        "learning_rate_schedule": "constant",
    },
    "iql": {"normalize_rewards": False},
}
_LANGUAGE_DEFAULTS_1 = {
    "language.max_new_tokens": 64,
    "language.unreadable_penalty": 0.1,
    "language.failed_reward": "exclude",
    "rollout.envs": 8,
    "evaluation.episodes": 10,
    "evaluation.holdout": None,
}
_SETTINGS_ONLY_OF = {
    "ppo": {"clip_schedule", "loss_average"},
    "sac": {"initial_temperature", "target_entropy"},
    "dqn": {"epsilon_steps", "target_every"},
    "iql": {"expectile", "sharpness"},
}
"""Settings that only one built-in algorithm has. A user's algorithm with them extends that one."""


def _changed_defaults_1(settings: Json) -> Json:
    """The defaults that version 1 had for this config and version 2 has not, by dotted key."""
    defaults: Json = {"iterations": 100, "env.inner_action_bounds": False}
    if settings.get("language"):
        defaults |= _LANGUAGE_DEFAULTS_1
    else:
        defaults["model.normalize_observations"] = False
    if settings.get("dynamics") is not None:
        defaults["dynamics.stochastic"] = False
    algorithm = settings.get("algorithm")
    if not isinstance(algorithm, Mapping):
        algorithm = {}
    for name, values in _ALGORITHM_DEFAULTS_1.items():
        is_built_in = algorithm.get("type", "ppo") == name
        extends_built_in = algorithm.keys() >= _SETTINGS_ONLY_OF[name]
        if is_built_in or extends_built_in:
            defaults |= {f"algorithm.{key}": value for key, value in values.items()}
            if name == "ppo" and settings.get("language"):
                defaults |= {"algorithm.estimator": "gae", "algorithm.max_grad_norm": 0.5}
    return defaults


def _config_1_to_2(settings: Json) -> Json:
    """Write out the defaults that version 2 changed, so that the run keeps its meaning."""
    settings = copy.deepcopy(settings)
    if settings.get("offline") and not settings.get("env"):
        settings["env"] = {"id": "none"}
    for key, value in _changed_defaults_1(settings).items():
        name, _, field = key.rpartition(".")
        section = settings.setdefault(name, {}) if name else settings
        if isinstance(section, dict):
            section.setdefault(field, value)
    if settings.get("language") and isinstance(settings.get("model"), dict):
        settings["model"].pop("normalize_observations", None)  # It has never applied there.
    cluster = settings.get("cluster")
    if isinstance(cluster, dict) and isinstance(cluster.get("kuberay"), dict):
        cluster["kuberay"].setdefault("token_auth", False)
    return settings


def _left_at_defaults_1(settings: Json) -> list[str]:
    """The keys of a stored config of version 1 that have the defaults which version 2 changed."""
    upgraded = _config_1_to_2(settings)
    keys = ["rollout.workers", "learner.workers"]  # Whatever they are, they now default to auto.
    for key, default in _changed_defaults_1(settings).items():
        name, _, field = key.rpartition(".")
        section = upgraded[name] if name else upgraded
        if section[field] == default:
            keys.append(key)
    rollout = settings.get("rollout", {})
    # The environments of SAC and DQN used to follow the collectors.
    if rollout.get("envs") == rollout.get("workers", 1) > 1:
        keys.append("rollout.envs")
    # The recipe pendulum-ppo set this discount, and now leaves it to the default.
    is_pendulum = (
        upgraded.get("name") == "pendulum-ppo" or upgraded["env"].get("id") == "Pendulum-v1"
    )
    if is_pendulum and upgraded["algorithm"].get("gamma") == 0.97:
        keys.append("algorithm.gamma")
    return keys


_CONFIG_MIGRATIONS = [_config_1_to_2]
CONFIG_VERSION = len(_CONFIG_MIGRATIONS) + 1


def current_config(settings: Mapping[str, Any]) -> Json:
    """A config's settings in the current format. One that states no version is current."""
    version = settings.get("version")
    upgraded = dict(settings)
    if type(version) is not int or not 1 <= version < CONFIG_VERSION:
        return upgraded
    for migrate in _CONFIG_MIGRATIONS[version - 1 :]:
        upgraded = migrate(upgraded)
    return upgraded | {"version": CONFIG_VERSION}


# The journal. A migration gets an entry, and the `run` entry that was in force when it was written.


def _entry_1_to_2(entry: Json, run: Json) -> Json:
    """Version 2 only added keys, each of which has a default."""
    return entry


def _entry_2_to_3(entry: Json, run: Json) -> Json:
    """A checkpoint names several files, and there is a best one for each way of evaluating."""
    if entry["kind"] == "run" and isinstance(entry.get("config"), dict):
        return {"unset": _left_at_defaults_1(entry["config"]), **entry}
    if entry["kind"] == "stage":
        return entry | {"result": _with_statistics(_with_manifest(entry["result"]))}
    if entry["kind"] == "iteration":
        return entry | {"progress": _progress_2_to_3(entry, run)}
    return entry


def _progress_2_to_3(entry: Json, run: Json) -> Json:
    """The `progress` of an `iteration` entry, with its best checkpoint moved into `bests`."""
    progress = dict(entry["progress"])
    progress["checkpoint"] = _with_manifest(progress["checkpoint"])
    collectors = max(run.get("config", {}).get("rollout", {}).get("workers", 1), 1)
    progress["resolved"] = progress.get("resolved", {}) | {"collectors": collectors}
    progress["monitor"] = {"group_stds": progress.pop("spreads", [])}
    best = {
        "yardstick": _yardstick(progress.pop("yardstick", ""), run),
        "iteration": progress.pop("best_iteration", None),
        "score": progress.pop("best_return", None),
        "stale_evaluations": progress.pop("stale_evaluations", 0),
    }
    if progress.get("eval_return") is not None:
        progress["yardstick"] = best["yardstick"]
    has_best = best["iteration"] is not None and best["score"] is not None
    if has_best and (not run.get("champion") or _is_truly_best(entry, best)):
        progress["bests"] = [best]
    return progress


def _with_manifest(record: Json) -> Json:
    """Until version 3, the one file `state` held the learner's state beside the weights."""
    if "state" not in record:
        return record
    others = {name: value for name, value in record.items() if name != "state"}
    return others | {"weights": record["state"], "learner": []}


_LANGUAGE_COUNTS_2 = {
    "excluded": "excluded",
    "unanswered": "unanswered",
    "unreadable": "unreadable",
    "answer_tokens": "answer_tokens",
    "overflows": "overflows",
    "groups": "groups",
    "spread_sum": "std_sum",
    "variance_sum": "variance_sum",
    "variance_squares": "variance_squares",
}
"""A language run's counters in version 2, and their names in version 3."""


def _with_statistics(result: Json) -> Json:
    """Until version 3, a collection's `tally` had a language run's counters among the others."""
    if "tally" not in result:
        return result
    result = dict(result)
    statistics = dict(result.pop("tally"))
    counts = {}
    for old_name, new_name in _LANGUAGE_COUNTS_2.items():
        counts[new_name] = statistics.pop(old_name, 0)
    return result | {"statistics": statistics | {"counts": counts}}


def _yardstick(changed_settings: str, run: Json) -> Json:
    """The evaluation settings that a best score of version 2 was measured with.

    `changed_settings` is what version 2 kept: JSON text with only some settings that were not the
    defaults. The rest come from the `run` entry's config.
    """
    evaluation = run.get("config", {}).get("evaluation", {})
    return {
        "best_by": "return",
        "lower_is_better": False,
        "samples": 1,
        "env": {},
        "episodes": evaluation.get("episodes", 10),
        "deterministic": evaluation.get("deterministic", True),
        "max_episode_steps": evaluation.get("max_episode_steps"),
        **json.loads(changed_settings or "{}"),
    }


def _is_truly_best(entry: Json, best: Json) -> bool:
    """Whether the iteration `entry` itself had the `best` score.

    Until version 3, a champion called its last checkpoint the best, whatever it had scored.
    """
    metrics = entry["metrics"] or {}
    return metrics.get(f"eval_{best['yardstick']['best_by']}") == best["score"]


_JOURNAL_MIGRATIONS = [_entry_1_to_2, _entry_2_to_3]
JOURNAL_VERSION = len(_JOURNAL_MIGRATIONS) + 1


def current_entries(entries: Iterable[Json]) -> Iterator[Json]:
    """A journal's entries in the current format. `entries` must include those of the kind `run`.

    From version 3 on, each entry states its version. Before that, only `run` entries did.
    """
    run: Json = {}
    for entry in entries:
        if entry["kind"] == "run":
            run = entry
        version = entry.get("version") or run.get("version") or JOURNAL_VERSION
        for migrate in _JOURNAL_MIGRATIONS[version - 1 :]:
            entry = migrate(entry, run)
        yield entry | {"version": max(version, JOURNAL_VERSION)}


# Checkpoints. A migration gets the policy spec that a weights file carries.


def _policy_1_to_2(policy: Json) -> Json:
    """Version 2 only added keys, and took a missing one to mean what version 1 did."""
    return policy


def _policy_2_to_3(policy: Json) -> Json:
    """Say outright how a policy scales and acts, which earlier versions implied by missing keys."""
    policy = dict(policy)
    if "language" in policy:
        was_rounded = policy.pop("rounded", False)
        return policy | {"base_dtype": "bfloat16" if was_rounded else "float32"}
    policy.pop("compiled", None)
    if policy.get("dynamics"):
        policy["dynamics"] = policy["dynamics"] | {"stochastic": False}
    used_bounds = policy.pop("uses_bounds", False)
    scaling = {
        "boxes": "floats",
        "variance_floor": 1e-8,
        "bytes": "from bounds" if used_bounds else "from 0 to 255",
        "actions": "to bounds" if used_bounds else "unscaled",
    }
    return {"action_mask": False, "head": "usual", **policy, "scaling": scaling, "columns": {}}


_CHECKPOINT_MIGRATIONS = [_policy_1_to_2, _policy_2_to_3]
CHECKPOINT_VERSION = len(_CHECKPOINT_MIGRATIONS) + 1


def current_policy(policy: Json, version: int) -> Json:
    """The policy spec of a checkpoint of `version`, in the current format."""
    for migrate in _CHECKPOINT_MIGRATIONS[version - 1 :]:
        policy = migrate(policy)
    return policy
