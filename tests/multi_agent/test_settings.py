"""What a run makes of a game by itself, and the settings and games that it refuses."""

import pytest
from below_flow import train
from gymnasium.spaces import Box, Discrete
from small_tasks.games import game_config

from rllib_lite import load_config
from rllib_lite.config.sections.multi_agent import MultiAgentConfig
from rllib_lite.envs.factory import EnvFactory
from rllib_lite.errors import EnvError, InputError
from rllib_lite.multi_agent.competition import are_competing
from rllib_lite.multi_agent.games.trial import trial_episodes, try_game
from rllib_lite.multi_agent.roster import Roster
from rllib_lite.pipeline.checks.dry_run import dry_run
from rllib_lite.pipeline.folders import default_run_dir

SMALL = (Box(0, 1, (2,)), Discrete(2))
LARGE = (Box(0, 1, (3,)), Discrete(2))
PENNIES = [[[1, -1], [-1, 1]], [[-1, 1], [1, -1]]]
SHARED_UNTIL_ONE_LEAVES = {
    "movers": list("abcb"),
    "rewards": [dict.fromkeys("abc", 1)] * 4,
    "leaves_after": {"a": 2},
}
SHARED_TURNS = {"movers": ["p_0", "p_1"], "rewards": [{}, {"p_0": 1, "p_1": 1}]}
GHOST = ("env.kwargs={movers: [a, b, a], rewards: [{}, {}, {}], leaves_after: {a: 1}}",)
STALE = ("env.kwargs.movers=[p_1, p_0]", "env.kwargs.rewards=[{}, {}]")


def settled(config, folder):
    return dry_run(config, folder / "run", None, True)["config"]


def test_agents_with_the_same_name_and_spaces_share_a_policy():
    spaces = {"red_0": SMALL, "red_12": SMALL, "blue-0": SMALL, "car0": SMALL, "car1": LARGE}
    roster = Roster.of(MultiAgentConfig(), spaces)
    assert {assignment.name: assignment.agents for assignment in roster.assignments} == {
        "red": ("red_0", "red_12"),
        "blue": ("blue-0",),
        "car0": ("car0",),
        "car1": ("car1",),
    }
    assert [side.name for side in roster.sides] == ["red", "blue", "car"]
    named = Roster.of(MultiAgentConfig(policies={"all": ["red_*", "blue-0"]}), spaces)
    assert [assignment.name for assignment in named.assignments] == ["all", "car0", "car1"]


@pytest.mark.parametrize(
    ("game", "kwargs", "is_competitive"),
    [
        ("Stones", {}, True),
        ("Scripted", SHARED_TURNS, False),
        ("Scripted", SHARED_UNTIL_ONE_LEAVES, False),
        ("Scripted", {"movers": list("ab"), "rewards": [{}, {"b": 1}]}, True),
        ("Matrix", {"payoffs": PENNIES}, True),
        ("Matrix", {"payoffs": [[[1, 0], [0, 1]], [[0, 1], [1, 0]]], "names": ["x", "o"]}, True),
        ("Matrix", {"payoffs": [[[2, 2], [0, 0]], [[0, 0], [1, 1]]]}, False),
        ("Lottery", {"length": 300}, True),
        ("Harvest", {}, False),
        ("Signals", {}, False),
        ("classic/rps-v2", {}, True),
        ("mpe/simple_tag-v4", {}, True),
        ("mpe/simple_push-v3", {}, True),
        ("mpe/simple_reference-v3", {}, False),
    ],
)
def test_random_play_shows_whether_a_game_is_competitive(tmp_path, game, kwargs, is_competitive):
    section = settled(game_config(game, **kwargs), tmp_path)["multi_agent"]
    assert section["opponents"] == (["current", "pool"] if is_competitive else [])


@pytest.mark.parametrize(("length", "is_sparse"), [(25, False), (10, True), (1, True)])
def test_agents_that_never_meet_do_not_compete_by_chance(length, is_sparse):
    for salt in range(5):
        config = game_config("Strangers", length=length, is_sparse=is_sparse, salt=salt)
        game = try_game(EnvFactory.of_run(config))
        assert not are_competing(game, Roster.of(MultiAgentConfig(), game.spaces).sides)


def test_a_team_game_in_the_turn_based_api_is_no_self_play(tmp_path):
    config = load_config({}, "env.id=mpe2.simple_spread_v4:env")
    assert settled(config, tmp_path)["multi_agent"]["opponents"] == []


def test_players_that_always_earn_the_same_are_one_side(tmp_path):
    summary = train(game_config("Doubles"), tmp_path / "doubles")
    assert "info.vs_random.as_1.wins" in summary["eval_info"]
    section = settled(game_config("Doubles", length=100), tmp_path)["multi_agent"]
    assert section["teams"] == [["0", "2"], ["1", "3"]]


def test_players_that_have_only_lost_are_no_allies(tmp_path):
    assert settled(game_config("Lottery", players=4), tmp_path)["multi_agent"]["teams"] == []


def test_a_game_that_outlasts_its_trial_is_not_short(tmp_path):
    movers = [f"p_{number}" for number in range(100)] * 31
    config = game_config("Scripted", movers=movers, rewards=[{}] * len(movers))
    assert settled(config, tmp_path)["algorithm"]["gamma"] == 0.99


def test_a_run_says_what_it_takes_the_game_for(tmp_path, caplog):
    settled(game_config("Scripted", movers=["up", "down"], rewards=[{}, {}]), tmp_path)
    assert "self-play, with the sides [down], [up]. That is a guess" in caplog.text
    assert "It trains the policies down, up." in caplog.text


def test_a_busy_machine_does_not_make_a_game_seem_to_wait():
    episodes = trial_episodes(EnvFactory.of_run(game_config("Interrupted")))
    first, _, third = (next(episodes).step_cost for _ in range(3))
    assert third.seconds < first.seconds / 2


def test_the_same_command_finds_its_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    config = game_config("Stones")
    summary = train(config)
    assert str(default_run_dir(config).absolute()) == summary["run_dir"]
    stored = load_config(f"{summary['run_dir']}/config.yaml")
    assert train(stored, summary["run_dir"]) == summary


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (("Signals", "algorithm={type: dqn}"), "only ppo trains"),
        (("Signals", "rollout.mode=groups"), "does not apply to a PettingZoo"),
        (("Signals", "multi_agent.policies={a: speakr}"), "Did you mean speaker"),
        (("Signals", "multi_agent.policies={a: '*'}"), "give each a policy of its own"),
        (("Stones", "multi_agent.policies={a: '*', b: player_0}"), "to both a and b"),
        (("Stones", "multi_agent.policies={a: {agents: '*', fixed: random}}"), "leave one"),
        (("Stones", "multi_agent={opponents: pool, teams: ['*']}"), "needs two sides"),
        (("Doubles", "multi_agent.teams=[0, 2]"), "leaves out 1, 3"),
        (("Stones", "env.wrappers=[gymnasium.wrappers:FlattenObservation]"), "is Gymnasium's"),
        (("Stale", *STALE), r"1 in self.rewards since its last turn, but last\(\) says 0"),
        (("Scripted", *GHOST), r"turn to a, which is not in self.agents.*_deads_step_first"),
        (("Broken", "env.kwargs.fault=info"), "gave speaker the info 'ok'; give a dict"),
        (("Broken", "env.kwargs.fault=all"), "ended '__all__', which is not in possible_agents"),
        (("Stones", "multi_agent.opponents=pol"), "does not exist. It takes current, pool"),
        (("Stones", "multi_agent.opponents=small_tasks.games:zero"), "opponents, small_tasks"),
        (("Stones", "evaluation.baseline=small_tasks.games:zero"), "return an action of"),
        (("Stones", "env.id=CartPole-v1", "multi_agent.critic=own"), "CartPole-v1 is none"),
        (("classic/tictactoe-v9",), "Did you mean classic/tictactoe-v3"),
        (("Broken", "env.kwargs.fault=four parts"), r"return \(observations, rewards, term"),
        (("Broken", "env.kwargs.fault=shape"), "for listener. That was in step 1"),
        (("Broken", "env.kwargs.fault=stranger"), "not in possible_agents"),
        (("Broken",), "missing a required argument: 'fault'"),
    ],
)
def test_a_mistake_is_named_before_anything_is_stored(tmp_path, settings, message):
    with pytest.raises(InputError, match=message):
        train(game_config(*settings), tmp_path / "run")
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(("fault", "message"), [("nan", "NaN"), ("raises", "KeyError: 'lost'")])
def test_a_failing_game_is_reported_with_its_episode(tmp_path, fault, message):
    with pytest.raises(EnvError, match=f"(?s)(?=.*{message})(?=.*seed 0)"):
        train(game_config("Broken", fault=fault), tmp_path)
