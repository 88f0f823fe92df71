"""Who of a team learns, and who acts for whom: freezing, replacing and exporting agents."""

import io
import os
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, cast

import cloudpickle
import numpy as np
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.vec_env import VecEnv, unwrap_vec_normalize

from sb3_ext.core.errors import nearest_hint
from sb3_ext.core.rng import borrowed_rng
from sb3_ext.multiagent import export
from sb3_ext.multiagent.outside_agents import Actor, Partner
from sb3_ext.multiagent.router import Observations
from sb3_ext.multiagent.scaling import Scaling, newest_raw
from sb3_ext.multiagent.split_policy import SplitPolicy
from sb3_ext.multiagent.team_steps import Team
from sb3_ext.multiagent.views import JointObservation, View, layout_of
from sb3_ext.nn.policies.recurrent import RecurrentPolicy
from sb3_ext.persistence.loading import NO_BUFFER, load
from sb3_ext.persistence.model_file import model_preprocessing, save_model
from sb3_ext.spaces.policy_spaces import ObservationAdapter

Source = BaseAlgorithm | str | os.PathLike[str] | Callable[[Any], Any]


def is_team(model: object) -> bool:
    """Whether this is a model with a policy for each agent."""
    return isinstance(model, BaseAlgorithm) and isinstance(model.policy, SplitPolicy)


class Partners:
    """Changes who acts for a model's agents. The outcome is kept in the model's ``SplitPolicy``.

    An agent that is frozen or comes from elsewhere reads raw observations, through statistics of its own.

    :param clears_optimizers: Whether an agent that takes other weights forgets its optimiser's state.
    """

    def __init__(self, model: BaseAlgorithm, clears_optimizers: bool = True) -> None:
        self.policy = cast(SplitPolicy, model.policy)
        self._model = model
        self._clears_optimizers = clears_optimizers

    def frozen_agents(self) -> list[str]:
        """In the agents' order."""
        return [name for name in self.policy.agents if name in self.policy.frozen]

    def functions(self) -> dict[str, Actor]:
        """The partners that are functions, which ``state_dict`` cannot hold as plain data."""
        return {name: each.actor for name, each in self.policy.partners.items() if each.file is None}

    def freeze(self, *names: str) -> None:
        """As a Dual model's ``freeze``."""
        frozen = self.policy.frozen | set(self.known(names))
        self._check_frozen(frozen)
        self._freeze(names)

    def unfreeze(self, *names: str) -> None:
        """As a Dual model's ``unfreeze``."""
        replaced = [name for name in self.known(names) if name in self.policy.partners]
        if replaced:
            raise ValueError(
                f"Agent {replaced[0]!r} was replaced by a function or by another kind of network, which cannot learn here. "
                "Only an agent outside any group can, after it is replaced by an actor of its own architecture."
            )
        self._check_frozen(self.policy.frozen - set(names))
        self.policy.frozen -= set(names)

    def replace(self, name: str, source: Source, source_agent: str | None = None) -> None:
        """As a Dual model's ``replace_agent``."""
        self._check_frozen(self.policy.frozen | set(self.known([name])), replaced=name)
        self.replace_unchecked(name, source, source_agent)

    def export(self, name: str, path: str | os.PathLike[str]) -> None:
        """As a Dual model's ``export_agent``."""
        self.known([name])
        if name in self.policy.partners:
            raise ValueError(f"Agent {name!r} was replaced by a function or by another kind of model. Use that one itself.")
        has_memory = isinstance(self.policy.agents[name], RecurrentPolicy)
        if has_memory or self.policy.views[name].horizon is not None:
            what = "memory" if has_memory else "a time feature"
            raise ValueError(f"Agent {name!r} has {what}, which stock PPO cannot give it. Train it without.")
        if self.policy.obeys_masks and name in self.policy.masks.layouts:
            raise ValueError(
                f"Agent {name!r} obeys action masks, which stock PPO would ignore. Use sb3_ext.raw_policy(model, agent=...)."
            )
        own_obs = self.policy.views[name].part.space
        if ObservationAdapter(own_obs).is_needed or self.policy.action_adapters[name].is_needed:
            raise ValueError(
                f"Agent {name!r} sees {own_obs} and controls {self.policy.split.actions[name].space}, but stock PPO knows no "
                "start, no shape () and no integer Box. Use sb3_ext.raw_policy(model, agent=...)."
            )
        export.write_stock_model(export.as_stock_model(self._model, name, self._scaling_of(name)), Path(path))

    def known(self, names: Sequence[str]) -> Sequence[str]:
        """``names``, if each is an agent's."""
        for name in names:
            if not isinstance(name, str) or name not in self.policy.agents:
                raise ValueError(f"There is no agent {name!r}. {nearest_hint(name, self.policy.agents)}")
        return names

    def _check_frozen(self, frozen: set[str], replaced: str | None = None) -> None:
        if frozen == set(self.policy.agents):
            raise ValueError(
                f"That would freeze every agent, {list(self.policy.agents)}. Unfreeze one first, or pass frozen=[]."
            )
        for group, names in self.policy.groups.items():
            if len({name in frozen for name in names if name not in (*self.policy.partners, replaced)}) > 1:
                raise ValueError(f"The agents {names} share the weights of {group!r}. Freeze and unfreeze them together.")

    def joint_scaling(self) -> Scaling:
        """What the env's normaliser now does to the joint observation."""
        return Scaling.of(model_preprocessing(self._model), self._model.observation_space)

    def _scaling_of(self, name: str) -> Scaling:
        view = self.policy.views[name]
        return view.scaling or self.joint_scaling().of_part(view.part)

    def _freeze(self, names: Sequence[str]) -> None:
        for name in names:
            scaling = self._scaling_of(name)
            if scaling.moments is not None:
                self.policy.views[name].scaling = scaling
            self.policy.frozen.add(name)

    def replace_unchecked(self, name: str, source: Source, source_agent: str | None = None) -> None:
        """As ``replace``, but it may leave no agent to learn."""
        policy = self.policy
        own_view = policy.views[name]
        with borrowed_rng(0, self._model.action_space):  # Loading a model seeds the generators.
            if isinstance(source, (str, os.PathLike)):
                source = load(source, device=self._model.device, custom_objects=NO_BUFFER)
            partner = self._partner_from(name, source, source_agent)
        donor: Any = partner.actor
        their_policy = source.policy if isinstance(source, BaseAlgorithm) else None
        if isinstance(their_policy, SplitPolicy) and (source_agent or name) not in their_policy.partners:
            donor = their_policy.agents[source_agent or name]  # Its copy in the partner may lack the critic.
        is_alone = any(names == [name] for names in policy.groups.values())
        if is_alone and partner.view.horizon == own_view.horizon and export.have_like_actors(donor, policy.agents[name]):
            export.copy_weights(donor, policy.agents[name])
            if self._clears_optimizers:
                policy.agents[name].optimizer.state.clear()
            own_view.scaling = partner.view.scaling
            policy.partners.pop(name, None)
        else:
            policy.partners[name] = partner
        policy.frozen.add(name)

    def _partner_from(self, name: str, source: Source, source_agent: str | None) -> Partner:
        if isinstance(source, BaseAlgorithm) and is_team(source):
            return self._partner_from_team(name, Partners(source), source_agent or name)
        if source_agent is not None:
            raise ValueError(f"source_agent={source_agent!r} needs a Dual model, not {source!r}. Leave it out.")
        if isinstance(source, BaseAlgorithm):
            scaling = Scaling.of(model_preprocessing(source), source.observation_space)
            if scaling.moments is None:
                source, scaling = export.without_extractor(source) or (source, scaling)
            return self._partner(name, as_file(source), scaling, None, f"The {type(source).__name__}")
        if isinstance(source, BasePolicy) or not callable(source):
            raise TypeError(f"Agent {name!r} can be replaced by a model, a zip's path or a function, not by {source!r:.100}.")
        try:
            cloudpickle.dumps(source)
        except Exception as error:  # Each object refuses in a way of its own.
            raise TypeError(
                f"The function for agent {name!r} must be picklable, to be saved with the model: {error}"
            ) from error
        return self._partner(name, source, Scaling(), None, "The function")

    def _partner_from_team(self, name: str, team: "Partners", their_name: str) -> Partner:
        if their_name not in team.policy.agents:
            raise ValueError(
                f"The source has no agent {their_name!r}. Pass one of {list(team.policy.agents)} as source_agent."
            )
        whose = f"The source's agent {their_name!r}"
        theirs = team.policy.partners.get(their_name)
        if theirs is not None:
            return self._partner(name, theirs.file or theirs.actor, theirs.view.scaling, theirs.view.horizon, whose)
        file = as_file(export.as_stock_model(team._model, their_name, Scaling()))
        return self._partner(name, file, team._scaling_of(their_name), team.policy.views[their_name].horizon, whose)

    def _partner(
        self, name: str, actor: Actor | bytes, scaling: Scaling | None, horizon: int | None, whose: str | None = None
    ) -> Partner:
        """A partner from a function or a model's zip. With ``whose``, which names it in errors, it is checked to fit."""
        file = actor if isinstance(actor, bytes) else None
        if isinstance(actor, bytes):
            actor = load(io.BytesIO(actor), device=self._model.device, custom_objects=NO_BUFFER).policy
        view = View(self.policy.views[name].part, horizon, scaling)
        action_space = self.policy.split.actions[name].space
        partner = Partner(name, view, action_space, actor, file)
        if whose is not None:
            self._check_fits(partner, whose)
        return partner

    def _check_fits(self, partner: Partner, whose: str) -> None:
        actor = partner.actor
        if not isinstance(actor, BasePolicy):
            if self.policy.obeys_masks:  # A random observation is no position of the game, and may have no legal move.
                return
            self._model.observation_space.seed(0)
            sample = self.policy.as_batch(self._model.observation_space.sample())[0]
            partner.act(JointObservation(sample, sample, np.zeros(1)), None, np.ones(1, dtype=bool), deterministic=True)
            return
        sees_alike = layout_of(actor.observation_space) == layout_of(partner.view.space)
        if not sees_alike or actor.action_space != self.policy.action_adapters[partner.name].space:
            raise ValueError(
                f"{whose} sees {actor.observation_space} and controls {actor.action_space}, but agent {partner.name!r} sees "
                f"{partner.view.space} and controls {partner.action_space}. Use one that was trained on this agent's spaces."
            )

    def configure(self, partners: Mapping[str, Source] | None, frozen: Sequence[str] | None) -> None:
        """Act on the arguments of these names. A saved agent that is in neither learns again, if it can."""
        if not isinstance(partners or {}, Mapping):
            raise TypeError(f"partners must map agents' names to models, paths or functions, not {partners!r}.")
        partners = partners or {}
        names = self.known([frozen] if isinstance(frozen, str) else list(frozen or ()))
        for name in self.known(list(partners)):
            self.replace_unchecked(name, partners[name])
        if frozen is not None:
            self.policy.frozen &= {*partners, *self.policy.partners}
        self._freeze(names)
        self._check_frozen(self.policy.frozen)

    def predictor_for(self, env: VecEnv, team: Team) -> Callable[..., tuple[np.ndarray, Any]]:
        """``predict`` for the newest observations of ``env``, which it still has raw, and for agents who join late or wait."""
        normalizer = unwrap_vec_normalize(env)
        scaling = self.joint_scaling() if self.policy.reads_raw else None

        def raw_of(obs: Observations) -> Observations | None:
            if scaling is None:
                return None
            raw = newest_raw(obs, normalizer)
            return scaling.invert(obs) if raw is None else raw

        return partial(self.policy.predict_with, raw_of, team=team)

    def state_dict(self) -> dict[str, Any]:
        """Who is frozen, the agents' own statistics, and the partners."""
        policy = self.policy
        partners = {
            name: {
                "file": each.file and np.frombuffer(each.file, np.uint8),
                "scaling": vars(each.view.scaling),
                "horizon": each.view.horizon,
                "memory": each.memory,
            }
            for name, each in policy.partners.items()
        }
        scalings = {name: vars(view.scaling) for name, view in policy.views.items() if view.scaling is not None}
        return {"frozen": self.frozen_agents(), "scalings": scalings, "partners": partners}

    def load_state_dict(self, state: dict[str, Any], functions: Mapping[str, Actor]) -> None:
        """Continue from a ``state_dict`` and the ``functions`` of the same time."""
        policy = self.policy
        policy.frozen = set(state["frozen"])
        policy.partners = {}
        for name, view in policy.views.items():
            view.scaling = Scaling(**state["scalings"][name]) if name in state["scalings"] else None
        for name, saved in state["partners"].items():
            actor = functions[name] if saved["file"] is None else saved["file"].tobytes()
            with borrowed_rng(0, self._model.action_space):
                policy.partners[name] = self._partner(name, actor, Scaling(**saved["scaling"]), saved["horizon"])
            policy.partners[name].memory = saved["memory"]


def as_file(model: BaseAlgorithm) -> bytes:
    """The model's zip, with its statistics."""
    content = io.BytesIO()
    save_model(model, content)
    return content.getvalue()
