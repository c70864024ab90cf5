"""Either kind of policy. transformers is imported only for a language model."""

from typing import Any

from rllib_lite.import_strings import require_extra
from rllib_lite.policies.policy import Policy


def policy_from(blueprint: dict[str, Any]) -> Any:
    """With the weights still to be loaded."""
    kind = language_policy() if "language" in blueprint else Policy
    return kind.from_blueprint(blueprint)


def language_policy() -> Any:
    require_extra("llm", "transformers", "peft")
    from rllib_lite.policies.language.policy import LanguagePolicy

    return LanguagePolicy
