"""Lists the public surface, a fact a line. Print it into surface.txt at each release."""

import dataclasses
import inspect
from importlib import import_module
from pathlib import Path

import typer

import unpad
from unpad.cli.app import COMMANDS, build_app
from unpad.decoding.options import GenerationOptions
from unpad.server import app, metrics, settings

MODEL = Path(__file__).with_name("model")
MODULES = ("unpad", "unpad.errors", "unpad.nn", "unpad.hf")
# What calls return, and what is imported from further inside.
NAMES = {
    "unpad.decoding.results": ("Result", "Output", "Piece", "Usage", "Classification"),
    "unpad.engine": ("Stats",),
    "unpad.state.budget": ("Plan",),
    "unpad.text": ("Tokenizer",),
    "unpad.jobs.ray": ("process",),
}


def facts():
    yield from python_names()
    yield from (f"option {f.name}" for f in dataclasses.fields(GenerationOptions))
    yield from flags()
    with unpad.LLM(MODEL, threads=1) as llm:
        yield from (f"LLM().{name}" for name in vars(llm) if not name.startswith("_"))
        for route in app.build_app(llm, settings.ServerSettings("model"))._app.routes:
            yield from (f"route {method} {route.path}" for method in sorted(route.methods))
        for line in metrics.Metrics(llm).render().decode().splitlines():
            if line.startswith("# TYPE unpad"):
                yield f"metric {line.removeprefix('# TYPE ')}"


def python_names():
    for module in map(import_module, MODULES):
        for name in getattr(module, "__all__", None) or [n for n in dir(module) if n[0] != "_"]:
            yield from described(f"{module.__name__}.{name}", getattr(module, name))
    for module, names in NAMES.items():
        for name in names:
            yield from described(name, getattr(import_module(module), name), returned=True)


def described(name, thing, returned=False):
    """Users never construct what is only `returned`."""
    if not inspect.isclass(thing):
        yield from parameters(name, thing)
    elif issubclass(thing, Exception):
        yield from (f"{name} is a {base.__name__}" for base in thing.__mro__[1:-2])
    else:
        if dataclasses.is_dataclass(thing):
            yield from (f"{name}.{field.name}" for field in dataclasses.fields(thing))
        for member in dir(thing):
            value = getattr(thing, member)
            wanted = not member.startswith("_") or (member == "__init__" and not returned)
            if wanted and isinstance(value, property):
                yield f"{name}.{member}"
            elif wanted and callable(value) and getattr(value, "__module__", "")[:5] == "unpad":
                yield from parameters(f"{name}.{member}", value)


def parameters(name, function):
    listed = [p for p in inspect.signature(function).parameters.values() if p.name != "self"]
    stars = {inspect.Parameter.VAR_POSITIONAL: "*", inspect.Parameter.VAR_KEYWORD: "**"}
    required = [p.name for p in listed if p.default is p.empty and p.kind not in stars]
    yield f"{name}({', '.join(required)})"
    for place, each in enumerate(listed):
        if each.kind in stars:
            yield f"{name} takes {stars[each.kind]}"
        elif each.default is not each.empty:
            where = "" if each.kind is each.KEYWORD_ONLY else f" at {place}"
            yield f"{name} takes {each.name}={each.default!r}{where}"


def flags():
    for name, command in typer.main.get_command(build_app(list(COMMANDS))).commands.items():
        yield f"unpad {name} needs {' '.join(p.name for p in command.params if p.required)}"
        for each in command.params:
            value = "" if getattr(each, "is_flag", False) else " VALUE"
            yield from (f"unpad {name} {flag}{value}" for flag in each.opts + each.secondary_opts)


if __name__ == "__main__":
    print(*facts(), sep="\n")
