"""The public surface as JSON. As a program, prints it: a release keeps that among the samples."""

import enum
import importlib
import inspect
import json
import re

import typer.main
from pydantic import BaseModel

MODULES = "flows tasks testing loggers config cluster data filters envs policies algorithms"
ONLY = {"rllib_lite.tasks.Run": {"config", "checkpoint", "path"}, "rllib_lite.tasks.Outcome": set()}
"""Classes of which no more is public than these."""


def parameters(function):
    found = inspect.signature(getattr(function, "fn", function)).parameters.values()
    return [
        [
            p.name,
            p.kind.name,
            None if p.default is p.empty else re.sub(" at 0x.*>", ">", repr(p.default)),
        ]
        for p in found
        if p.name != "self"
    ]


def members(name, value):
    if not inspect.isclass(value):
        yield name, parameters(value) if callable(value) and ".testing." not in name else []
        return
    own = [base for base in value.__mro__ if base.__module__.startswith("rllib_lite")]
    plain = issubclass(value, BaseModel | enum.Enum) or name == "rllib_lite.tasks.Run"
    built = not plain and any("__init__" in vars(base) for base in own)
    yield name, parameters(value.__init__) if built else []
    for base in value.__mro__[1:] if issubclass(value, Exception) else ():
        yield f"{name} is {base.__name__}", []
    names = {key for base in own for key in vars(base) if not key.startswith(("_", "model_"))}
    names |= set(getattr(value, "model_fields", ())) | set(getattr(value, "__members__", ()))
    for key in sorted(names & ONLY.get(name, names)):
        member = getattr(value, key, None)
        yield (
            f"{name}.{key}",
            parameters(member) if inspect.isroutine(member) and callable(member) else [],
        )


def surface():
    from rllib_lite import errors
    from rllib_lite.cli.commands import app
    from rllib_lite.config import Config
    from rllib_lite.config.explaining import walk_fields
    from rllib_lite.flows import deployments
    from rllib_lite.recipes import recipe_paths

    found = {}
    for module in ["rllib_lite", *(f"rllib_lite.{name}" for name in MODULES.split())]:
        for name in getattr(loaded := importlib.import_module(module), "__all__", ()):
            found.update(members(f"{module}.{name}", getattr(loaded, name)))
    for name, value in vars(errors).items():
        if not name.startswith("_") and getattr(value, "__module__", "") == errors.__name__:
            found.update(members(f"rllib_lite.errors.{name}", value))
    for name in ("train", "evaluate", "retrain", "sweep"):
        found[f"deployment {name}"] = parameters(getattr(deployments, name))
    for name, command in typer.main.get_command(app).commands.items():
        arguments = [one for one in command.params if not one.opts[0].startswith("-")]
        found[f"command {name}"] = [
            [str(at), "ARGUMENT", None if one.required else ""] for at, one in enumerate(arguments)
        ]
        for one in (one for one in command.params if one not in arguments):
            found |= {f"command {name} {flag}": [] for flag in one.opts + one.secondary_opts}
    for key, field in walk_fields(Config):
        if not isinstance(field.default, BaseModel):
            found[f"setting {key} = {field.default!r}"] = []
    return found | {f"recipe {name}": [] for name in recipe_paths()}


if __name__ == "__main__":
    lines = (f" {json.dumps(name)}: {json.dumps(value)}" for name, value in surface().items())
    print("{\n" + ",\n".join(lines) + "\n}")
