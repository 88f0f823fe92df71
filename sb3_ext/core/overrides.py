"""The one rule for when user code may inspect a training loop or change the policy.

A class is declared ``trusted`` if its own methods do neither. A subclass, from any module, keeps that trust for each method
that it does not override. Loops take their fast paths unless ``overrides`` finds user code.
"""

import inspect
from collections.abc import Callable, Collection
from typing import TypeVar
from weakref import WeakKeyDictionary, WeakSet

_Code = TypeVar("_Code", bound=Callable[..., object])

_BARE_ATTRIBUTES = frozenset(vars(type("Bare", (), {}))) | {
    "__abstractmethods__",
    "_abc_impl",
    "__firstlineno__",
    "__static_attributes__",
}
"""The attributes that Python gives a class whose body is empty."""

_methods_of: WeakKeyDictionary[type, dict[str, object]] = WeakKeyDictionary()
_trusted_functions: WeakSet[Callable[..., object]] = WeakSet()


def trusted(code: _Code) -> _Code:
    """Declare a class's present methods, or a function that replaces a method on an instance, safe for the fast paths."""
    if isinstance(code, type):
        methods = inspect.getmembers(code, lambda member: inspect.isfunction(member) or isinstance(member, property))
        _methods_of[code] = {name: method for name, method in methods if not name.startswith("__")}
    else:
        _trusted_functions.add(code)
    return code


def overrides(instance: object, *names: str, besides: Collection[str] = ()) -> bool:
    """Whether any of the named methods differs from that of the nearest ``trusted`` class. True if there is no such class.

    This detects a subclass's or a mixin's method, and one that was replaced on the class or on the instance.

    :param names: The methods to check, by default all methods and properties of the trusted class but dunders.
    :param besides: Methods to skip, which are meant to be overridden by code that keeps the same promise.
    """
    cls = type(instance)
    declared = next((parent for parent in cls.__mro__ if parent in _methods_of), None)
    if declared is None:
        return True
    methods = _methods_of[declared]
    methods = {name: methods[name] for name in names or methods if name not in besides}
    # A class that follows the trusted one among the bases is still reached through super().
    if any(methods.keys() & vars(parent) for parent in cls.__mro__ if parent not in declared.__mro__):
        return True
    attributes = vars(instance)
    # An instance attribute cannot shadow a property, and the property may store its value under the same name.
    replaced = [name for name in methods.keys() & attributes if not isinstance(methods[name], property)]
    if any(attributes[name] not in _trusted_functions for name in replaced):
        return True
    return any(getattr(cls, name) is not method for name, method in methods.items())


def acting_type(instance: object) -> type:
    """The type of ``instance``. An empty subclass of a ``trusted`` class counts as that class."""
    own = type(instance)
    if not _is_bare(own):
        return own
    parent = next(cls for cls in own.__mro__ if not _is_bare(cls))
    return parent if parent in _methods_of else own


def _is_bare(cls: type) -> bool:
    return _BARE_ATTRIBUTES.issuperset(vars(cls))
