import json
import re
from pathlib import Path

import pydantic
import pytest

from rllib_lite import load_config
from rllib_lite.config import Config
from rllib_lite.config.explaining import walk_fields
from rllib_lite.config.kinds import Kind, kind_of
from rllib_lite.config.loading import config_text
from rllib_lite.config.sections.algorithms import settings_class
from rllib_lite.errors import InputError
from rllib_lite.recipes import recipe_paths

TEXT = "# Größe\nseed: 010\nenv:\n  id: CartPole-v1\nalgorithm:\n  learning_rate: 3e-4\n"


def load_text(tmp_path, text, *overrides):
    path = tmp_path / "my run.yaml"
    path.write_bytes(text if isinstance(text, bytes) else text.encode())
    return load_config(path, *overrides)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_files_read_the_same_however_they_were_saved(tmp_path, encoding, newline):
    config = load_text(tmp_path, TEXT.replace("\n", newline).encode(encoding))
    assert (config.name, config.seed, config.algorithm.learning_rate) == ("my-run", 10, 0.0003)


def test_scalars_in_kwargs_keep_their_meaning_through_a_saved_config(tmp_path):
    kwargs = "{a: 1e-3, b: no, c: '1e3', d: 2026-01-02, e: 1_000, f: 12:30, g: null, h: '010'}"
    config = load_text(tmp_path, TEXT, f"env.kwargs={kwargs}")
    expected = [0.001, "no", "1e3", "2026-01-02", 1000, "12:30", None, "010"]
    assert list(config.env.kwargs.values()) == expected
    assert load_text(tmp_path, config_text(config)) == config


def test_codes_stay_text_and_merge_keys_merge(tmp_path):
    kwargs = "{a: &a {x: 0x1F, y: .5e3, z: 0o7}, b: {<<: *a, z: 2026-01-02 10:00:00}}"
    assert load_text(tmp_path, TEXT, f"env.kwargs={kwargs}").env.kwargs == {
        "a": {"x": "0x1F", "y": 500.0, "z": "0o7"},
        "b": {"x": "0x1F", "y": 500.0, "z": "2026-01-02 10:00:00"},
    }


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (TEXT + "seed: 2\n", "line 7: the key seed is already set on line 2"),
        ("env:\n  id: a\n  id: b\n", "line 3: the key id is already set on line 2"),
        ("env:\n\tid: a\n", "line 2: a tab"),
        ("env: [a\nseed: 1\n", "line 2"),
        ("", "holds no `key: value` settings"),
        ("- a\n", "holds no `key: value` settings"),
        ("seed: 1\n", "env.id is missing"),
        (b"\x00\x81\xff", "is not text"),
        ("a: &a [*a]\n", "refers to itself"),
        ("env: !!python/object/apply:os.getcwd []\n", "could not determine a constructor"),
        (TEXT + "version: 3\n", "format version 3, and this rllib-lite reads up to 2"),
    ],
)
def test_a_bad_file_is_explained(tmp_path, text, message):
    with pytest.raises(InputError, match=re.escape(message)):
        load_text(tmp_path, text)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("filter.ratio=1.5", "filter.ratio is 1.5; give a share between 0 and 1"),
        ("algorithm.gama=0.9", "algorithm.gama is not a setting. Did you mean algorithm.gamma?"),
        ("gamma=0.9", "Did you mean algorithm.gamma?"),
        ("rolout.envs=2", "Did you mean rollout?"),
        ("multi_agent.policies.prey.fixed=random", "prey.agents is missing. The agents that the"),
        ("multi_agent.policies.prey.agnts=a", "Did you mean multi_agent.policies.prey.agents?"),
        ('env.wrappers=[{"id":"a:B","kwrgs":{}}]', "Did you mean env.wrappers.0.kwargs?"),
        ('evaluation.env.wrappers=[{"kwargs":{}}]', "wrappers.0.id is missing. A wrapper as"),
        ("iterations=-1", "iterations is -1; give 0 or more"),
        ("iterations=true", "iterations is true; give a number"),
        ("algorithm.gamma=0,9", "with a point for decimals"),
        ("algorithm.learning_rate=.nan", "give a finite number"),
        ("learner.device=gpu", "learner.device is \"gpu\"; give 'auto', 'cpu' or 'cuda'"),
        ("algorithm.estimator=grp", "Did you mean grpo?"),
        ("env=CartPole-v1", "it is a section"),
        ("name=../up", "use up to 80 letters"),
        ("seed", "write KEY=VALUE"),
        ("rollout.mode=steps", "set rollout.mode=groups or filter=null"),
        ("rollout.mode=steps filter=null", "grpo needs whole episodes"),
        ("rollout.group_size=1", "every grpo advantage is zero"),
        ("filter.group_size=4", "rollout.group_size is 8"),
        ("filter.strategy=top_k", "set filter.k"),
        ("filter.k=2", "filter.k has no effect"),
        ("filter.min_groups=17", "raise filter.max_rounds"),
    ],
)
def test_a_bad_setting_names_the_key_and_the_way_out(overrides, message):
    with pytest.raises(InputError, match=re.escape(message)):
        load_config("cartpole-grpo", *overrides.split())


def test_a_mistyped_recipe_gets_the_nearest():
    with pytest.raises(InputError, match=r"Did you mean cartpole-ppo\?"):
        load_config("cartpol-ppo")


def test_overrides_apply_in_order_and_leave_their_source_alone():
    source = {"env": {"id": "CartPole-v1"}}
    config = load_config(source, "seed=1", "env.kwargs.a=[1]", "model.hidden=[8]", "seed=2")
    assert (config.seed, config.env.kwargs, config.model.hidden) == (2, {"a": [1]}, (8,))
    assert source == {"env": {"id": "CartPole-v1"}}
    with pytest.raises(pydantic.ValidationError, match="frozen"):
        config.seed = 3


@pytest.mark.parametrize("name", recipe_paths())
def test_every_recipe_loads_and_says_what_it_is(name):
    assert load_config(name).name == name
    assert recipe_paths()[name].read_text().startswith("# ")


def test_every_setting_is_described_and_documented():
    page = (Path(__file__).parents[2] / "docs/configuration.md").read_text()
    fields = dict(walk_fields(Config))
    for key, field in fields.items():
        assert field.description, key
        if not any(other.startswith(f"{key}.") for other in fields):
            parts = key.split(".")
            kinds = {kind_of(fields[".".join(parts[: n + 1])]) for n in range(len(parts))}
            kind = next(iter(kinds - {Kind.DEFINING}), Kind.DEFINING)
            assert f"| `{key}` | {kind} |" in page
            assert " ".join(field.description.split()) in page


@pytest.mark.parametrize("name", ["sac", "dqn", "bc", "iql"])
def test_every_algorithms_page_has_its_settings(name):
    page = (Path(__file__).parents[2] / f"docs/{name}.md").read_text()
    for key, field in settings_class({"type": name}).model_fields.items():
        if key not in ("type", "window"):
            row = f"`algorithm.{key}` | {kind_of(field)} | `{json.dumps(field.default)}` | "
            assert row + " ".join(field.description.split()) in page
