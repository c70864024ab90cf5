import re

import pytest
from builders import config_for

from rllib_lite.envs.factory import EnvFactory
from rllib_lite.errors import InputError


@pytest.mark.parametrize(
    ("env", "kwargs", "message"),
    [
        ("CartPol-v1", {}, "Did you mean CartPole-v1?"),
        ("cartpole-v1", {}, "Did you mean CartPole-v1?"),
        ("CartPole", {}, "Did you mean CartPole-v1?"),
        ("LunarLander-v2", {}, "Did you mean LunarLander-v3?"),
        ("nowhere:Env", {}, "the module nowhere, which cannot be imported"),
        ("toy_envs:Countr", {}, "Did you mean Counter?"),
        ("toy_envs:NESTED", {}, "name a function or a class"),
        ("builtins:dict", {}, "returned dict; return a gymnasium.Env"),
        ("CartPole-v1", {"gravity": 3}, "unexpected keyword argument 'gravity'"),
        ("toy_envs:Broken", {}, "missing a required argument: 'how'"),
    ],
)
def test_a_wrong_environment_is_explained(env, kwargs, message):
    with pytest.raises(InputError, match=re.escape(message)):
        EnvFactory.find(config_for(env, **kwargs).env).spaces()


def test_a_module_in_the_working_directory_may_register_an_id(tmp_path, monkeypatch):
    source = "import gymnasium\ngymnasium.register('Mine-v0', 'toy_envs:Counter')\n"
    (tmp_path / "registers_mine.py").write_text(source)
    monkeypatch.chdir(tmp_path)
    env = EnvFactory.find(config_for("registers_mine:Mine-v0", length=8).env).make()
    assert env.unwrapped.length == 8
