"""How a function or a method may be called."""

import inspect
from collections.abc import Callable
from inspect import Parameter
from typing import Any

from tests.release.comparison import REQUIRED, plain_default

_POSITIONAL = (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD)
_VARIADIC = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)


def function_parameters(function: Callable[..., Any]) -> list[Parameter]:
    return list(inspect.signature(function).parameters.values())


def method_parameters(cls: type, name: str) -> list[Parameter]:
    """Those after ``self``, with the arguments of the base classes in place of ``*args`` and ``**kwargs``.

    The result is therefore the same whether a class spells its arguments out or passes them on.
    """
    parameters = [Parameter("args", Parameter.VAR_POSITIONAL), Parameter("kwargs", Parameter.VAR_KEYWORD)]
    for base in cls.__mro__:
        if name in vars(base):
            parameters = _passed_on(parameters, _own_parameters(base, name))
    return parameters


def _own_parameters(cls: type, name: str) -> list[Parameter]:
    if cls is object:
        return []
    method = vars(cls)[name]
    if isinstance(method, staticmethod):
        return function_parameters(method.__func__)
    if isinstance(method, classmethod):
        return function_parameters(method.__func__)[1:]
    return function_parameters(getattr(cls, name))[1:]


def _passed_on(own: list[Parameter], inherited: list[Parameter]) -> list[Parameter]:
    kinds = {each.kind for each in own}
    parameters = [each for each in own if each.kind not in _VARIADIC]
    names = {each.name for each in parameters}
    for each in inherited:
        if each.name in names:
            continue
        if each.kind in (*_POSITIONAL, Parameter.VAR_POSITIONAL) and Parameter.VAR_POSITIONAL in kinds:
            parameters.append(each)
        elif each.kind is Parameter.POSITIONAL_OR_KEYWORD and Parameter.VAR_KEYWORD in kinds:
            parameters.append(each.replace(kind=Parameter.KEYWORD_ONLY))
        elif each.kind in (Parameter.KEYWORD_ONLY, Parameter.VAR_KEYWORD) and Parameter.VAR_KEYWORD in kinds:
            parameters.append(each)
    return parameters


def describe_call(parameters: list[Parameter]) -> dict[str, Any]:
    """For each public argument its position, whether it may be named, and its default."""
    positions = [each.name for each in parameters if each.kind in _POSITIONAL]
    description: dict[str, Any] = {}
    required = []
    for each in parameters:
        if each.kind in _VARIADIC:
            description["*" if each.kind is Parameter.VAR_POSITIONAL else "**"] = {}
            continue
        if each.default is Parameter.empty:
            required.append(each.name)
        if not each.name.startswith("_"):
            description[each.name] = _describe_argument(each, positions)
    description[REQUIRED] = required
    return description


def _describe_argument(parameter: Parameter, positions: list[str]) -> dict[str, Any]:
    description: dict[str, Any] = {}
    if parameter.name in positions:
        description["position"] = positions.index(parameter.name)
    if parameter.kind is not Parameter.POSITIONAL_ONLY:
        description["keyword"] = True
    if parameter.default is not Parameter.empty:
        description["default"] = plain_default(parameter.default)
    return description
