"""Freezing, replacing and exporting the agents of a team."""

import os
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, cast

import numpy as np
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.vec_env import VecEnv, unwrap_vec_normalize

from sb3_ext.envs.vec.infos import Observations
from sb3_ext.multiagent import export
from sb3_ext.multiagent.outside_agents import Actor, Partner
from sb3_ext.multiagent.pools import Pool
from sb3_ext.multiagent.scaling import Scaling, newest_raw
from sb3_ext.multiagent.self_play import SelfPlay, sides_of
from sb3_ext.multiagent.sources import (
    PartnerBuilder,
    Source,
    ViewSettings,
    is_team,
    joint_scaling,
    member_key,
    pool_state,
    scaling_of,
)
from sb3_ext.multiagent.split_policy import SplitPolicy
from sb3_ext.multiagent.team_steps import Team
from sb3_ext.multiagent.views import layout_of
from sb3_ext.nn.policies.recurrent import RecurrentPolicy
from sb3_ext.spaces.policy_spaces import ObservationAdapter


class Partners:
    """Changes who acts for a model's agents. The changes are stored in the model's ``SplitPolicy``.

    A frozen or replaced agent normalises raw observations with its own fixed statistics.

    :param clears_optimizers: Whether to clear an agent's optimiser state when other weights are copied into its policy.
    """

    def __init__(self, model: BaseAlgorithm, clears_optimizers: bool = True) -> None:
        self.policy = cast(SplitPolicy, model.policy)
        self._model = model
        self._clears_optimizers = clears_optimizers
        self._builder = PartnerBuilder(model)

    def frozen_agents(self) -> list[str]:
        """The names of the frozen agents, in the agents' order."""
        return [name for name in self.policy.agents if name in self.policy.frozen]

    def describe(self) -> list[str]:
        """A line for each agent that does not learn."""
        lines = []
        for name in self.frozen_agents():
            partner = self.policy.partners.get(name)
            played_by = f"a pool of {len(partner.members)}" if isinstance(partner, Pool) else "a fixed policy"
            lines.append(f"Agent {name!r} is played by {played_by}, and does not learn")
        return lines

    def functions(self) -> dict[str, Actor]:
        """The partners that are functions, which ``state_dict`` cannot hold as plain data."""
        partners: dict[str, Partner] = {}
        for name, each in self.policy.partners.items():
            if isinstance(each, Pool):
                partners |= {member_key(name, index): member for index, member in enumerate(each.members)}
            else:
                partners[name] = each
        return {key: partner.actor for key, partner in partners.items() if partner.file is None}

    def freeze(self, *names: str) -> None:
        """Implements a Dual model's ``freeze``."""
        agents = self.policy.named(*names)
        self._check_frozen(self.policy.frozen | set(agents))
        self._freeze(agents)

    def unfreeze(self, *names: str) -> None:
        """Implements a Dual model's ``unfreeze``."""
        agents = self.policy.named(*names)
        replaced = [name for name in agents if name in self.policy.partners]
        if replaced:
            raise ValueError(
                f"Agent {replaced[0]!r} was replaced by a function or by another kind of network, which cannot learn here. "
                "Only an agent outside any group can, after it is replaced by an actor of its own architecture."
            )
        self._check_frozen(self.policy.frozen - set(agents))
        self.policy.frozen -= set(agents)

    def replace(self, name: str, source: Source, source_agent: str | None = None) -> None:
        """Implements a Dual model's ``replace_agent``."""
        agents = self.policy.named(name)
        self._check_frozen(self.policy.frozen | set(agents), replaced=agents)
        self.replace_unchecked(name, source, source_agent)

    def export(self, name: str, path: str | os.PathLike[str]) -> None:
        """Implements a Dual model's ``export_agent``."""
        name = self.policy.named(name)[0]
        if name in self.policy.partners:
            raise ValueError(f"Agent {name!r} was replaced by a function or by another kind of model. Use that one itself.")
        has_memory = isinstance(self.policy.agents[name], RecurrentPolicy)
        view = self.policy.views[name]
        if has_memory or view.horizon is not None or view.identity is not None:
            what = "memory" if has_memory else "a time feature" if view.identity is None else "an id"
            raise ValueError(f"Agent {name!r} has {what}, which a stock model cannot give it. Train it without.")
        if self.policy.obeys_masks and name in self.policy.masks.layouts:
            raise ValueError(
                f"Agent {name!r} obeys action masks, which stock PPO would ignore. Use sb3_ext.raw_policy(model, agent=...)."
            )
        own_obs = view.part.space
        if ObservationAdapter(own_obs).is_needed or self.policy.action_adapters[name].is_needed:
            raise ValueError(
                f"Agent {name!r} sees {own_obs} and controls {self.policy.split.actions[name].space}, but a stock model "
                "knows no start, no shape () and no integer Box. Use sb3_ext.raw_policy(model, agent=...)."
            )
        export.write_stock_model(export.as_stock_model(self._model, name, scaling_of(self._model, name)), Path(path))

    def _check_frozen(self, frozen: set[str], replaced: Sequence[str] = ()) -> None:
        if frozen == set(self.policy.agents):
            raise ValueError(
                f"That would freeze every agent, {list(self.policy.agents)}. Unfreeze one first, or pass frozen=[]."
            )
        for group, names in self.policy.groups.items():
            if len({name in frozen for name in names if name not in (*self.policy.partners, *replaced)}) > 1:
                raise ValueError(f"The agents {names} share the weights of {group!r}. Freeze and unfreeze them together.")

    def _freeze(self, names: Sequence[str]) -> None:
        for name in names:
            scaling = scaling_of(self._model, name)
            if scaling.moments is not None:
                self.policy.views[name].scaling = scaling
            self.policy.frozen.add(name)

    def replace_unchecked(self, name: str, source: Source, source_agent: str | None = None) -> None:
        """Like ``replace``, without checking that an agent is left to learn."""
        policy = self.policy
        source = self._builder.loaded(source)
        partners = {agent: self._builder.build(agent, source, source_agent) for agent in policy.named(name)}
        for agent, partner in partners.items():
            if isinstance(partner, Partner) and self._try_copy_weights(partner, source, source_agent):
                policy.partners.pop(agent, None)
            else:
                policy.partners[agent] = partner
            policy.frozen.add(agent)

    def _try_copy_weights(self, partner: Partner, source: Any, source_agent: str | None) -> bool:
        """Copy the partner's weights into the agent's own policy if that is unshared and alike. Return whether it did."""
        own_view = self.policy.views[partner.name]
        own_policy = self.policy.agents[partner.name]
        donor: Any = partner.actor
        if is_team(source):
            their_name = self._builder.their_agent(partner.name, source.policy, source_agent)
            if their_name not in source.policy.partners:
                donor = source.policy.agents[their_name]  # The partner's copy of this policy may lack the critic.
        is_alone = [partner.name] in self.policy.groups.values()
        reads_alike = partner.view.horizon == own_view.horizon and partner.view.identity is None
        if not (is_alone and reads_alike and export.have_like_actors(donor, own_policy)):
            return False
        export.copy_weights(donor, own_policy)
        if self._clears_optimizers:
            for optimizer in self.policy.own_optimizers(partner.name):
                optimizer.state.clear()
        own_view.scaling = partner.view.scaling
        return True

    def add_past_selves(self, settings: SelfPlay) -> None:
        """Add a snapshot of a learning policy to every pool that self-play fills. ``donors`` says which policy."""
        policy = self.policy
        for name, donor in self.donors().items():
            pool = policy.partners.get(name)
            if not isinstance(pool, Pool):
                pool = policy.past_selves.setdefault(name, self._builder.pool(name, [], settings.max_size, settings.hardness))
                pool.hardness = settings.hardness  # load() may have changed the settings.
                pool.resize(settings.max_size)
            pool.add(self._builder.past_self(name, donor))

    def donors(self) -> dict[str, str]:
        """Map each agent whose pool self-play fills to the learning agent whose snapshots go into that pool."""
        policy = self.policy
        learning = [name for name in policy.agents if name not in policy.frozen]
        donors = {name: name for name in learning} if len(sides_of(policy.groups, policy.frozen)) > 1 else {}
        for name, pool in policy.partners.items():
            if not isinstance(pool, Pool):
                continue
            alike = [other for other in learning if self._spaces_of(other) == self._spaces_of(name)]
            if not alike:
                raise ValueError(
                    f"self_play cannot add to the pool of agent {name!r}, since no learning agent has its spaces. Leave out "
                    "one of them."
                )
            if pool.n_given == pool.max_size:
                raise ValueError(f"The pool of agent {name!r} has no room for past selves. Raise its max_size.")
            donors[name] = name if policy.agents[name] is policy.agents[alike[0]] else alike[0]
        if not donors:
            raise ValueError("self_play needs two sides that learn, or an agent whose partners are a pool. Leave it out.")
        return donors

    def _spaces_of(self, name: str) -> tuple[object, object]:
        return layout_of(self.policy.views[name].part.space), self.policy.action_adapters[name].space

    def configure(self, partners: Mapping[str, Source] | None, frozen: Sequence[str] | None) -> None:
        """Apply a model's ``partners`` and ``frozen`` arguments.

        If ``frozen`` is given, an agent that was saved frozen and is named in neither argument learns again, unless a partner
        plays it.
        """
        if not isinstance(partners or {}, Mapping):
            raise TypeError(f"partners must map agents' names to models, paths or functions, not {partners!r}.")
        partners = partners or {}
        names = self.policy.named(*([frozen] if isinstance(frozen, str) else frozen or ()))
        replaced = self.policy.named(*partners)
        for name in partners:
            self.replace_unchecked(name, partners[name])
        if frozen is not None:
            self.policy.frozen &= {*replaced, *self.policy.partners}
        self._freeze(names)
        self._check_frozen(self.policy.frozen)

    def predictor_for(self, env: VecEnv, team: Team) -> Callable[..., tuple[np.ndarray, Any]]:
        """A ``predict`` for the newest observations of ``env``.

        It takes their raw form from the env's normaliser, and asks ``team`` which agents join late or wait for their turn.
        """
        normalizer = unwrap_vec_normalize(env)
        scaling = joint_scaling(self._model) if self.policy.reads_raw else None

        def raw_of(obs: Observations) -> Observations | None:
            if scaling is None:
                return None
            raw = newest_raw(obs, normalizer)
            return scaling.invert(obs) if raw is None else raw

        return partial(self.policy.predict_with, raw_of, team=team)

    def state_dict(self) -> dict[str, Any]:
        """Who is frozen, the agents' own statistics, the partners and the pools."""
        policy = self.policy
        partners = {
            name: {
                "file": each.file and np.frombuffer(each.file, np.uint8),
                **ViewSettings.of(each.view).state_dict(),
                "memory": each.memory,
            }
            for name, each in policy.partners.items()
            if isinstance(each, Partner)
        }
        scalings = {name: vars(view.scaling) for name, view in policy.views.items() if view.scaling is not None}
        state: dict[str, Any] = {"frozen": self.frozen_agents(), "scalings": scalings, "partners": partners}
        if len(partners) < len(policy.partners) or policy.past_selves:
            files: dict[bytes, int] = {}
            state["pools"] = {
                name: pool_state(each, files) for name, each in policy.partners.items() if isinstance(each, Pool)
            }
            state["past_selves"] = {name: pool_state(pool, files) for name, pool in policy.past_selves.items()}
            state["files"] = [np.frombuffer(file, np.uint8) for file in files]
            state["order"] = list(policy.partners)
        return state

    def load_state_dict(self, state: dict[str, Any], functions: Mapping[str, Actor]) -> None:
        """Restore a ``state_dict``, with the ``functions()`` that were saved beside it."""
        policy = self.policy
        policy.frozen = set(state["frozen"])
        for name, view in policy.views.items():
            view.scaling = Scaling(**state["scalings"][name]) if name in state["scalings"] else None
        partners: dict[str, Partner | Pool] = {}
        for name, saved in state["partners"].items():
            actor = functions[name] if saved["file"] is None else saved["file"].tobytes()
            partners[name] = self._builder.partner(name, actor, ViewSettings.from_state(saved))
            partners[name].memory = saved["memory"]
        files = [file.tobytes() for file in state.get("files", ())]
        for name, saved in state.get("pools", {}).items():
            partners[name] = self._builder.pool_from_state(name, saved, files, functions)
        # Partners draw random numbers in this order, so an exact resume must keep it.
        policy.partners = {name: partners[name] for name in state.get("order", partners)}
        policy.past_selves = {
            name: self._builder.pool_from_state(name, saved, files, functions)
            for name, saved in state.get("past_selves", {}).items()
        }
