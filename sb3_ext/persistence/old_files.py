"""Reading the pickles of old SB3 and RL Zoo files, whose modules are gone or whose bytecode is of another Python."""

import base64
import io
import pickle
import pickletools
from typing import Any, TypeGuard

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.utils import FloatSchedule, LinearSchedule

SERIALIZED = ":serialized:"
"""The key under which an entry of SB3's ``data`` holds its pickle, in base64."""
FUNCTION_TYPE = "<class 'function'>"
_OLD_SCHEDULES = {
    *("constant_fn.<locals>.func", "get_linear_fn.<locals>.func", "linear_schedule.<locals>.func"),
    "get_schedule_fn.<locals>.<lambda>",
}
_BUILT_ON_LOAD = ("lr_schedule", "exploration_schedule")


def is_pickled(entry: object) -> TypeGuard[dict[str, Any]]:
    """Whether an entry of SB3's ``data`` is a pickle, and not plain JSON."""
    return isinstance(entry, dict) and SERIALIZED in entry


class OldObject:
    """Takes the attributes of an unpickled object of the old ``gym``. Each old class gets a subclass with the same name."""

    def __init__(self, *_: object) -> None:
        pass

    def __setstate__(self, state: object) -> None:
        if isinstance(state, dict):
            vars(self).update(state)


class _OldGymUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        # An old space's generator is of no use, and NumPy has changed how it pickles one.
        is_old_gym = module.partition(".")[0] == "gym"
        self.has_met_old_gym = is_old_gym or getattr(self, "has_met_old_gym", False)
        if is_old_gym or (self.has_met_old_gym and module.startswith("numpy.random")):
            return type(name, (OldObject,), {})
        return super().find_class(module, name)


def unpickle(content: bytes) -> Any:
    """Like ``pickle.loads``, without needing the old ``gym``. Pass any space that it returns to ``as_gymnasium_space``."""
    return _OldGymUnpickler(io.BytesIO(content)).load()


def as_gymnasium_space(space: Any) -> spaces.Space:
    """The Gymnasium equivalent of an old ``gym`` space from ``unpickle``. Any other value is returned unchanged."""
    if not isinstance(space, OldObject):
        return space
    fields = vars(space)
    match type(space).__name__:
        case "Box":
            return spaces.Box(fields["low"], fields["high"], dtype=np.dtype(fields["dtype"]).type)
        case "Discrete":
            return spaces.Discrete(fields["n"], start=fields.get("start", 0))
        case "MultiDiscrete":
            return spaces.MultiDiscrete(fields["nvec"], start=fields.get("start"))
        case "MultiBinary":
            return spaces.MultiBinary(fields["n"])
        case "Dict":
            return spaces.Dict([(key, as_gymnasium_space(member)) for key, member in fields["spaces"].items()])
    raise ValueError(f"SB3 has no policy for the old gym's {type(space).__name__}. Convert the file where gym is installed.")


def is_old_schedule(content: bytes) -> bool:
    """Whether a pickled function is made only of the closures in which SB3 and RL Zoo once kept their schedules."""
    closures = {argument for _, argument, _ in pickletools.genops(content) if ".<locals>." in str(argument)}
    return bool(closures) and closures <= _OLD_SCHEDULES


def modern_attributes(stock_data: dict[str, Any]) -> dict[str, Any]:
    """``custom_objects`` for those entries of a zip's ``data`` that today's libraries cannot unpickle."""
    attributes: dict[str, Any] = {}
    for name, entry in stock_data.items():
        if not is_pickled(entry):
            continue
        kind = entry.get(":type:", "")
        if kind.startswith("<class 'gym.spaces."):
            attributes[name] = as_gymnasium_space(unpickle(base64.b64decode(entry[SERIALIZED])))
        elif name in _BUILT_ON_LOAD and kind == FUNCTION_TYPE:
            attributes[name] = None
        elif kind == FUNCTION_TYPE:
            schedule = _old_schedule(base64.b64decode(entry[SERIALIZED]))
            if schedule is not None:
                attributes[name] = FloatSchedule(schedule) if name.endswith("_schedule") else schedule
    return attributes


def _old_schedule(content: bytes) -> float | LinearSchedule | None:
    """Rebuild SB3's old constant or RL Zoo's old linear schedule from the one number in its closure, without running it."""
    arguments = [argument for _, argument, _ in pickletools.genops(content)]
    numbers = [argument for argument in arguments if isinstance(argument, float)]
    functions = {argument for argument in arguments if isinstance(argument, str) and ".<locals>." in argument}
    if len(numbers) != 1:
        return None
    functions.discard("get_schedule_fn.<locals>.<lambda>")
    if functions == {"constant_fn.<locals>.func"}:
        return numbers[0]
    is_rl_zoos = "utils.utils" in arguments or "rl_zoo3.utils" in arguments
    if is_rl_zoos and functions == {"linear_schedule.<locals>.func"}:
        return LinearSchedule(numbers[0], 0.0, 1.0)
    return None
