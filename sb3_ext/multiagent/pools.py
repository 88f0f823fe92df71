"""Several partners for one agent, of which each env draws one for each episode."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from itertools import islice

import numpy as np
from gymnasium import spaces

from sb3_ext.core.checks import check_count
from sb3_ext.core.ranges import Range
from sb3_ext.multiagent.outside_agents import AgentObservation, Memory, Partner, idle_actions
from sb3_ext.multiagent.views import JointObservation, View

NOBODY = -1
"""The member index of an env in which the pool does not play."""
_WIN_RATE_STEP = 0.02
_MIN_WIN_RATE = 0.05
"""A floor for drawing, so that a member that always lost is still drawn sometimes."""


def check_pool_settings(max_size: int, hardness: float) -> None:
    """Raise if ``max_size`` or ``hardness`` is out of range."""
    check_count("max_size", max_size)
    if hardness not in Range(0, 10):
        raise ValueError(f"hardness must be a number from 0 to 10, not {hardness!r}.")


@dataclass(frozen=True)
class PartnerPool:
    """Several partners for one agent, of which each env draws one for each episode.

    A plain list of partners is a pool with the default settings.

    :param members: Models, paths of zips, functions from an observation to an action, or ``"random"``.
    :param max_size: The largest number of members. Once ``self_play`` has filled the pool, each new past self replaces the
        oldest past self.
    :param hardness: From 0 to 10. A member is drawn with a probability proportional to ``win_rate ** hardness``, where its
        recent win rate counts a tie as half a win. At 0 all members are equally likely.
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
    """A ``PartnerPool`` at run time, with the interface of a ``Partner``.

    Its memory is a tuple of each env's member index, followed by the members' own recurrent states.

    :param given: The members that the user listed, which past selves never replace.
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
        """Each member's win rate, as a moving average."""
        self.memory: Memory = None

    @property
    def n_state_arrays(self) -> int:
        """The number of arrays in ``memory``."""
        return 1 + sum(member.n_state_arrays for member in self.members)

    def take_action_bounds(self, action_space: spaces.Space) -> None:
        """Have every member act within ``action_space`` from now on."""
        self.action_space = action_space
        for member in self.members:
            member.take_action_bounds(action_space)

    def add(self, member: Partner) -> None:
        """Add a past self. In a full pool it replaces the oldest past self, and takes over that member's episodes."""
        index = self.n_given + self.n_added % (self.max_size - self.n_given)
        self.members[index : index + 1] = [member]
        self.scores[index : index + 1] = [0.5]
        self.n_added += 1

    def resize(self, max_size: int) -> None:
        """Resize a pool that holds only past selves, keeping the newest. It leaves the episodes that are under way."""
        if max_size == self.max_size:
            return
        oldest = self.n_added % self.max_size if self.n_added > self.max_size else 0
        kept = np.roll(np.arange(len(self.members)), -oldest)[-max_size:].tolist()
        self.members = [self.members[index] for index in kept]
        self.scores = [self.scores[index] for index in kept]
        self.n_added = len(kept)
        self.max_size = max_size
        self.memory = None

    def draw(self, n_envs: int) -> np.ndarray:
        """Draw a member index for each of ``n_envs`` new episodes."""
        bounds = np.cumsum(np.maximum(self.scores, _MIN_WIN_RATE) ** self.hardness)
        return np.searchsorted(bounds, bounds[-1] * np.random.random(n_envs))

    def choices(self, n_envs: int) -> np.ndarray:
        """The index of the member that plays in each training env, or ``NOBODY``."""
        return np.full(n_envs, NOBODY) if self.memory is None else self.memory[0]

    def record(self, env: int, outcome: int) -> None:
        """Update the win rate of the member that just won (1), tied (0) or lost (-1) an episode in a training env."""
        member = NOBODY if self.memory is None else self.memory[0][env]
        if member != NOBODY:
            self.scores[member] += _WIN_RATE_STEP * ((outcome + 1) / 2 - self.scores[member])

    def act(
        self, joint: JointObservation, memory: Memory, starts: np.ndarray, deterministic: bool
    ) -> tuple[np.ndarray, Memory]:
        """Like ``Partner.act``, after drawing a member for each new episode."""
        choices = np.full(len(starts), NOBODY) if memory is None else memory[0].copy()
        is_new = (joint.steps == 0) | (choices == NOBODY)
        if is_new.any():
            choices[is_new] = self.draw(int(is_new.sum()))
        return self.act_as(choices, joint, memory, starts, deterministic)

    def act_as(
        self, choices: np.ndarray, joint: JointObservation, memory: Memory, starts: np.ndarray, deterministic: bool
    ) -> tuple[np.ndarray, Memory]:
        """Like ``act``, with each env's member given in ``choices``. Each member acts for all its envs in one batch."""
        own = AgentObservation.of(self.name, self.view, joint)
        acting = joint.acting.get(self.name)
        on_turn = choices if acting is None else np.where(acting, choices, NOBODY)
        wanted = set(on_turn.tolist())
        actions = idle_actions(self.action_space, len(starts))
        old_states = iter(() if memory is None else memory[1:])
        new_memory = [choices]
        for index, member in enumerate(self.members):
            if member.n_state_arrays or index in wanted:
                own_memory = tuple(islice(old_states, member.n_state_arrays)) or None
                new_memory += member.act_in(on_turn == index, actions, own, own_memory, starts, deterministic) or ()
        return actions, tuple(new_memory)

    def reset_noise(self, n_envs: int) -> None:
        """Draw new gSDE noise for the members that have any."""
        for member in self.members:
            member.reset_noise(n_envs)
