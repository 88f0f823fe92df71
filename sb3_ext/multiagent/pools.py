"""Several partners for one agent, of which each env draws one for each episode."""

import math
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from itertools import islice

import numpy as np
from gymnasium import spaces

from sb3_ext.core.checks import check_count
from sb3_ext.core.ranges import Range
from sb3_ext.multiagent.outside_agents import Memory, Partner, Situation, idle_actions
from sb3_ext.multiagent.views import JointObservation, View

NOBODY = -1
"""In place of a member's number: the pool does not play in this env."""
_SCORE_RATE = 0.02
_LEAST_SCORE = 0.05
"""So that a member which always lost is still tried again."""


def check_pool_settings(max_size: int, hardness: float) -> None:
    """Refuse bad values of those arguments."""
    check_count("max_size", max_size)
    allowed = Range(0, 10)
    if hardness not in allowed or math.isnan(hardness):
        raise ValueError(f"hardness must be a number from 0 to 10, not {hardness!r}.")


@dataclass(frozen=True)
class PartnerPool:
    """Partners for one agent. Each env draws one for each episode. A plain list is a pool with the default settings.

    :param members: Models, paths of zips, functions from an observation to an action, or ``"random"``.
    :param max_size: The most members. When ``self_play`` has filled the pool, the oldest past self makes room.
    :param hardness: A member is drawn in proportion to its recent share of wins to this power, with a draw as half a win.
        At 0 all are alike.
    """

    members: Sequence[object]
    _: KW_ONLY
    max_size: int = 64
    hardness: float = 0.0

    def __post_init__(self) -> None:
        if not isinstance(self.members, (list, tuple)):
            raise TypeError(f"A pool's members must be a list, also if there is only one, not {self.members!r}.")
        check_pool_settings(self.max_size, self.hardness)
        if len(self.members) > self.max_size:
            raise ValueError(f"The pool has {len(self.members)} members, but max_size is {self.max_size}. Raise that.")


class Pool:
    """Acts for an agent as a ``Partner`` does. Its memory is each env's member, and then the members' own memories.

    :param given: The members that stay for good.
    """

    def __init__(
        self, name: str, view: View, action_space: spaces.Space, given: Sequence[Partner], max_size: int, hardness: float
    ) -> None:
        self.name = name
        self.view = view
        self.action_space = action_space
        self.members = list(given)
        self.n_given = len(given)
        self.n_added = 0
        self.max_size = max_size
        self.hardness = hardness
        self.scores = [0.5] * len(given)
        """Each member's moving share of wins."""
        self.memory: Memory = None

    @property
    def n_state_arrays(self) -> int:
        """The length of its memory."""
        return 1 + sum(member.n_state_arrays for member in self.members)

    def add(self, member: Partner) -> None:
        """Take in a past self. If it replaces one, it also finishes that one's episodes."""
        place = self.n_given + self.n_added % (self.max_size - self.n_given)
        self.members[place : place + 1] = [member]
        self.scores[place : place + 1] = [0.5]
        self.n_added += 1

    def resize(self, max_size: int) -> None:
        """For a pool of past selves alone. It keeps the newest, and its episodes under way go on without it."""
        if max_size == self.max_size:
            return
        oldest = self.n_added % self.max_size if self.n_added > self.max_size else 0
        kept = np.roll(np.arange(len(self.members)), -oldest)[-max_size:].tolist()
        self.members = [self.members[place] for place in kept]
        self.scores = [self.scores[place] for place in kept]
        self.n_added = len(kept)
        self.max_size = max_size
        self.memory = None

    def draw(self, n_envs: int) -> np.ndarray:
        """A member's number for each of so many new episodes."""
        bounds = np.cumsum(np.maximum(self.scores, _LEAST_SCORE) ** self.hardness)
        return np.searchsorted(bounds, bounds[-1] * np.random.random(n_envs))

    def choices(self, n_envs: int) -> np.ndarray:
        """The member that plays in each training env."""
        return np.full(n_envs, NOBODY) if self.memory is None else self.memory[0]

    def record(self, env: int, outcome: int) -> None:
        """The agent won (1), drew (0) or lost (-1) the episode that has just ended in a training env."""
        member = NOBODY if self.memory is None else self.memory[0][env]
        if member != NOBODY:
            self.scores[member] += _SCORE_RATE * ((outcome + 1) / 2 - self.scores[member])

    def act(
        self, joint: JointObservation, memory: Memory, starts: np.ndarray, deterministic: bool
    ) -> tuple[np.ndarray, Memory]:
        """As a ``Partner``'s."""
        choices = np.full(len(starts), NOBODY) if memory is None else memory[0].copy()
        is_new = (joint.steps == 0) | (choices == NOBODY)
        if is_new.any():
            choices[is_new] = self.draw(int(is_new.sum()))
        return self.act_as(choices, joint, memory, starts, deterministic)

    def act_as(
        self, choices: np.ndarray, joint: JointObservation, memory: Memory, starts: np.ndarray, deterministic: bool
    ) -> tuple[np.ndarray, Memory]:
        """The same, with each env's member given. Each member acts for all its envs in one batch."""
        situation = Situation.of(self.name, self.view, joint)
        acting = joint.acting.get(self.name)
        on_turn = choices if acting is None else np.where(acting, choices, NOBODY)
        wanted = set(on_turn.tolist())
        actions = idle_actions(self.action_space, len(starts))
        earlier = iter(() if memory is None else memory[1:])
        later = [choices]
        for number, member in enumerate(self.members):
            if member.n_state_arrays or number in wanted:
                own_memory = tuple(islice(earlier, member.n_state_arrays)) or None
                later += member.act_in(on_turn == number, actions, situation, own_memory, starts, deterministic) or ()
        return actions, tuple(later)

    def reset_noise(self, n_envs: int) -> None:
        """Draw new gSDE noise for the members that have any."""
        for member in self.members:
            member.reset_noise(n_envs)
