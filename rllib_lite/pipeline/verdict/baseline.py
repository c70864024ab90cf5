"""`evaluation.baseline`: a user's rule or another run, checked before training starts."""

import hashlib
from pathlib import Path

from rllib_lite.agents import agent_for
from rllib_lite.agents.base import Traits
from rllib_lite.agents.stand_ins import SETTING, Rule
from rllib_lite.config import Config
from rllib_lite.errors import InputError, StartingWeightsError
from rllib_lite.import_strings import import_callable, is_import_string
from rllib_lite.pipeline.identity import fingerprint
from rllib_lite.pipeline.origins import starting_weights, weights_at
from rllib_lite.storage import Storage
from rllib_lite.storage.layout import baseline_weights_name
from rllib_lite.storage.places import place
from rllib_lite.storage.records import Baseline
from rllib_lite.storage.state_files import read_blueprint
from rllib_lite.user_code.definitions import Definitions, is_in_a_notebook
from rllib_lite.user_code.modules import Code, code_of, digests_of


def rule_of(config: Config) -> Rule | None:
    """The baseline, if it is a function. One that cannot be imported is refused."""
    name = config.evaluation.baseline
    return Rule.named(name) if name and is_import_string(name) else None


def rule_code(config: Config) -> Code:
    """The modules that a worker needs to call the baseline, if that is a function."""
    name = config.evaluation.baseline
    return code_of([name.partition(":")[0]]) if name and is_import_string(name) else {}


def rule_digest(config: Config) -> str:
    """A digest of the baseline's code, which must be a function."""
    name = str(config.evaluation.baseline)
    definitions = Definitions()
    if name.startswith("__main__:") and is_in_a_notebook():
        definitions.add(name, import_callable(name, SETTING))
    return fingerprint(name, digests_of(rule_code(config)), definitions.digests)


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
        agent_for(config).check_rival(read_blueprint(storage.fetch(weights)), traits)
    except StartingWeightsError as error:
        raise InputError(
            f"{SETTING} is {name}, whose weights cannot play this run's episodes: {error.reason}"
        ) from None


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
    digest = hashlib.sha256(content).hexdigest()
    if kept and kept.digest == digest and kept.weights and not storage.damage(kept.weights):
        return kept.model_copy(update={"name": name})
    weights = storage.write(baseline_weights_name(digest), content)
    return Baseline(name=name, digest=digest, weights=weights)


def _stands_in(kept: Baseline | None, name: str) -> bool:
    """Whether the run at `name` is gone, and our copy of its weights is to be used."""
    return bool(kept and kept.name == name and not place(name).exists())
