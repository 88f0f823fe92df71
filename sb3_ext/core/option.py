"""An option: a policy that runs for some steps once a controller has picked it."""

import os
from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass
from numbers import Integral
from typing import Any, TypeGuard

SKILLS_KEY = "skills"


@dataclass(frozen=True)
class Option:
    """Each function takes one raw observation.

    :param policy: A function that returns an action, an SB3 model, or the path of a model's zip.
    :param is_done: Whether the option has reached its aim, and so ends. Without it, it runs for ``max_steps``.
    :param max_steps: It ends after this many steps in any case.
    :param min_steps: It runs for at least this many, whatever ``is_done`` says.
    :param can_start: Whether the controller may pick it here. By default it always may.
    :param clone: Take ``policy`` for a teacher. A network learns to imitate it when training starts, and acts in its place.
    """

    policy: Any
    is_done: Callable[[Any], bool] | None = None
    max_steps: int = 10
    _: KW_ONLY
    min_steps: int = 1
    can_start: Callable[[Any], bool] | None = None
    clone: bool = False

    def __post_init__(self) -> None:
        if not (
            callable(self.policy) or hasattr(self.policy, "predict") or isinstance(self.policy, (str, os.PathLike, tuple))
        ):
            raise TypeError(f"An option's policy must be a function, an SB3 model or a zip's path, not {self.policy!r}.")
        for name in ("is_done", "can_start"):
            test = getattr(self, name)
            if test is not None and not callable(test):
                raise TypeError(f"An option's {name} must be a function of the observation, or None, not {test!r}.")
        is_whole = isinstance(self.min_steps, Integral) and isinstance(self.max_steps, Integral)
        if not (is_whole and 1 <= self.min_steps <= self.max_steps):
            raise ValueError(
                f"An option needs whole numbers with 1 <= min_steps <= max_steps, not {self.min_steps} and {self.max_steps}."
            )

    def has_succeeded(self, obs: Any) -> bool:
        """Whether it has an end test, and ``obs`` passes it."""
        return self.is_done is not None and bool(self.is_done(obs))

    def has_ended(self, obs: Any, n_steps: int) -> bool:
        """Whether the controller decides again, after ``n_steps`` of this option have led to ``obs``."""
        return n_steps >= self.max_steps or (n_steps >= self.min_steps and self.has_succeeded(obs))


def names_skills(options: object) -> TypeGuard[Mapping[str, Any]]:
    """Whether ``options`` is ready-made skills as data, such as ``{"skills": "push", "gripper": 0, "block": 3}``."""
    return isinstance(options, Mapping) and isinstance(options.get(SKILLS_KEY), str)


def parse_options(options: Any) -> dict[str, Option]:
    """Names with an ``Option``, or the same as a dict."""
    if not isinstance(options, Mapping) or not options or not all(isinstance(name, str) and name for name in options):
        raise TypeError(f"options must be a dict from names to Option objects, or 'fetch', not {options!r}.")
    for name, option in options.items():
        if not isinstance(option, (Option, Mapping)):
            raise TypeError(f"options[{name!r}] is a {type(option).__name__}. Pass Option(policy, is_done, max_steps).")
    return {name: option if isinstance(option, Option) else Option(**option) for name, option in options.items()}
