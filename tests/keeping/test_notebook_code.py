"""A class that a notebook's cell defines again is edited code, though no file has changed."""

import sys
import types

import gymnasium as gym
import pytest
from below_flow import train, train_to
from runs import brief

from rllib_lite.errors import InputError

CELL = """
import numpy as np
from users_code import OneStep

FACTOR = 1
TABLE = np.array([1.0])
SEEN = []

def bonus(extra=0):
    return extra

class Base(OneStep):
    price = 1

class Shop(Base):
    made = 0

    def __init__(self):
        Shop.made += 1

    def step(self, action):
        SEEN.append(action)
        self.reward = float(1 * FACTOR * self.price * TABLE[0] + bonus())
        return super().step(action)
"""
CONFIG = brief("__main__:Shop")


@pytest.fixture
def run_cell(monkeypatch):
    """Gives a function that runs code in a main module which has no file."""
    notebook = types.ModuleType("__main__")
    monkeypatch.setitem(sys.modules, "__main__", notebook)
    yield lambda code: exec(code, vars(notebook))
    gym.registry.pop("Shop-v0", None)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("float(1 *", "float(2 *"),
        ("FACTOR = 1", "FACTOR = 2"),
        ("price = 1", "price = 2"),
        ("[1.0]", "[2.0]"),
        ("extra=0", "extra=1"),
    ],
)
def test_a_redefined_class_trains_a_new_run(run_cell, old, new):
    run_cell(CELL)
    first = train(CONFIG)
    assert train(CONFIG) == first
    run_cell("# A comment changes nothing.\n" + CELL)
    assert train(CONFIG) == first
    run_cell(CELL.replace(old, new))
    assert (first["eval_return"], train(CONFIG)["eval_return"]) == (1, 2)
    with pytest.raises(InputError, match="older code: __main__:"):
        train(CONFIG, first["run_dir"])


@pytest.mark.parametrize(
    ("definition", "expression"),
    [
        ("k = collections.namedtuple('K', 'p')(VALUE)", "k.p"),
        ("@dataclasses.dataclass(slots=True)\nclass K: p: int\nk = K(VALUE)", "k.p"),
        ("class K(dict): pass\nk = K(p=VALUE)", "k['p']"),
        ("k = collections.defaultdict(lambda: 0, p=VALUE)", "k['p']"),
        ("k = types.SimpleNamespace(f=lambda: VALUE)", "k.f()"),
        ("k = np.vectorize(lambda x: VALUE)", "k(0)"),
        ("class K:\n  def f(self): return self.p\no = K()\no.p = VALUE\nk = o.f", "k()"),
        ("k = {'p': VALUE, 'calls': 0}", "k.update(calls=k['calls'] + 1) or k['p']"),
        ("k = torch.tensor([VALUE])", "k[0]"),
        ("class K(OneStep):\n  if VALUE > 1: reward = 2", "K.reward"),
    ],
    ids=str,
)
def test_any_kind_of_value_counts(run_cell, definition, expression):
    cell = f"""
import collections, dataclasses, types, numpy as np, torch
from users_code import OneStep
{definition}
class Shop(OneStep):
    def __init__(self):
        self.reward = float({expression})
"""
    results = []
    for value in ("1", "1", "2"):
        run_cell(cell.replace("VALUE", value))
        results.append(train(CONFIG))
    assert results[0] == results[1]
    assert results[2]["eval_return"] == 2


def test_an_unfinished_run_goes_on_with_the_new_class(run_cell):
    run_cell(CELL)
    unfinished = train_to(1, CONFIG)
    run_cell(CELL.replace("FACTOR = 1", "FACTOR = 2"))
    finished = train(CONFIG)
    assert (finished["run_dir"], finished["eval_return"]) == (unfinished["run_dir"], 2)


@pytest.mark.parametrize("entry_point", ["Shop", "'__main__:Shop'", "lambda: Shop()"])
@pytest.mark.filterwarnings("ignore:.*Overriding environment")
def test_a_class_that_is_registered(run_cell, entry_point):
    register = f"import gymnasium\ngymnasium.register('Shop-v0', {entry_point})"
    for price in (1, 2):
        run_cell(CELL.replace("price = 1", f"price = {price}") + register)
        assert train(brief("Shop-v0"))["eval_return"] == price
