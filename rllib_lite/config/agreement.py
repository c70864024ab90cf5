"""The checks on settings of one section against those of another."""

from collections.abc import Mapping

from rllib_lite.config.outline import Outline
from rllib_lite.config.sections.algorithms import (
    ESTIMATORS,
    BCSettings,
    OfflineSettings,
    PPOSettings,
    SamplingSettings,
    UncheckedSettings,
)


def check_agreement(config: Outline) -> None:
    """Raises `ValueError`, as a validator does."""
    _stored_steps_suit_the_rest(config)
    _logs_suit_the_rest(config)
    _collection_suits_the_rest(config)
    _estimator_suits_the_collection(config)
    _language_suits_the_rest(config)
    _dynamics_suit_the_rest(config)
    _stopping_has_evaluations(config)
    _one_held_out_set(config)
    _filter_suits_the_groups(config)


def _refuse_unused(settings: Mapping[str, object], by: str) -> None:
    for key in (key for key, is_set in settings.items() if is_set):
        raise ValueError(f"{key} does not apply to {by}; leave it out")


def _stored_steps_suit_the_rest(config: Outline) -> None:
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
        "learner.workers above 1": config.learner.workers > 1,
        "learner.bf16": config.learner.bf16 and not config.language,
        "learner.micro_batch_size": config.learner.micro_batch_size,
    }
    _refuse_unused(unused, config.algorithm.type)


def _logs_suit_the_rest(config: Outline) -> None:
    name, is_known = config.algorithm.type, not isinstance(config.algorithm, UncheckedSettings)
    if is_known and isinstance(config.algorithm, OfflineSettings) != bool(config.offline):
        raise ValueError(
            f"{name} learns from its own rollouts; for offline.data, set algorithm.type to bc "
            "or iql"
            if config.offline
            else f"{name} learns from logged steps; name them in offline.data"
        )
    if not (config.offline or config.env.exists):
        raise ValueError("env.id is none, which only a run on offline.data can do with")
    if (
        config.offline
        and config.filter
        and config.filter.metric.startswith(("entropy", "reward_v"))
    ):
        raise ValueError(
            f"filter.metric is {config.filter.metric}, which a logged episode does not have; "
            "give reward, length or module:function"
        )


def _collection_suits_the_rest(config: Outline) -> None:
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
    for key in ("envs", "groups") if rollout.mode == "groups" else ("envs",):
        if rollout.workers > (count := getattr(rollout, key)):
            raise ValueError(
                f"rollout.workers is {rollout.workers} but rollout.{key} is {count}, which "
                f"leaves a worker idle; lower rollout.workers or raise rollout.{key}"
            )


def _estimator_suits_the_collection(config: Outline) -> None:
    if not isinstance(config.algorithm, PPOSettings):
        return
    rollout, estimator = config.rollout, config.algorithm.estimator
    if config.algorithm.ratio == "sequence" and not config.language:
        raise ValueError("algorithm.ratio=sequence is for a language model; leave it out")
    if rollout.mode == "steps" and estimator != "gae":
        raise ValueError(
            f"algorithm.estimator {estimator} needs whole episodes, but rollout.mode is "
            "steps; set rollout.mode=groups or algorithm.estimator=gae"
        )
    if rollout.group_size == 1 and estimator in set(ESTIMATORS) - {"gae", "reinforce++"}:
        raise ValueError(
            f"rollout.group_size is 1, where every {estimator} advantage is zero; give 2 or more"
        )


def _language_suits_the_rest(config: Outline) -> None:
    if not config.language:
        return
    if config.rollout.mode != "groups" and not config.offline:
        raise ValueError("a language model plays whole episodes; set rollout.mode=groups")
    unused = {
        "model": config.model != type(config.model)(),
        "dynamics": config.dynamics,
        "env.action_mask": config.env.action_mask,
        "algorithm.normalize_rewards": isinstance(config.algorithm, PPOSettings)
        and config.algorithm.normalize_rewards,
        "learner.micro_batch_size": config.learner.micro_batch_size,
    }
    _refuse_unused(unused, "a language model")
    if config.offline:
        given = config.offline.model_dump(exclude_defaults=True)
        of_steps = given.keys() - {"data", "data_encoding", "holdout"}
        keys = dict.fromkeys((f"offline.{key}" for key in sorted(of_steps)), True)
        _refuse_unused({**keys, "filter": config.filter}, "example conversations")


def _dynamics_suit_the_rest(config: Outline) -> None:
    if not config.dynamics:
        return
    if (keep := config.storage.keep_rollouts) and keep < config.dynamics.history:
        raise ValueError(
            f"dynamics.history is {config.dynamics.history} but storage.keep_rollouts is "
            f"{keep}; keep at least as many batches as the ensemble is fitted to"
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


def _stopping_has_evaluations(config: Outline) -> None:
    for name, value in config.stop:
        if value is not None and name != "seconds" and not config.can_evaluate:
            raise ValueError(f"stop.{name} goes by evaluations, which need an env.id")
        if value is not None and name != "seconds" and not config.evaluation.every:
            raise ValueError(
                f"stop.{name} goes by periodic evaluations, but evaluation.every is null; "
                "give it a number, such as 10"
            )


def _one_held_out_set(config: Outline) -> None:
    if config.evaluation.stated_holdout and config.evaluation.problems:
        raise ValueError("evaluation.holdout and evaluation.problems are both set; set one to null")
    if config.evaluation.stated_holdout and not config.env.problems:
        raise ValueError(
            "evaluation.holdout is a share of env.problems, which is not set; set that, or "
            "evaluation.holdout=null"
        )


def _filter_suits_the_groups(config: Outline) -> None:
    if not config.filter:
        return
    for key, other in (("num_groups", "groups"), ("group_size", "group_size")):
        value, collected = getattr(config.filter, key), getattr(config.rollout, other)
        if value not in (None, collected):
            raise ValueError(
                f"filter.{key} is {value} but rollout.{other} is {collected}; "
                f"make them equal or leave filter.{key} out"
            )
    if config.filter.min_groups > (most := config.rollout.groups * config.filter.max_rounds):
        raise ValueError(
            f"filter.min_groups is {config.filter.min_groups} but at most {most} groups are "
            "collected; raise filter.max_rounds or rollout.groups"
        )
