"""Who of a team learns, and who acts for whom: freezing, replacing and exporting agents."""

import io
import os
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import cloudpickle
import numpy as np
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.vec_env import VecEnv, unwrap_vec_normalize

from sb3_ext.algorithms.on_policy.base import OnPolicyBase
from sb3_ext.algorithms.on_policy.natural.optimizers import kfacs_of
from sb3_ext.algorithms.on_policy.team import export
from sb3_ext.base.errors import nearest_hint
from sb3_ext.base.policy_spaces import ObservationAdapter
from sb3_ext.common.loading import NO_BUFFER, load
from sb3_ext.common.memory.policies import RecurrentPolicy
from sb3_ext.common.model_file import ModelFile, model_preprocessing, save_model
from sb3_ext.common.partners import Partner
from sb3_ext.common.rng import borrowed_rng
from sb3_ext.common.scaling import Scaling, newest_raw
from sb3_ext.common.split_policy import SplitPolicy
from sb3_ext.common.team import Team
from sb3_ext.common.views import JointObservation, View, layout_of


class Roster(OnPolicyBase):
    """An agent that is frozen or comes from elsewhere reads raw observations, through statistics of its own."""

    policy: SplitPolicy  # type: ignore[assignment]
    _partner_functions: Mapping[str, Any] = {}  # In SB3's part of the file, which is pickled.

    @property
    def frozen_agents(self) -> list[str]:
        """The agents that do not learn, replaced ones included."""
        return [name for name in self.policy.agents if name in self.policy.frozen]

    def freeze(self, *names: str) -> None:
        """Stop these agents' learning. They go on sampling actions, and keep the observation statistics of this moment."""
        frozen = self.policy.frozen | set(self._known(names))
        self._check_roster(frozen)
        self._freeze(names)

    def unfreeze(self, *names: str) -> None:
        """Let these agents learn again. They still keep their own statistics, so that their inputs do not jump."""
        for name in (name for name in self._known(names) if name in self.policy.partners):
            raise ValueError(
                f"Agent {name!r} was replaced by a function or by another kind of network, which cannot learn here. "
                "Only an agent outside any group can, after it is replaced by an actor of its own architecture."
            )
        self._check_roster(self.policy.frozen - set(names))
        self.policy.frozen -= set(names)

    def replace_agent(self, name: str, source: Any, source_agent: str | None = None) -> None:
        """Have ``source`` act for an agent, which is then frozen. The model's file will carry a copy of it.

        :param source: Any SB3 model or the path of its zip, or a function from one raw observation to one action.
        :param source_agent: In a Dual model, the agent to take. By default, the one of the same name.
        """
        self._check_roster(self.policy.frozen | set(self._known([name])), replaced=name)
        self._replace(name, source, source_agent)

    def export_agent(self, name: str, path: str | os.PathLike[str]) -> None:
        """Write a zip that SB3's ``PPO.load`` runs on the agent's raw observations, without this package."""
        self._known([name])
        if name in self.policy.partners:
            raise ValueError(f"Agent {name!r} was replaced by a function or by another kind of model. Use that one itself.")
        has_memory = isinstance(self.policy.agents[name], RecurrentPolicy)
        if has_memory or self.policy.views[name].horizon is not None:
            what = "memory" if has_memory else "a time feature"
            raise ValueError(f"Agent {name!r} has {what}, which stock PPO cannot give it. Train it without.")
        own_obs = self.policy.views[name].part.space
        if ObservationAdapter(own_obs).is_needed or self.policy.action_adapters[name].is_needed:
            raise ValueError(
                f"Agent {name!r} sees {own_obs} and controls {self.policy.split.actions[name].space}, but stock PPO knows no "
                "start, no shape () and no integer Box. Use sb3_ext.raw_policy(model, agent=...)."
            )
        export.write_stock_model(export.as_stock_model(self, name, self._scaling_of(name)), Path(path))

    def _known(self, names: Sequence[str]) -> Sequence[str]:
        for name in (name for name in names if not isinstance(name, str) or name not in self.policy.agents):
            raise ValueError(f"There is no agent {name!r}. {nearest_hint(name, self.policy.agents)}")
        return names

    def _check_roster(self, frozen: set[str], replaced: str | None = None) -> None:
        if frozen == set(self.policy.agents):
            raise ValueError(
                f"That would freeze every agent, {list(self.policy.agents)}. Unfreeze one first, or pass frozen=[]."
            )
        for group, names in self.policy.groups.items():
            if len({name in frozen for name in names if name not in (*self.policy.partners, replaced)}) > 1:
                raise ValueError(f"The agents {names} share the weights of {group!r}. Freeze and unfreeze them together.")

    def _joint_scaling(self) -> Scaling:
        return Scaling.of(model_preprocessing(self), self.observation_space)

    def _scaling_of(self, name: str) -> Scaling:
        view = self.policy.views[name]
        return view.scaling or self._joint_scaling().of_part(view.part)

    def _freeze(self, names: Sequence[str]) -> None:
        for name in names:
            if (scaling := self._scaling_of(name)).moments is not None:
                self.policy.views[name].scaling = scaling
            self.policy.frozen.add(name)

    def _replace(self, name: str, source: Any, source_agent: str | None = None) -> None:
        """As ``replace_agent``, but it may leave no agent to learn."""
        policy, own_view = self.policy, self.policy.views[name]
        with borrowed_rng(0, self.action_space):  # Loading a model seeds the generators.
            if isinstance(source, (str, os.PathLike)):
                source = load(source, device=self.device, custom_objects=NO_BUFFER)
            partner = self._partner_from(name, source, source_agent)
        donor: Any = partner.actor
        if isinstance(source, Roster) and (source_agent or name) not in source.policy.partners:
            donor = source.policy.agents[source_agent or name]  # Its copy in the partner may lack the critic.
        is_alone = any(names == [name] for names in policy.groups.values())
        if is_alone and partner.view.horizon == own_view.horizon and export.have_like_actors(donor, policy.agents[name]):
            export.copy_weights(donor, policy.agents[name])
            if not kfacs_of(optimizer := policy.agents[name].optimizer):  # K-FAC's factors fade by themselves.
                optimizer.state.clear()
            own_view.scaling = partner.view.scaling
            policy.partners.pop(name, None)
        else:
            policy.partners[name] = partner
        policy.frozen.add(name)
        self._partner_functions = {name: each.actor for name, each in policy.partners.items() if each.file is None}

    def _partner_from(self, name: str, source: Any, source_agent: str | None) -> Partner:
        if isinstance(source, Roster):
            return self._partner_from_team(name, source, source_agent or name)
        if source_agent is not None:
            raise ValueError(f"source_agent={source_agent!r} needs a Dual model, not {source!r}. Leave it out.")
        if isinstance(source, BaseAlgorithm):
            own = source, Scaling.of(model_preprocessing(source), source.observation_space)
            source, scaling = (own[1].moments is None and export.without_extractor(source)) or own
            return self._seated(name, as_file(source), scaling, None, f"The {type(source).__name__}")
        if isinstance(source, BasePolicy) or not callable(source):
            raise TypeError(f"Agent {name!r} can be replaced by a model, a zip's path or a function, not by {source!r:.100}.")
        try:
            cloudpickle.dumps(source)
        except Exception as error:  # Each object refuses in a way of its own.
            raise TypeError(
                f"The function for agent {name!r} must be picklable, to be saved with the model: {error}"
            ) from error
        return self._seated(name, source, Scaling(), None, "The function")

    def _partner_from_team(self, name: str, team: "Roster", their_name: str) -> Partner:
        if their_name not in team.policy.agents:
            raise ValueError(
                f"The source has no agent {their_name!r}. Pass one of {list(team.policy.agents)} as source_agent."
            )
        whose = f"The source's agent {their_name!r}"
        if (theirs := team.policy.partners.get(their_name)) is not None:
            return self._seated(name, theirs.file or theirs.actor, theirs.view.scaling, theirs.view.horizon, whose)
        file = as_file(export.as_stock_model(team, their_name, Scaling()))
        return self._seated(name, file, team._scaling_of(their_name), team.policy.views[their_name].horizon, whose)

    def _seated(
        self, name: str, actor: Any, scaling: Scaling | None, horizon: int | None, whose: str | None = None
    ) -> Partner:
        """A partner from a function or a model's zip. With ``whose``, which names it in errors, it is checked to fit."""
        file = actor if isinstance(actor, bytes) else None
        if file is not None:
            actor = load(io.BytesIO(file), device=self.device, custom_objects=NO_BUFFER).policy
        view, action_space = View(self.policy.views[name].part, horizon, scaling), self.policy.split.actions[name].space
        partner = Partner(name, view, action_space, actor, file)
        if whose is not None and file is None:
            self.observation_space.seed(0)
            sample = self.policy.as_batch(self.observation_space.sample())[0]
            partner.act(JointObservation(sample, sample, np.zeros(1)), None, np.ones(1, dtype=bool), deterministic=True)
        elif whose is not None and (layout_of(actor.observation_space), actor.action_space) != (
            layout_of(view.space),
            self.policy.action_adapters[name].space,
        ):
            raise ValueError(
                f"{whose} sees {actor.observation_space} and controls {actor.action_space}, but agent {name!r} sees "
                f"{view.space} and controls {action_space}. Use one that was trained on this agent's spaces."
            )
        return partner

    def _set_roster(self, partners: Mapping[str, Any] | None, frozen: Sequence[str] | None) -> None:
        """Act on the arguments of these names. A saved agent that is in neither learns again, if it can."""
        if not isinstance(partners or {}, Mapping):
            raise TypeError(f"partners must map agents' names to models, paths or functions, not {partners!r}.")
        partners = partners or {}
        names = self._known([frozen] if isinstance(frozen, str) else list(frozen or ()))
        for name in self._known(list(partners)):
            self._replace(name, partners[name])
        if frozen is not None:
            self.policy.frozen &= {*partners, *self.policy.partners}
        self._freeze(names)
        self._check_roster(self.policy.frozen)

    def _honour_overrides(self, names: set[str]) -> None:
        super()._honour_overrides(names)
        if names & {"partners", "frozen"}:
            self._set_roster(vars(self).pop("partners", None), vars(self).pop("frozen", None))

    def set_parameters(self, load_path_or_dict: Any, exact_match: bool = True, device: Any = "auto") -> None:
        """As in SB3, which takes weights alone: no agent's own statistics, and no partners."""
        if isinstance(load_path_or_dict, (str, os.PathLike)):
            roster = ModelFile.read(load_path_or_dict).manifest.get("state", {}).get("roster", {})
            if names := sorted({*roster.get("scalings", ()), *roster.get("partners", ())}):
                warnings.warn(f"The agents {names} need more of that file than its weights. Use load() instead.", stacklevel=2)
        super().set_parameters(load_path_or_dict, exact_match, device)

    def predict(
        self,
        observation: np.ndarray | dict[str, np.ndarray],
        state: Any = None,
        episode_start: np.ndarray | None = None,
        deterministic: bool = False,
    ) -> tuple[np.ndarray, Any]:
        """As in SB3. With memory or a time feature, pass ``state`` and ``episode_start``."""
        if not self.policy.reads_raw:
            return super().predict(observation, state, episode_start, deterministic)
        return self.policy.predict_with(self._joint_scaling().invert, observation, state, episode_start, deterministic)

    def _predictor_for(self, env: VecEnv, team: Team) -> Any:
        """``predict`` for the newest observations of ``env``, which it still has raw, and for agents who join late."""
        if not (self.policy.reads_raw or self.policy.has_state) or type(self).predict is not Roster.predict:
            return self.predict
        normalizer, scaling = unwrap_vec_normalize(env), self._joint_scaling()

        def raw_of(obs: Any) -> Any:
            return scaling.invert(obs) if (raw := newest_raw(obs, normalizer)) is None else raw

        return lambda *arguments: self.policy.predict_with(raw_of, *arguments, agent_starts=team.starts)  # type: ignore[misc]

    def _own_state(self) -> dict[str, Any]:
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
        return {**super()._own_state(), "roster": {"frozen": self.frozen_agents, "scalings": scalings, "partners": partners}}

    def _load_own_state(self, state: dict[str, Any]) -> None:
        super()._load_own_state(state)
        policy, roster = self.policy, state.get("roster", {"frozen": [], "scalings": {}, "partners": {}})
        policy.frozen, policy.partners = set(roster["frozen"]), {}
        for name, view in policy.views.items():
            view.scaling = Scaling(**roster["scalings"][name]) if name in roster["scalings"] else None
        for name, saved in roster["partners"].items():
            actor = self._partner_functions[name] if saved["file"] is None else saved["file"].tobytes()
            with borrowed_rng(0, self.action_space):
                policy.partners[name] = self._seated(name, actor, Scaling(**saved["scaling"]), saved["horizon"])
            policy.partners[name].memory = saved["memory"]


def as_file(model: BaseAlgorithm) -> bytes:
    """The model's zip, with its statistics."""
    content = io.BytesIO()
    save_model(model, content)
    return content.getvalue()
