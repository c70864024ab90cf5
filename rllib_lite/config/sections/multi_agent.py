"""The `multi_agent` section of a config: who plays which agents of a PettingZoo environment."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, field_validator, model_validator

from rllib_lite.base.import_strings import is_import_string
from rllib_lite.config.section import NAME_PATTERN, Section, Texts

CURRENT = "current"
POOL = "pool"
RANDOM = "random"
"""The opponents that have a name of ours. `RANDOM` is also a fixed policy."""


def _as_names(value: object) -> object:
    """Let one agent stand for a list of one, and a number for the agent of that name."""
    names = value if isinstance(value, list | tuple) else [value]
    return [str(name) if type(name) is int else name for name in names]


AgentNames = Annotated[tuple[str, ...], BeforeValidator(_as_names), Field(min_length=1)]
"""Names of agents, in which * stands for any text."""


def names_a_run(player: str) -> bool:
    """Whether a fixed policy or an opponent is another run's weights."""
    return player not in (CURRENT, POOL, RANDOM) and not is_import_string(player)


class PolicyConfig(Section):
    """One entry of `multi_agent.policies`."""

    agents: AgentNames
    """The agents that the policy plays."""
    fixed: str | None = Field(None, min_length=1)
    """What plays them in place of a policy that is trained: random, module:function or a run."""

    @model_validator(mode="before")
    @classmethod
    def _in_short(cls, value: Any) -> Any:
        """Accept the agents alone."""
        return {"agents": value} if isinstance(value, str | int | list | tuple) else value

    @field_validator("fixed")
    @classmethod
    def _is_no_opponent(cls, value: str | None) -> str | None:
        if value in (CURRENT, POOL):
            raise ValueError(
                "that is for multi_agent.opponents; give random, module:function or a run directory"
            )
        return value


class MultiAgentConfig(Section):
    """The `multi_agent` section. A run gets one by itself if its environment is PettingZoo's."""

    policies: dict[Annotated[str, Field(pattern=NAME_PATTERN)], PolicyConfig] = Field({})
    """By a policy's name, the agents that share it. Of the other agents, those share one that have
    the same spaces and the same name apart from a number."""
    critic: Literal["own", "central"] = "own"
    """What a policy's critic sees: the agent's own observation, or the whole game (MAPPO)."""
    opponents: Texts = ()
    """Whom a competitive game is trained against: current, pool, random, module:function or a run.
    Each episode draws one entry of a list. none trains and scores all agents together."""
    teams: tuple[AgentNames, ...] = ()
    """The sides of a competitive game, each as a list of agents. By default, agents are on one side
    if their names differ only in a number, unless all do."""
    pool_size: int = Field(8, ge=2, le=64)
    """The most earlier weights that a competitive run keeps as opponents."""

    @field_validator("opponents", mode="before")
    @classmethod
    def _none_is_no_opponent(cls, value: object) -> object:
        return () if value in (None, [None], ["none"]) or str(value).lower() == "none" else value

    @property
    def fixed_players(self) -> dict[str, list[str]]:
        """By the key of their setting, the players that no weights of this run stand behind."""
        return {
            "multi_agent.policies": [each.fixed for each in self.policies.values() if each.fixed],
            "multi_agent.opponents": [
                name for name in self.opponents if name not in (CURRENT, POOL)
            ],
        }
