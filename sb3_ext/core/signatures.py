"""The arguments that a class's constructor takes."""

import inspect
from collections.abc import Callable
from functools import cache

_UNNAMED = (inspect.Parameter.VAR_KEYWORD, inspect.Parameter.VAR_POSITIONAL)


@cache
def arguments_of(child: type) -> dict[str, object]:
    """A constructor's arguments with their types, and those of the parents to which it passes ``**kwargs``."""
    declared: dict[str, list[inspect.Parameter]] = {}
    is_reached = True
    for cls in child.__mro__:
        parameters = _parameters_of(vars(cls)["__init__"]) if "__init__" in vars(cls) else []
        for each in parameters:
            if each.kind not in _UNNAMED and (is_reached or each.name in declared):
                declared.setdefault(each.name, []).append(each)
        if parameters and not any(each.kind is each.VAR_KEYWORD for each in parameters):
            is_reached = False
    return {name: _type_of(parameters) for name, parameters in declared.items()}


def _parameters_of(constructor: Callable[..., None]) -> list[inspect.Parameter]:
    try:
        signature = inspect.signature(constructor, eval_str=True)
    except (NameError, AttributeError):  # An annotation names what only a type checker imports.
        signature = inspect.signature(constructor)
    return list(signature.parameters.values())


def _type_of(parameters: list[inspect.Parameter]) -> object:
    """The nearest annotation in a class and its parents. Without one, the default's type, or else any plain type."""
    for each in parameters:
        if each.annotation is not each.empty and not isinstance(each.annotation, str):
            return each.annotation
    default = parameters[0].default
    if isinstance(default, (bool, str)):
        return type(default)
    if isinstance(default, (int, float)):
        return int | float
    return bool | int | float | str | tuple | dict | None
