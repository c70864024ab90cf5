"""PettingZoo's parallel and turn-based environments behind one interface. Needs no torch."""

from rllib_lite.envs.factory import EnvFactory
from rllib_lite.multi_agent.games.base import Game
from rllib_lite.multi_agent.games.converted import ConvertedGame, is_converted
from rllib_lite.multi_agent.games.parallel import ParallelGame
from rllib_lite.multi_agent.games.turn_based import TurnBasedGame


def open_game(factory: EnvFactory, limit: int | None = None) -> Game:
    """A new environment of `factory`, for the caller to close.

    Its episodes are cut off after `limit` steps, unless `env.max_episode_steps` ends them sooner.
    """
    env = factory.make_game()
    try:
        return _game_class(env)(env, factory.config.max_episode_steps, limit)
    except BaseException:
        env.close()
        raise


def _game_class(env: object) -> type[Game]:
    if hasattr(env, "agent_iter"):
        return TurnBasedGame
    return ConvertedGame if is_converted(env) else ParallelGame
