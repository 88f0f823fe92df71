"""Setting an env's attribute on the wrapper or simulator that owns it. Env workers import this, so it imports no torch.

SB3's ``set_attr`` writes to the outermost wrapper, and Gymnasium's ``set_wrapper_attr`` to the first one that forwards reads.
Neither reaches the env inside an adapter.
"""

from collections.abc import Iterable, Iterator
from functools import reduce

from sb3_ext.core.errors import nearest_hint
from sb3_ext.envs.foreign.proxies import ForeignSimulator

# Attributes that hold the inner env in Gymnasium's and PettingZoo's wrappers, and in Shimmy's, MaMuJoCo's and our adapters.
_INNER_NAMES = (
    *("env", "parallel_env", "aec_env", "single_agent_env", "gym_env", "_env"),
    *("assistive_env", "tower", "_simulator"),
)


def _layers(env: object) -> Iterator[object]:
    """``env`` and all that it wraps or adapts, outermost first."""
    layer: object | None = env
    while layer is not None:
        yield layer
        members = getattr(layer, "__dict__", {})
        layer = next((members[name] for name in _INNER_NAMES if name in members), None)


def _owner_of(env: object, name: str) -> object | None:
    """The outermost layer that defines the first part of the dotted ``name``, rather than forwarding it."""
    first_name = name.partition(".")[0]
    for layer in _layers(env):
        if isinstance(layer, ForeignSimulator):
            return layer  # The host process searches the layers below.
        if first_name in getattr(layer, "__dict__", ()) or hasattr(type(layer), first_name):
            return layer
    return None


def _hint(name: str, holders: Iterable[object]) -> str:
    return nearest_hint(name, {each for holder in holders for each in dir(holder) if not each.startswith("_")})


def why_not_adjustable(env: object, name: str) -> str | None:
    """Why ``adjust`` cannot set ``name``, or ``None`` if it can. Raising instead would end the env's subprocess."""
    member = _owner_of(env, name)
    parts = name.split(".")
    if member is None:
        return f"The env has no attribute or method {parts[0]!r}. {_hint(parts[0], _layers(env))}"
    if isinstance(member, ForeignSimulator):
        return None if member.ask("can_adjust", name) else f"The env has no attribute or method {name!r}. Check its name."
    for depth, part in enumerate(parts):
        holder = member
        if not hasattr(holder, part):
            return f"{'.'.join(['The env', *parts[:depth]])} has no {part!r}. {_hint(part, [holder])}"
        member = getattr(holder, part)
    declared = getattr(type(holder), parts[-1], None)
    if isinstance(declared, property) and declared.fset is None:
        return "It is a property without a setter. Name what it is computed from."
    return None


def adjust(env: object, name: str, value: object) -> None:
    """Set the attribute ``name`` to ``value``, or if it is a method, call it with ``value``."""
    owner = _owner_of(env, name)
    if isinstance(owner, ForeignSimulator):
        owner.ask("adjust", name, value)
        return
    *path, key = name.split(".")
    holder = reduce(getattr, path, owner)
    present = getattr(holder, key)
    if callable(present):
        present(value)
    else:
        setattr(holder, key, value)
