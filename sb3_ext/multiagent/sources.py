"""Building a ``Partner`` or a ``Pool`` from what a user passes, and converting them to and from plain data."""

import io
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, cast

import cloudpickle
import numpy as np
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.policies import BasePolicy

from sb3_ext.core.rng import borrowed_rng
from sb3_ext.multiagent import export
from sb3_ext.multiagent.kernel_actor import kernel_actor_of
from sb3_ext.multiagent.outside_agents import RANDOM, Actor, Partner
from sb3_ext.multiagent.pools import PartnerPool, Pool
from sb3_ext.multiagent.scaling import Scaling
from sb3_ext.multiagent.sharing import names_in
from sb3_ext.multiagent.split_policy import SplitPolicy
from sb3_ext.multiagent.views import JointObservation, View, layout_of
from sb3_ext.persistence.loading import NO_BUFFER, load
from sb3_ext.persistence.model_file import ZipPath, model_preprocessing, save_model
from sb3_ext.spaces.masks import choice_counts

OneSource = BaseAlgorithm | str | os.PathLike[str] | Callable[..., Any]
Source = OneSource | Sequence[OneSource] | PartnerPool


def is_team(model: object) -> bool:
    """Whether this is a model with a policy for each agent."""
    return isinstance(model, BaseAlgorithm) and isinstance(model.policy, SplitPolicy)


def as_file(model: BaseAlgorithm) -> bytes:
    """The bytes of the model's zip, which includes its normaliser's statistics."""
    content = io.BytesIO()
    save_model(model, content)
    return content.getvalue()


def joint_scaling(model: BaseAlgorithm) -> Scaling:
    """The normalisation that is currently applied to the model's observations."""
    return Scaling.of(model_preprocessing(model), model.observation_space)


def scaling_of(model: BaseAlgorithm, name: str) -> Scaling:
    """The normalisation of one agent's observations: its own snapshot, or else its part of the env's current statistics."""
    view = cast(SplitPolicy, model.policy).views[name]
    return view.scaling or joint_scaling(model).of_part(view.part)


class ViewSettings(NamedTuple):
    """The arguments of the ``View`` through which a partner reads its agent's raw observations."""

    scaling: Scaling | None = Scaling()
    horizon: int | None = None
    identity: np.ndarray | None = None

    @classmethod
    def of(cls, view: View) -> "ViewSettings":
        return cls(view.scaling, view.horizon, view.identity)

    @classmethod
    def from_state(cls, saved: Mapping[str, Any]) -> "ViewSettings":
        return cls(Scaling(**saved["scaling"]), saved["horizon"], saved.get("identity"))

    def state_dict(self) -> dict[str, Any]:
        identity = {} if self.identity is None else {"identity": self.identity}
        return {"scaling": vars(self.scaling), "horizon": self.horizon, **identity}


class PartnerBuilder:
    """Builds partners for the agents of ``model``. Partners that come from the same policy share one copy of it."""

    def __init__(self, model: BaseAlgorithm) -> None:
        self._model = model
        self._policy = cast(SplitPolicy, model.policy)
        self._models: dict[str, BaseAlgorithm] = {}
        self._files: dict[BasePolicy, bytes] = {}
        self._actors: dict[bytes, BasePolicy] = {}

    def build(self, name: str, source: Source, source_agent: str | None = None) -> Partner | Pool:
        """The partner or pool that ``source`` describes, checked against the spaces of agent ``name``."""
        if not isinstance(source, (list, tuple, PartnerPool)):
            return self.partner_from(name, self.loaded(source), source_agent)
        pool = source if isinstance(source, PartnerPool) else PartnerPool(source)
        if not pool.members:
            raise ValueError(f"The pool of agent {name!r} is empty. List at least one model, zip, function or 'random'.")
        members = []
        for number, member in enumerate(pool.members, 1):
            try:
                members.append(self.member_from(name, self.loaded(member), source_agent))
            except (TypeError, ValueError) as error:
                error.args = (f"Member {number} of the pool of agent {name!r}: {error}",)
                raise
        return self.pool(name, members, pool.max_size, pool.hardness)

    def pool(self, name: str, members: Sequence[Partner], max_size: int, hardness: float) -> Pool:
        """A pool of partners that are already built."""
        view = View(self._policy.views[name].part)
        return Pool(name, view, self._policy.split.actions[name].space, members, max_size, hardness)

    def loaded(self, source: Any) -> Any:
        """Load ``source`` if it is a path, and otherwise return it unchanged."""
        if not isinstance(source, (str, os.PathLike)) or source == RANDOM:
            return source
        path = os.fspath(source)
        if path not in self._models:
            self._models[path] = self._load(path)
        return self._models[path]

    def _load(self, path: ZipPath) -> BaseAlgorithm:
        with borrowed_rng(0, self._model.action_space):  # Loading a model seeds the global generators.
            return load(path, device=self._model.device, custom_objects=NO_BUFFER, verbose=0)

    def member_from(self, name: str, source: Any, source_agent: str | None) -> Partner:
        """Like ``partner_from``, for a member of a pool. Members run on kernels where they can."""
        partner = self.partner_from(name, source, source_agent)
        if isinstance(partner, Pool):
            raise TypeError("Its agent is itself played by a pool. List that pool's members instead.")
        return _on_kernels(partner)

    def partner_from(self, name: str, source: Any, source_agent: str | None) -> Partner | Pool:
        """A checked partner from a model, a function or ``RANDOM``. It is a pool if a pool plays the source's agent."""
        with borrowed_rng(0, self._model.action_space):
            if is_team(source):
                return self._from_team(name, source, self.their_agent(name, source.policy, source_agent))
            if source_agent is not None:
                raise ValueError(f"source_agent={source_agent!r} needs a Dual model, not {source!r}. Leave it out.")
            if isinstance(source, BaseAlgorithm):
                scaling = joint_scaling(source)
                if scaling.moments is None:
                    source, scaling = export.without_extractor(source) or (source, scaling)
                return self._checked(
                    self.partner(name, as_file(source), ViewSettings(scaling)), f"The {type(source).__name__}"
                )
            _check_is_actor(name, source)
            return self._checked(self.partner(name, source, ViewSettings()), "The function")

    def their_agent(self, name: str, team: SplitPolicy, source_agent: str | None) -> str:
        """The agent of ``team`` that replaces ``name``: by default the one with the same name, or else the same group."""
        own_group = next(group for group, names in self._policy.groups.items() if name in names)
        for candidate in [name, own_group] if source_agent is None else [source_agent]:
            if candidate in names_in(team.groups):
                return name if name in team.named(candidate) else team.named(candidate)[0]
        raise ValueError(
            f"The source has no agent {source_agent or name!r}. Pass one of {names_in(team.groups)} as source_agent."
        )

    def _from_team(self, name: str, model: BaseAlgorithm, their_name: str) -> Partner | Pool:
        team = cast(SplitPolicy, model.policy)
        whose = f"The source's agent {their_name!r}"

        def copy_of(partner: Partner) -> Partner:
            return self._checked(self.partner(name, partner.file or partner.actor, ViewSettings.of(partner.view)), whose)

        theirs = team.partners.get(their_name)
        if isinstance(theirs, Pool):
            return self.pool(name, [_on_kernels(copy_of(each)) for each in theirs.members], theirs.max_size, theirs.hardness)
        if theirs is not None:
            return copy_of(theirs)
        return self._checked(self.copy_of_agent(name, model, their_name), whose)

    def copy_of_agent(self, name: str, model: BaseAlgorithm, their_name: str) -> Partner:
        """A partner that acts as an agent's own policy does now."""
        team = cast(SplitPolicy, model.policy)
        policy = team.agents[their_name]
        if policy not in self._files:
            self._files[policy] = as_file(export.as_stock_model(model, their_name, Scaling()))
        settings = ViewSettings.of(team.views[their_name])._replace(scaling=scaling_of(model, their_name))
        return self.partner(name, self._files[policy], settings)

    def past_self(self, name: str, donor: str) -> Partner:
        """A snapshot of the model's own agent ``donor``, as a member for the pool of agent ``name``."""
        return _on_kernels(self.copy_of_agent(name, self._model, donor))

    def partner(self, name: str, actor: Actor | bytes, settings: ViewSettings) -> Partner:
        """A partner from a function, ``RANDOM`` or the bytes of a model's zip. Its spaces are not checked."""
        file = actor if isinstance(actor, bytes) else None
        if isinstance(actor, bytes):
            if actor not in self._actors:
                self._actors[actor] = self._load(io.BytesIO(actor)).policy
            actor = self._actors[actor]
        view = View(self._policy.views[name].part, settings.horizon, settings.scaling, settings.identity)
        with borrowed_rng(0, self._model.action_space):
            return Partner(name, view, self._policy.split.actions[name].space, actor, file)

    def _checked(self, partner: Partner, whose: str) -> Partner:
        actor = partner.actor
        space = partner.action_space
        if isinstance(actor, BasePolicy):
            sees_alike = layout_of(actor.observation_space) == layout_of(partner.view.space)
            if not sees_alike or actor.action_space != self._policy.action_adapters[partner.name].space:
                raise ValueError(
                    f"{whose} sees {actor.observation_space} and controls {actor.action_space}, but agent {partner.name!r} "
                    f"sees {partner.view.space} and controls {space}. Use one that was trained on this agent's spaces."
                )
        elif isinstance(actor, str):
            if not (choice_counts(space) or space.is_bounded()):  # type: ignore[attr-defined]
                raise ValueError(f"Random play needs bounded actions, but agent {partner.name!r} controls {space}.")
        elif not self._policy.obeys_masks:  # With masks, a random observation may have no legal action to try.
            self._model.observation_space.seed(0)
            sample = self._policy.as_batch(self._model.observation_space.sample())[0]
            partner.act(JointObservation(sample, sample, np.zeros(1)), None, np.ones(1, dtype=bool), deterministic=True)
        return partner

    def pool_from_state(
        self, name: str, saved: Mapping[str, Any], files: Sequence[bytes], functions: Mapping[str, Actor]
    ) -> Pool:
        """The inverse of ``pool_state``."""
        members = []
        for index, member in enumerate(saved["members"]):
            actor = functions[member_key(name, index)] if member["file"] is None else files[member["file"]]
            members.append(_on_kernels(self.partner(name, actor, ViewSettings.from_state(member))))
        pool = self.pool(name, members, saved["max_size"], saved["hardness"])
        pool.n_given = saved["n_given"]
        pool.n_added = saved["n_added"]
        pool.scores = list(saved["scores"])
        pool.memory = saved["memory"] and tuple(saved["memory"])
        return pool


def member_key(name: str, index: int) -> str:
    """The key of a pool's member in ``Partners.functions()``."""
    return f"{name}[{index}]"


def pool_state(pool: Pool, files: dict[bytes, int]) -> dict[str, Any]:
    """A pool as plain data. Each member's zip is stored as an index, and added to ``files``, which maps zips to indices."""
    members = [
        {"file": member.file and files.setdefault(member.file, len(files)), **ViewSettings.of(member.view).state_dict()}
        for member in pool.members
    ]
    settings = {name: getattr(pool, name) for name in ("n_given", "n_added", "max_size", "hardness", "memory")}
    return {"members": members, "scores": list(pool.scores), **settings}


def _on_kernels(partner: Partner) -> Partner:
    partner.kernels = kernel_actor_of(partner.actor)
    return partner


def _check_is_actor(name: str, source: object) -> None:
    if isinstance(source, str):
        return
    if isinstance(source, BasePolicy) or not callable(source):
        raise TypeError(f"Agent {name!r} can be replaced by a model, a zip's path or a function, not by {source!r:.100}.")
    try:
        cloudpickle.dumps(source)
    except Exception as error:  # Pickling can raise any type of error.
        raise TypeError(f"The function for agent {name!r} must be picklable, to be saved with the model: {error}") from error
