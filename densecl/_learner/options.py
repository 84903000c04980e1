"""Making regularizers from what `wrap` or a checkpoint gives, and reading their options back."""

from collections.abc import Iterable, Iterator, Mapping
from types import NoneType
from typing import Any

import msgspec

from densecl._common.errors import DenseCLError, PluginError, check_choice
from densecl._plugins.registry import registry
from densecl.extend.regularizer import Regularizer

Selection = str | Regularizer | Iterable[str | Regularizer] | Mapping[str, Mapping[str, Any] | None]


class SavedRegularizer(msgspec.Struct):
    """`unsaved` names the options that JSON cannot hold. `chosen` says that densecl chose the strength."""

    options: dict[str, Any] = {}
    unsaved: list[str] = []
    chosen: bool = False


def instances(selection: Selection | None) -> Iterator[Regularizer]:
    if isinstance(selection, Mapping):
        for name, options in selection.items():
            if not isinstance(options, Mapping | None):
                raise DenseCLError(f'Options of {name!r} must be a dict, like {{"strength": 1}}, not {options!r}.')
            yield create_regularizer(name, options or {})
        return
    for item in [selection] if isinstance(selection, (str, Regularizer, type)) else selection or ():
        if not isinstance(item, (str, Regularizer)):
            raise DenseCLError(f"regularizers= takes names or Regularizer instances, not {item!r}.")
        yield create_regularizer(item, {}) if isinstance(item, str) else _noted(item)


def create_regularizer(name: str, options: Mapping[str, Any], kind: type[Regularizer] | None = None) -> Regularizer:
    made: Any = kind or registry().find("regularizer", name)
    if made.automatic:
        raise DenseCLError(f"{name!r} is part of every learner already. Leave it out of regularizers=.")
    for option in options:
        check_choice(f"option of {name!r}:", option, made.options())
    try:
        return _noted(made(**options))
    except Exception as error:
        raise PluginError(f"Regularizer {name!r} could not be created: {error}") from error


def saved_options(regularizer: Regularizer) -> SavedRegularizer:
    """Its options as it was made, but for those that have been assigned since."""
    arguments, now = regularizer._arguments, _attributes(regularizer)
    changed = [name for name in regularizer.options() if now[name] is not arguments.initial[name] and name != "layers"]
    options = regularizer.options() | arguments.given | {name: now[name] for name in changed}
    plain = {name: value for name, value in options.items() if _is_json(value)}
    return SavedRegularizer(plain, [name for name in arguments.given if name not in plain], arguments.chosen)


def _attributes(regularizer: Regularizer) -> dict[str, Any]:
    return {name: getattr(regularizer, name, None) for name in (*regularizer.options(), "layers")}


def _noted(regularizer: Regularizer) -> Regularizer:
    regularizer._arguments.initial = regularizer._arguments.initial or _attributes(regularizer)
    return regularizer


def _is_json(value: object) -> bool:
    if isinstance(value, dict):
        return all(isinstance(key, str) and _is_json(each) for key, each in value.items())
    return (
        all(map(_is_json, value))
        if isinstance(value, (list, tuple))
        else isinstance(value, (str, int, float, NoneType))
    )
