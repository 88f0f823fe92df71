"""An option: a policy that runs for some steps once a controller has picked it."""

import os
from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass
from numbers import Integral
from typing import Any, TypeGuard

SKILLS_KEY = "skills"


@dataclass(frozen=True)
class Option:
    """A temporally extended action: a policy that runs for some steps once the controller has picked it.

    Each of its functions takes one raw observation.

    :param policy: A function that returns an action, an SB3 model, or the path of a model's zip.
    :param is_done: The termination condition: whether the option has reached its goal. Without it, it runs for ``max_steps``.
    :param max_steps: The option ends after this many steps in any case.
    :param min_steps: The option runs for at least this many steps, whatever ``is_done`` says.
    :param can_start: The initiation condition: whether the controller may pick the option. By default it always may.
    :param clone: Treat ``policy`` as a teacher. A network learns to imitate it when training starts, and acts instead of it.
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
        """Whether the option has an ``is_done``, and ``obs`` satisfies it."""
        return self.is_done is not None and bool(self.is_done(obs))

    def has_ended(self, obs: Any, n_steps: int) -> bool:
        """Whether the controller decides again, after ``n_steps`` of this option have led to ``obs``."""
        return n_steps >= self.max_steps or (n_steps >= self.min_steps and self.has_succeeded(obs))


def names_skills(options: object) -> TypeGuard[Mapping[str, Any]]:
    """Whether ``options`` names a built-in set of skills, as in ``{"skills": "push", "gripper": 0, "block": 3}``."""
    return isinstance(options, Mapping) and isinstance(options.get(SKILLS_KEY), str)


def parse_options(options: Any) -> dict[str, Option]:
    """Check a mapping from names to options, and build an ``Option`` from each value that is a dict of its arguments."""
    if not isinstance(options, Mapping) or not options or not all(isinstance(name, str) and name for name in options):
        raise TypeError(f"options must be a dict from names to Option objects, or 'fetch', not {options!r}.")
    for name, option in options.items():
        if not isinstance(option, (Option, Mapping)):
            raise TypeError(f"options[{name!r}] is a {type(option).__name__}. Pass Option(policy, is_done, max_steps).")
    return {name: option if isinstance(option, Option) else Option(**option) for name, option in options.items()}
