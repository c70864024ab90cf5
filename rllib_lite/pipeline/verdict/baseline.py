"""`evaluation.baseline`: a policy of the user's that the trained one is compared with.

It is either a rule (a function from an observation to an action) or another run's weights. This
file checks it before training starts, finds its code, and keeps a copy of its weights.
"""

from pathlib import Path

from rllib_lite.agents.base import Traits
from rllib_lite.agents.stand_ins import BASELINE_SETTING, Rule
from rllib_lite.base.import_strings import import_callable, is_import_string
from rllib_lite.config import Config
from rllib_lite.errors import InputError, StartingWeightsError
from rllib_lite.pipeline.identity import fingerprint
from rllib_lite.storage import Storage
from rllib_lite.storage.layout import baseline_weights_name
from rllib_lite.storage.named_weights import weights_at
from rllib_lite.storage.places import place
from rllib_lite.storage.records import Baseline
from rllib_lite.storage.state_files import (
    copy_weights,
    digest_of_copy,
    first_damage,
    read_policy_spec,
)
from rllib_lite.user_code.definitions import Definitions, is_in_a_notebook
from rllib_lite.user_code.modules import Code, code_of, digests_of
from rllib_lite.workers.agents import agent_for


def rule_of(config: Config) -> Rule | None:
    """Return the baseline if it is a function, else None. Refuses one that cannot be imported."""
    name = config.evaluation.baseline
    return Rule.named(name) if name and is_import_string(name) else None


def baseline_code(config: Config) -> Code:
    """Return the user's modules that a worker needs to play the baseline.

    Refuses weights whose model names code that cannot be imported.
    """
    name = config.evaluation.baseline
    if not name:
        return {}
    if is_import_string(name):
        return code_of([name.partition(":")[0]])
    if not place(name).exists():
        return {}
    storage, weights = weights_at(place(name))
    spec = read_policy_spec(storage.fetch(weights))
    import_strings = agent_for(config).checks.code_named_in(spec)
    try:
        for import_string in import_strings:
            import_callable(import_string, "its config")
    except InputError as error:
        raise InputError(f"{BASELINE_SETTING} is {name}, which cannot play here: {error}") from None
    return code_of([import_string.partition(":")[0] for import_string in import_strings])


def baseline_digests(config: Config) -> dict[str, str]:
    """Return the digests of the baseline's code and weights.

    A baseline that cannot be used has none here, and is refused when the run is opened.
    """
    name = config.evaluation.baseline
    try:
        digests = digests_of(baseline_code(config))
        if name and not is_import_string(name):
            _, weights = weights_at(place(name))
            digests[BASELINE_SETTING] = weights.digest
    except InputError:
        return {}
    return digests


def rule_digest(config: Config) -> str:
    """A digest of the baseline's code, which must be a function."""
    return _rule_digest(str(config.evaluation.baseline), baseline_code(config))


def _rule_digest(name: str, code: Code) -> str:
    definitions = Definitions()
    if name.startswith("__main__:") and is_in_a_notebook():
        definitions.add(name, import_callable(name, BASELINE_SETTING))
    return fingerprint(name, digests_of(code), definitions.digests)


def check_baseline(config: Config, traits: Traits, stored: Baseline | None = None) -> None:
    """Refuse a baseline that does not exist, or whose weights cannot play this run's episodes.

    `traits` are those of the run's environment, and `stored` is the run's copy of the baseline.
    Whether the code of a baseline's model is there is checked by `baseline_code`.
    """
    name = config.evaluation.baseline
    if name and not (config.can_evaluate or config.ends_with_estimate):
        raise InputError(
            f"{BASELINE_SETTING} needs an environment to play in; set env.id or evaluation.env.id"
        )
    if not name or rule_of(config) or _is_only_copy(stored, name):
        return
    if not place(name).exists():
        hint = f" For a function in it, write {Path(name).stem}:NAME" if ".py" in name else ""
        raise InputError(
            f"{BASELINE_SETTING} is {name}, which does not exist; give a run directory, or a "
            f"function from an observation to an action as module:function.{hint}"
        )
    if name.endswith(".py"):
        raise InputError(
            f"{BASELINE_SETTING} is {name}; name a function in it, as {Path(name).stem}:NAME"
        )
    storage, weights = weights_at(place(name))
    try:
        agent_for(config).checks.check_rival(read_policy_spec(storage.fetch(weights)), traits)
    except StartingWeightsError as error:
        raise InputError(
            f"{BASELINE_SETTING} is {name}, whose weights cannot play this run's episodes: "
            f"{error.reason}"
        ) from None


def store_baseline(
    storage: Storage, config: Config, stored: Baseline | None, code: Code
) -> Baseline | None:
    """Return the run's record of the baseline as it is now.

    Another run's weights are copied into `storage`, since that run may prune them. `stored` is
    the record so far, and `code` is the result of `baseline_code`.
    """
    name = config.evaluation.baseline
    if not name:
        return None
    if is_import_string(name):
        return Baseline(name=name, digest=_rule_digest(name, code))
    if _is_only_copy(stored, name):
        return stored
    source, weights = weights_at(place(name))
    digest = fingerprint(digest_of_copy(source, weights), digests_of(code))
    copy = stored.weights if stored and stored.digest == digest else None
    if copy is None or first_damage(storage, copy):
        copy = copy_weights(source, weights, storage, baseline_weights_name(digest))
    return Baseline(name=name, digest=digest, weights=copy)


def _is_only_copy(stored: Baseline | None, name: str) -> bool:
    """Whether the run at `name` is gone, so that the `stored` copy of its weights is to be used."""
    return stored is not None and stored.name == name and not place(name).exists()
