"""Observations with an extra entry, for a critic or a buffer. An observation that is not a dict is wrapped in one."""

from typing import Any

from gymnasium import spaces

_WHOLE = "_observation"


def space_with(space: spaces.Space, key: str, extra: spaces.Space) -> spaces.Dict:
    """The space of ``with_extra``'s results."""
    return spaces.Dict({**(space.spaces if isinstance(space, spaces.Dict) else {_WHOLE: space}), key: extra})


def with_extra(obs: Any, key: str, extra: Any) -> dict[str, Any]:
    """``obs`` with ``extra`` under ``key``."""
    return {**obs, key: extra} if isinstance(obs, dict) else {_WHOLE: obs, key: extra}


def split_extra(obs: Any, key: str) -> tuple[Any, Any]:
    """The inverse of ``with_extra``. The extra is ``None`` if ``obs`` has none."""
    if not isinstance(obs, dict) or key not in obs:
        return obs, None
    if len(obs) == 2 and _WHOLE in obs:
        return obs[_WHOLE], obs[key]
    return {name: value for name, value in obs.items() if name != key}, obs[key]
