"""The `Agent` that is a language model, which plays a text environment turn by turn.

The rest of rllib-lite reaches this package through the four parts that are put together here.
"""

from typing import Any

from rllib_lite.agents.base import Agent
from rllib_lite.config import Config
from rllib_lite.config.sections.language import LanguageConfig
from rllib_lite.language.checks import LanguageChecks
from rllib_lite.language.engine_kinds import engine_for
from rllib_lite.language.monitoring import LanguageMonitor
from rllib_lite.language.offline_data import ExampleConversations
from rllib_lite.language.policies import LanguagePolicies


def language_agent(config: Config, language: LanguageConfig) -> Agent[Any]:
    """The agent of a run whose section `language` is given."""
    if not config.learner.fast_path:
        language = language.model_copy(update={"share_prefixes": False})
    engine = engine_for(language)
    return Agent(
        checks=LanguageChecks(config, language, engine),
        policies=LanguagePolicies(config, language, engine),
        monitor=LanguageMonitor(config, engine),
        offline_data=ExampleConversations(config),
        is_large=engine.runs_in_collector,
        step_name="sampled tokens",
    )
