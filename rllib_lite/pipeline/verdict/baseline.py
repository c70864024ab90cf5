"""`evaluation.baseline`: a user's rule or another run, checked before training starts."""

import hashlib
from pathlib import Path

from rllib_lite.agents.base import Traits
from rllib_lite.agents.stand_ins import SETTING, Rule
from rllib_lite.base.import_strings import import_callable, is_import_string
from rllib_lite.config import Config
from rllib_lite.errors import InputError, StartingWeightsError
from rllib_lite.pipeline.identity import fingerprint
from rllib_lite.pipeline.origins import starting_weights, weights_at
from rllib_lite.storage import Storage
from rllib_lite.storage.layout import baseline_weights_name
from rllib_lite.storage.places import place
from rllib_lite.storage.records import Baseline
from rllib_lite.storage.state_files import read_policy_spec
from rllib_lite.user_code.definitions import Definitions, is_in_a_notebook
from rllib_lite.user_code.modules import Code, code_of, digests_of
from rllib_lite.workers.agents import agent_for


def rule_of(config: Config) -> Rule | None:
    """The baseline, if it is a function. One that cannot be imported is refused."""
    name = config.evaluation.baseline
    return Rule.named(name) if name and is_import_string(name) else None


def baseline_code(config: Config) -> Code:
    """The user's modules that a worker needs to play the baseline."""
    name = config.evaluation.baseline
    if not name:
        return {}
    if is_import_string(name):
        return code_of([name.partition(":")[0]])
    if not place(name).exists():
        return {}
    storage, weights = weights_at(place(name))
    named = agent_for(config).checks.code_named_in(read_policy_spec(storage.fetch(weights)))
    try:
        for import_string in named:
            import_callable(import_string, "its config")
    except InputError as error:
        raise InputError(f"{SETTING} is {name}, which cannot play here: {error}") from None
    return code_of([import_string.partition(":")[0] for import_string in named])


def baseline_digests(config: Config) -> dict[str, str]:
    """Of the baseline's code and weights. One that cannot be used is refused in training."""
    name = config.evaluation.baseline
    try:
        digests = digests_of(baseline_code(config))
        if name and not is_import_string(name):
            digests[SETTING] = weights_at(place(name))[1].digest
    except InputError:
        return {}
    return digests


def rule_digest(config: Config) -> str:
    """A digest of the baseline's code, which must be a function."""
    name = str(config.evaluation.baseline)
    definitions = Definitions()
    if name.startswith("__main__:") and is_in_a_notebook():
        definitions.add(name, import_callable(name, SETTING))
    return fingerprint(name, digests_of(baseline_code(config)), definitions.digests)


def check_baseline(config: Config, traits: Traits, kept: Baseline | None = None) -> None:
    """Refuse a baseline that cannot play this run's episodes. `kept` is the run's copy of it."""
    name = config.evaluation.baseline
    if name and not config.can_evaluate:
        raise InputError(
            f"{SETTING} needs an environment to play in; set env.id or evaluation.env.id"
        )
    if not name or rule_of(config) or _stands_in(kept, name):
        return
    if not place(name).exists():
        hint = f" For a function in it, write {Path(name).stem}:NAME" * (".py" in name)
        raise InputError(
            f"{SETTING} is {name}, which does not exist; give a run directory, or a function "
            f"from an observation to an action as module:function.{hint}"
        )
    if name.endswith(".py"):
        raise InputError(f"{SETTING} is {name}; name a function in it, as {Path(name).stem}:NAME")
    storage, weights = weights_at(place(name))
    try:
        agent_for(config).checks.check_rival(read_policy_spec(storage.fetch(weights)), traits)
    except StartingWeightsError as error:
        raise InputError(
            f"{SETTING} is {name}, whose weights cannot play this run's episodes: {error.reason}"
        ) from None
    baseline_code(config)  # Refuses a model whose code is not there.


def kept_baseline(storage: Storage, config: Config, kept: Baseline | None) -> Baseline | None:
    """The baseline as it is now. Another run's weights are copied, since it may prune them."""
    name = config.evaluation.baseline
    if not name:
        return None
    if is_import_string(name):
        return Baseline(name=name, digest=rule_digest(config))
    if _stands_in(kept, name):
        return kept
    content = starting_weights(place(name))
    digest = fingerprint(hashlib.sha256(content).hexdigest(), digests_of(baseline_code(config)))
    if kept and kept.digest == digest and kept.weights and not storage.damage(kept.weights):
        return kept.model_copy(update={"name": name})
    weights = storage.write(baseline_weights_name(digest), content)
    return Baseline(name=name, digest=digest, weights=weights)


def _stands_in(kept: Baseline | None, name: str) -> bool:
    """Whether the run at `name` is gone, and our copy of its weights is to be used."""
    return bool(kept and kept.name == name and not place(name).exists())
