"""Self-play: in some episodes one side learns, while past selves (snapshots of the policies) play the other sides."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, fields

import numpy as np

from sb3_ext.core.checks import check_count
from sb3_ext.core.errors import nearest_hint
from sb3_ext.core.ranges import Range
from sb3_ext.multiagent.pools import NOBODY, Pool, check_pool_settings
from sb3_ext.multiagent.sharing import Groups

SelfPlayOption = bool | Mapping[str, float] | None


@dataclass(frozen=True)
class SelfPlay:
    """The settings under ``self_play=``.

    :param every: The number of steps between two snapshots.
    :param share: The fraction of episodes in which past selves play. In the other episodes, every agent learns.
    :param max_size: The largest number of past selves in each pool.
    :param hardness: As for a ``PartnerPool``.
    """

    every: int = 20_000
    share: float = 0.5
    max_size: int = 16
    hardness: float = 0.0

    def __post_init__(self) -> None:
        check_count("self_play's every", self.every)
        check_pool_settings(self.max_size, self.hardness)
        if self.share not in Range(0, 1):
            raise ValueError(f"self_play's share must be a number from 0 to 1, not {self.share!r}.")

    @classmethod
    def of(cls, option: SelfPlayOption) -> "SelfPlay | None":
        """Parse the ``self_play`` argument, a flag or a dict of settings. ``None`` means that self-play is off."""
        if option is None or isinstance(option, bool):
            return cls() if option else None
        names = [field.name for field in fields(cls)]
        if not isinstance(option, Mapping):
            raise TypeError(f"self_play must be True, or a dict with keys from {names}, not {option!r}.")
        for name in option.keys() - set(names):
            raise ValueError(f"self_play has no setting {name!r}. {nearest_hint(name, names)}")
        # In a config, a count such as 1e5 is a float.
        is_whole = {name: isinstance(value, float) and value.is_integer() for name, value in option.items()}
        return cls(**{name: int(value) if is_whole[name] else value for name, value in option.items()})  # type: ignore[arg-type]

    def draw_members(
        self, pools: Mapping[str, Pool], sides: Sequence[Sequence[str]], is_new: np.ndarray
    ) -> dict[str, np.ndarray]:
        """For each agent, the index of the past self in each env, or ``NOBODY``. Only the envs with ``is_new`` draw."""
        choices = {name: pool.choices(len(is_new)).copy() for name, pool in pools.items()}
        n_new = int(is_new.sum())
        if not n_new:
            return choices
        has_past = np.random.random(n_new) < self.share
        learning_side = np.random.randint(len(sides), size=n_new)
        for index, side in enumerate(sides):
            for name in side:
                if name in pools:
                    choices[name][is_new] = np.where(has_past & (learning_side != index), pools[name].draw(n_new), NOBODY)
        return choices


def sides_of(groups: Groups, left_out: Collection[str] = ()) -> list[list[str]]:
    """The sides of a game, without the agents in ``left_out``. Each group is a side, but in a sole group each agent is."""
    sides = [[name for name in names if name not in left_out] for names in groups.values()]
    if len(groups) == 1:
        return [[name] for name in sides[0]]
    return [side for side in sides if side]
