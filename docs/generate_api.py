"""Writes api.md and plugin-api.md from the docstrings. Run it after changing a public name: `make docs`."""

import annotationlib
import dataclasses
import inspect
import re
import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import densecl
from densecl import extend, metrics

FOLDER = Path(__file__).parent
NOTE = "<!-- Generated from the docstrings by `make docs`. -->"
USER_NAMES = ["wrap", "Head", "Learner", "evaluate", "Report", "HeadInfo", "WithResponses"]
USER_INTRODUCTION = """What a training script uses. [The plugin API](plugin-api.md) has the rest.

In the examples, `model` is a small network whose last layer is `model.head`, with 3 classes. `images` and `masks` are
one batch of four 16×16 images, `loader` is `[(images, masks)]`, and `cl` has wrapped and consolidated the model."""
PLUGIN_INTRODUCTION = """Every name in `densecl.extend`. [Writing a plugin](plugins.md) shows how they fit together. The
base classes and the most used names are also in `densecl` itself."""
COLUMNS = {"Args": "Argument", "Attributes": "Attribute", "Raises": "Raises"}
SELF = "self", "cls"
BORROWED = {
    "Criterion": "The type of a user's own loss, `f(logits, target)`.",
    "hookimpl": "pluggy's marker for a hook implementation. It takes `tryfirst`, `trylast` and `wrapper`.",
    "tree_map": "Applies a function to each leaf of nested tuples, lists and dicts.",
}


def pages() -> dict[str, str]:
    others = sorted(set(densecl.__all__) - {*USER_NAMES, *extend.__all__, "extend", "metrics"})
    functions = {name: each for name, each in vars(metrics).items() if inspect.isfunction(each)}
    user = {name: getattr(densecl, name) for name in USER_NAMES + others}
    user |= {f"metrics.{name}": each for name, each in functions.items()}
    plugin = {name: getattr(extend, name) for name in extend.__all__}
    return {
        "api.md": _page("API", USER_INTRODUCTION, user),
        "plugin-api.md": _page("Plugin API", PLUGIN_INTRODUCTION, plugin),
    }


def _page(title: str, introduction: str, members: dict[str, Any]) -> str:
    entries = [block for name, member in members.items() for block in _entry(name, member)]
    return "\n\n".join([f"# {title}", NOTE, introduction, *entries]) + "\n"


def _entry(name: str, member: Any, level: int = 2) -> Iterator[str]:
    yield f"{'#' * level} {name}"
    if not (inspect.isclass(member) or inspect.isroutine(member) or isinstance(member, property)):
        yield BORROWED[name]
        return
    if signature := _signature(name, member):
        yield f"`{signature}`"
    yield from _blocks(BORROWED.get(name) or inspect.getdoc(member) or "")
    for key in vars(member) if inspect.isclass(member) else ():
        inner = inspect.getattr_static(member, key)
        inner = inner.__func__ if isinstance(inner, classmethod) else getattr(inner, "func", inner)
        public = not key.startswith("_") or key == "__call__"
        if public and (inspect.isfunction(inner) or isinstance(inner, property)) and inner.__doc__:
            yield from _entry(f"{name}.{key}", inner, level + 1)


def _signature(name: str, member: Any) -> str | None:
    """Without types. Of a class, only if users make it: then its docstring has arguments, or it has few fields."""
    if isinstance(member, property) or name in BORROWED:
        return None
    if inspect.isclass(member):
        small = dataclasses.is_dataclass(member) and len(dataclasses.fields(member)) <= 5
        if not small and "Args:" not in (member.__doc__ or ""):
            return None
    function = member.__init__ if inspect.isclass(member) else member
    found = inspect.signature(function, annotation_format=annotationlib.Format.STRING)
    parameters = [each.replace(annotation=each.empty) for key, each in found.parameters.items() if key not in SELF]
    return f"{name}{inspect.Signature(parameters)}".replace("=Ellipsis", "=...")


def _blocks(docstring: str) -> Iterator[str]:
    text, *sections = re.split(r"\n+(Args|Attributes|Returns|Raises|Example):\n", docstring)
    yield text
    for title, body in zip(sections[::2], map(textwrap.dedent, sections[1::2]), strict=True):
        if title == "Example":
            yield f"```pycon\n{body}\n```"
        elif title == "Returns":
            yield f"**Returns:** {body}"
        else:
            rows = [" ".join(row.split()).replace("|", "\\|").split(": ", 1) for row in re.split(r"\n(?=\S)", body)]
            head = f"| {COLUMNS[title]} | {'When' if title == 'Raises' else 'Meaning'} |\n|---|---|"
            yield "\n".join([head, *(f"| `{key}` | {meaning} |" for key, meaning in rows)])


if __name__ == "__main__":
    for file, contents in pages().items():
        (FOLDER / file).write_text(contents, encoding="utf-8")
