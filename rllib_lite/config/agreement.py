"""The checks that span several sections of a config, such as the algorithm against the rollout.

`Config` in schema.py runs them after each section has passed its own checks.
"""

from collections.abc import Mapping

from rllib_lite.config.fields import ConfigFields
from rllib_lite.config.sections.algorithms import (
    ESTIMATORS,
    BCSettings,
    OfflineSettings,
    PPOSettings,
    SamplingSettings,
    UncheckedSettings,
)


def check_agreement(config: ConfigFields) -> None:
    """Raise `ValueError` at the first conflict between sections, as a pydantic validator does."""
    _check_multi_agent(config)
    _check_sampling_algorithm(config)
    _check_offline_data(config)
    _check_rollout(config)
    _check_estimator(config)
    _check_language(config)
    _check_dynamics(config)
    _check_stop_rules(config)
    _check_held_out_set(config)
    _check_filter(config)


def _refuse_unused(is_set_by_key: Mapping[str, object], ignored_by: str) -> None:
    """Refuse the first key with a true value, as a setting that `ignored_by` has no use for."""
    for key, is_set in is_set_by_key.items():
        if is_set:
            raise ValueError(f"{key} does not apply to {ignored_by}; leave it out")


def _check_multi_agent(config: ConfigFields) -> None:
    if not config.multi_agent:
        return
    if config.algorithm.type != "ppo":
        raise ValueError(
            f"algorithm.type is {config.algorithm.type}, but only ppo trains the agents of a "
            "PettingZoo environment; leave it out"
        )
    unused = {
        "language": config.language,
        "offline": config.offline,
        "dynamics": config.dynamics,
        "filter": config.filter,
        "rollout.mode=groups": config.rollout.mode == "groups",
        "algorithm.estimator": not config.algorithm.has_critic,
        "env.problems": config.env.problems,
        "evaluation.problems": config.evaluation.problems,
        "env.backend=envpool": config.env.backend == "envpool",
    }
    _refuse_unused(unused, "a PettingZoo environment")


def _check_sampling_algorithm(config: ConfigFields) -> None:
    """Refuse what an algorithm that samples from a replay buffer or offline data would ignore."""
    if not isinstance(config.algorithm, SamplingSettings):
        return
    unused = {
        "language": config.language and not isinstance(config.algorithm, BCSettings),
        "dynamics": config.dynamics,
        "filter": config.filter and not config.offline,
        "rollout.mode=groups": config.rollout.mode == "groups" and not config.language,
        "rollout.overlap": config.rollout.overlap and config.offline,
        "model.memory": config.model.memory,
        "model.initial_log_std": config.model.initial_log_std and config.algorithm.head != "usual",
        "learner.workers above 1": config.learner.learners > 1 and not config.language,
        "learner.bf16": config.learner.bf16 and not config.language,
        "learner.micro_batch_size": config.learner.micro_batch_size,
    }
    _refuse_unused(unused, config.algorithm.type)


def _check_offline_data(config: ConfigFields) -> None:
    name = config.algorithm.type
    if not isinstance(config.algorithm, UncheckedSettings):
        is_offline_algorithm = isinstance(config.algorithm, OfflineSettings)
        if config.offline and not is_offline_algorithm:
            raise ValueError(
                f"{name} learns from its own rollouts; for offline.data, set algorithm.type to bc "
                "or iql"
            )
        if is_offline_algorithm and not config.offline:
            raise ValueError(f"{name} learns from logged steps; name them in offline.data")
    if not (config.offline or config.env.exists):
        raise ValueError("env.id is none, which only a run on offline.data can do with")
    if config.offline and config.filter:
        metric = config.filter.metric
        # The prefixes of entropy, entropy_variance and reward_variance.
        if metric.startswith(("entropy", "reward_v")):
            raise ValueError(
                f"filter.metric is {metric}, which a logged episode does not have; "
                "give reward, length or module:function"
            )


def _check_rollout(config: ConfigFields) -> None:
    rollout = config.rollout
    if rollout.mode == "steps" and config.filter and not config.offline:
        raise ValueError(
            "a filter compares whole episodes in groups, but rollout.mode is steps; "
            "set rollout.mode=groups or filter=null"
        )
    if config.env.backend == "envpool" and (rollout.mode != "steps" or config.env.problems):
        raise ValueError(
            "EnvPool cannot reset to a given seed or problem, which groups and env.problems "
            "need; set env.backend=gymnasium"
        )
    if config.env.backend == "envpool" and (config.env.wrappers or config.env.action_mask):
        raise ValueError("EnvPool takes no wrappers and gives no masks; set env.backend=gymnasium")


def _check_estimator(config: ConfigFields) -> None:
    if not isinstance(config.algorithm, PPOSettings):
        return
    rollout = config.rollout
    estimator = config.algorithm.estimator
    if config.algorithm.ratio == "sequence" and not config.language:
        raise ValueError("algorithm.ratio=sequence is for a language model; leave it out")
    if rollout.mode == "steps" and estimator != "gae":
        raise ValueError(
            f"algorithm.estimator {estimator} needs whole episodes, but rollout.mode is "
            "steps; set rollout.mode=groups or algorithm.estimator=gae"
        )
    group_estimators = set(ESTIMATORS) - {"gae", "reinforce++"}
    if rollout.group_size == 1 and estimator in group_estimators:
        raise ValueError(
            f"rollout.group_size is 1, where every {estimator} advantage is zero; give 2 or more"
        )


def _check_language(config: ConfigFields) -> None:
    if not config.language:
        only_for_language = {
            "learner.sharding": config.learner.sharding != "none",
            "rollout.gpus": config.rollout.gpus != "shared",
        }
        _refuse_unused(only_for_language, "a policy that is no language model")
        return
    if config.learner.sharding != "none" and config.learner.workers == "auto":
        raise ValueError(
            "learner.sharding divides the model among learner.workers, which is auto; give the "
            "number of GPUs that are to train"
        )
    if config.rollout.mode != "groups" and not config.offline:
        raise ValueError("a language model plays whole episodes; set rollout.mode=groups")
    algorithm = config.algorithm
    normalizes_rewards = isinstance(algorithm, PPOSettings) and algorithm.normalize_rewards
    default_model = type(config.model)()
    unused = {
        "model": config.model != default_model,
        "dynamics": config.dynamics,
        "env.action_mask": config.env.action_mask,
        "algorithm.normalize_rewards": normalizes_rewards,
        "learner.micro_batch_size": config.learner.micro_batch_size,
    }
    _refuse_unused(unused, "a language model")
    if config.offline:
        changed_fields = config.offline.model_dump(exclude_defaults=True).keys()
        logged_step_fields = changed_fields - {"data", "data_encoding", "holdout"}
        logged_step_keys = {f"offline.{field}": True for field in sorted(logged_step_fields)}
        _refuse_unused({**logged_step_keys, "filter": config.filter}, "example conversations")


def _check_dynamics(config: ConfigFields) -> None:
    if not config.dynamics:
        return
    keep_rollouts = config.storage.keep_rollouts
    if keep_rollouts and keep_rollouts < config.dynamics.history:
        raise ValueError(
            f"dynamics.history is {config.dynamics.history} but storage.keep_rollouts is "
            f"{keep_rollouts}; keep at least as many batches as the ensemble is fitted to"
        )
    if config.dynamics.train_policy_on == "imagined" and config.env.action_mask:
        raise ValueError("imagined steps have no mask; set dynamics.train_policy_on=real")
    bootstraps = config.algorithm.has_critic and not config.filter and not config.model.memory
    if config.dynamics.train_policy_on == "imagined" and not bootstraps:
        raise ValueError(
            "imagined rollouts start and stop in mid-episode, so they need "
            "algorithm.estimator=gae, no filter and no model.memory; change those, or set "
            "dynamics.train_policy_on=real"
        )


def _check_stop_rules(config: ConfigFields) -> None:
    """Every stop rule but the time limit needs periodic evaluations."""
    for name, value in config.stop:
        if value is None or name == "seconds":
            continue
        if not config.can_evaluate:
            raise ValueError(f"stop.{name} goes by evaluations, which need an env.id")
        if not config.evaluation.every:
            raise ValueError(
                f"stop.{name} goes by periodic evaluations, but evaluation.every is null; "
                "give it a number, such as 10"
            )


def _check_held_out_set(config: ConfigFields) -> None:
    if config.evaluation.stated_holdout and config.evaluation.problems:
        raise ValueError("evaluation.holdout and evaluation.problems are both set; set one to null")
    if config.evaluation.stated_holdout and not config.env.problems:
        raise ValueError(
            "evaluation.holdout is a share of env.problems, which is not set; set that, or "
            "evaluation.holdout=null"
        )


def _check_filter(config: ConfigFields) -> None:
    if not config.filter:
        return
    for filter_key, rollout_key in (("num_groups", "groups"), ("group_size", "group_size")):
        expected = getattr(config.filter, filter_key)
        collected = getattr(config.rollout, rollout_key)
        if expected not in (None, collected):
            raise ValueError(
                f"filter.{filter_key} is {expected} but rollout.{rollout_key} is {collected}; "
                f"make them equal or leave filter.{filter_key} out"
            )
    max_groups = config.rollout.groups * config.filter.max_rounds
    if config.filter.min_groups > max_groups:
        raise ValueError(
            f"filter.min_groups is {config.filter.min_groups} but at most {max_groups} groups are "
            "collected; raise filter.max_rounds or rollout.groups"
        )
