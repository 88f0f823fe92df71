"""What every algorithm of ours adds to SB3's base class: complete files, explicit state and a choice of back end."""

from collections.abc import Iterable, Sequence
from copy import deepcopy
from typing import Any, ClassVar, Literal, Self

import gymnasium as gym
import numpy as np
import torch as th
from numpy.typing import ArrayLike
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.type_aliases import GymEnv
from stable_baselines3.common.vec_env import VecEnv

from sb3_ext.core.checks import is_count
from sb3_ext.core.registry import check_against_entry, entry_of
from sb3_ext.core.schedules import ScheduleFunction
from sb3_ext.core.trust import safe_mode
from sb3_ext.distributed.ranks import Ranks
from sb3_ext.envs.discovery import is_turn_based
from sb3_ext.envs.factory import as_vec_env
from sb3_ext.envs.single_env import check_no_text
from sb3_ext.envs.vec.checked_steps import checked_observations, is_trusted
from sb3_ext.envs.vec.infos import VectorInfos, is_given
from sb3_ext.envs.vec.masks import masks_to_predict_with
from sb3_ext.envs.vec.preprocessing import for_training
from sb3_ext.nn.kernels.threads import use_threads
from sb3_ext.persistence.loading import restore_model
from sb3_ext.persistence.model_file import ModelFile, ZipPath, model_preprocessing, save_model
from sb3_ext.spaces.batches import count_rows
from sb3_ext.spaces.bounds import adopted_spaces
from sb3_ext.spaces.policy_spaces import ActionAdapter, ObservationAdapter
from sb3_ext.system.cores import usable_cores
from sb3_ext.training.scheduled_settings import ScheduledSettings, refuse_schedules_of_constants

ThreadCount = int | Literal["auto"]


def _check_n_threads(count: object) -> None:
    if not (is_count(count) or (isinstance(count, str) and count == "auto")):
        raise ValueError(f"n_threads must be a whole number from 1, or 'auto' for one on each core, not {count!r}.")


class Algorithm(BaseAlgorithm):
    """The base class of our algorithms.

    A subclass lists its new arguments in ``_option_names``, and returns its new state from ``_own_state``.

    Both go into the zip's manifest, so that SB3's members hold nothing that SB3 cannot load.
    """

    _option_names: ClassVar[tuple[str, ...]] = ()
    _released_defaults: ClassVar[dict[str, object]] = {}
    """For options that are newer than version 0.3.0 and on by default, the values that its files and studies imply."""
    _shared_state_names: ClassVar[tuple[str, ...]] = ()
    """Entries of ``_own_state`` that are the same on every rank, and large."""
    _added_policy_kwargs: ClassVar[tuple[str, ...]] = ()
    """The keys that the constructor may add to its copy of ``policy_kwargs``."""
    _progress_names: ClassVar[tuple[str, ...]] = (
        *("num_timesteps", "_total_timesteps", "_current_progress_remaining", "_episode_num", "_n_updates"),
        *("ep_info_buffer", "ep_success_buffer", "_last_obs", "_last_original_obs", "_last_episode_starts"),
    )
    """The attributes that change in training and that SB3 saves."""
    backend: str = "torch"
    """The requested back end. An algorithm with kernels takes it as an argument, and overrides ``_why_not_tuned``."""
    _is_device_auto = False
    _announced: str | None = None
    _n_cores: int | None = None
    """The number of usable cores, counted once for each call of ``learn``."""
    _ranks: Ranks | None = None
    """Set by a data-parallel ``learn``."""
    _observations: ObservationAdapter | None = None
    _actions: ActionAdapter | None = None
    """Each adapter is set only if the policy cannot take the env's own space, and is built for another."""
    _scheduled: ScheduledSettings | None = None
    """Set if an adjustable setting follows a schedule."""

    def __init__(self, policy: Any, env: Any, *args: Any, **kwargs: Any) -> None:
        is_unknown_id = isinstance(env, str) and (env not in gym.registry or gym.registry[env].entry_point is None)
        if callable(env) or is_unknown_id or isinstance(env, gym.vector.VectorEnv):  # SB3 would not know what to do with them.
            env = as_vec_env(env)
        refuse_schedules_of_constants(type(self), kwargs)
        super().__init__(policy, env, *args, **kwargs)

    @staticmethod
    def _wrap_env(env: GymEnv, verbose: int = 0, monitor_wrapper: bool = True) -> VecEnv:
        check_no_text(getattr(env, "observation_space", None))
        return BaseAlgorithm._wrap_env(env, verbose, monitor_wrapper)

    @property
    def n_threads(self) -> ThreadCount:
        """The most threads that kernels may use. It depends on the machine, so it is not saved with the model."""
        return vars(self).get("n_threads", 1)  # Under its own name, where SB3's load puts its arguments.

    @n_threads.setter
    def n_threads(self, count: ThreadCount) -> None:
        _check_n_threads(count)
        vars(self)["n_threads"] = count

    @property
    def active_backend(self) -> Literal["tuned", "torch"]:
        """The back end that runs the model as it is now."""
        return "torch" if self._why_torch(None) else "tuned"

    def _why_not_tuned(self, buffer: Any) -> str | None:
        """The first reason why the model needs the torch back end. ``buffer`` is ``None`` for the model's own."""
        return f"{type(self).__name__} has no tuned form"

    def _why_torch(self, buffer: object) -> str | None:
        if self.backend not in ("auto", "tuned", "torch"):
            raise ValueError(f"backend must be 'auto', 'tuned' or 'torch', not {self.backend!r}.")
        return "backend='torch' was asked for" if self.backend == "torch" else self._why_not_tuned(buffer)

    def _choose_backend(self, buffer: object = None) -> bool:
        """Choose the back end and set the kernels' thread count. Return whether the choice is the tuned back end.

        Called before each rollout and update, since users may add hooks at any time.
        """
        reason = self._why_torch(buffer)
        if reason and self.backend == "tuned":
            raise ValueError(f"backend='tuned' was asked for, but {reason}. Pass backend='auto' or 'torch'.")
        announcement = f"Using the torch back end, because {reason}" if reason else "Using the tuned back end: MLPs on the CPU"
        if self.verbose >= 1 and announcement != self._announced:
            print(announcement)
        self._announced = announcement
        use_threads(self._count_threads())
        return reason is None

    def _count_threads(self) -> int:
        """The number of threads that kernels may use. It is capped at the cores, since more would wait for each other."""
        asked = self.n_threads
        if asked == 1:
            return 1
        if self._n_cores is None:
            self._n_cores = usable_cores()
        return self._n_cores if asked == "auto" else min(int(asked), self._n_cores)

    def _setup_lr_schedule(self) -> None:
        # Every ``_setup_model`` starts here, when the constructor or ``load`` has set all the arguments.
        self._take_schedules()
        check_against_entry(self)
        _check_n_threads(self.n_threads)
        super()._setup_lr_schedule()

    def _take_schedules(self) -> dict[str, ScheduleFunction]:
        """Replace each adjustable setting's schedule by its current value, and return all the schedules in use."""
        scheduled = self._scheduled or ScheduledSettings()
        schedules = scheduled.take_from(self)
        self._scheduled = scheduled if schedules else None
        return schedules

    def _update_current_progress_remaining(self, num_timesteps: int, total_timesteps: int) -> None:
        # SB3's formula, inlined to save a super() call in each off-policy step.
        self._current_progress_remaining = 1.0 - float(num_timesteps) / float(total_timesteps)
        if self._scheduled is not None:
            for name, value in self._scheduled.advance(self).items():
                self._update_copies(name, value)
                self.logger.record(f"train/{name}", value)

    def _start_schedules(self) -> None:
        """Set the schedules' first values. SB3 keeps the previous ``learn``'s progress until the first rollout ends."""
        if self._scheduled is not None and self._total_timesteps > 0:
            self._current_progress_remaining = 1.0 - self.num_timesteps / self._total_timesteps
            for name, value in self._scheduled.advance(self).items():
                self._update_copies(name, value)

    def _update_copies(self, name: str, value: float) -> None:
        """Pass the value of a scheduled setting on to the parts that keep a copy of it."""
        if name == "gamma" and self._vec_normalize_env is not None:
            self._vec_normalize_env.gamma = value

    def _adapt_spaces(self) -> tuple[gym.Space, gym.Space]:
        """The observation and action spaces to build a single policy for."""
        observations = ObservationAdapter(self.observation_space)
        actions = ActionAdapter(self.action_space)
        self._observations = observations if observations.is_needed else None
        self._actions = actions if actions.is_needed else None
        return observations.space, actions.space

    def _policy_obs(self, obs: Any) -> Any:
        return obs if self._observations is None else self._observations.to_policy(obs)

    def _env_actions(self, actions: np.ndarray) -> np.ndarray:
        return actions if self._actions is None else self._actions.to_env(actions)

    def _policy_actions(self, actions: np.ndarray) -> np.ndarray:
        return actions if self._actions is None else self._actions.to_policy(actions)

    def predict(
        self,
        observation: np.ndarray | dict[str, np.ndarray],
        state: tuple[np.ndarray, ...] | None = None,
        episode_start: np.ndarray | None = None,
        deterministic: bool = False,
    ) -> tuple[np.ndarray, tuple[np.ndarray, ...] | None]:
        """Predict actions as in SB3, from observations as the training env gave them. For raw ones, use ``raw_policy``."""
        is_usual_mistake = isinstance(observation, tuple) and isinstance(observation[-1], dict)  # SB3 has an error for it.
        obs = observation if is_usual_mistake else self._policy_obs(observation)
        actions, state = self.policy.predict(obs, state, episode_start, deterministic)
        return self._env_actions(actions), state

    def _masks_to_predict_with(self, observation: Any, given: ArrayLike | None) -> np.ndarray | None:
        """The masks that ``predict`` applies, if any. For classes with the option ``action_masks``."""
        if (given is None and not vars(self).get("action_masks")) or isinstance(observation, tuple):
            return None
        obs, _ = self.policy.obs_to_tensor(self._policy_obs(observation))
        return masks_to_predict_with(self.policy.action_space, observation, given, count_rows(obs))

    def _setup_learn(self, *args: Any, **kwargs: Any) -> tuple[int, BaseCallback]:
        self._n_cores = None
        self._take_schedules()
        entry = entry_of(type(self))
        if entry is not None and entry.outside_module is not None:
            check_against_entry(self)  # Its constructor may have set attributes after its parent's had checked them.
        if self.env is not None:
            self._check_env(self.env)
        setup = super()._setup_learn(*args, **kwargs)
        if self.env is not None and not is_trusted(self.env):
            self._last_obs = checked_observations(self.env, self._last_obs)
        self._start_schedules()
        return setup

    def _check_env(self, env: VecEnv) -> None:
        if is_turn_based(env):
            raise ValueError(
                f"The env's agents take turns, and {type(self).__name__} would play all of them for one reward. Use DualPPO, "
                "with shared_weights=True for one policy."
            )

    def _update_info_buffer(self, infos: Sequence[dict[str, Any]], dones: np.ndarray | None = None) -> None:
        if type(infos) is not VectorInfos or dones is None:
            for info in infos:  # Most steps have neither key, and SB3's method takes a percent of a small simulator's step.
                if "episode" in info or "is_success" in info:
                    return super()._update_info_buffer(infos, dones)  # type: ignore[arg-type]
            return None
        ended = dones.nonzero()[0]
        for key, buffer in (("episode", self.ep_info_buffer), ("is_success", self.ep_success_buffer)):
            if buffer is not None and len(ended) and infos.may_have(key):
                values = infos.values_at(key, ended)
                buffer.extend(values[is_given(values)])
        return None

    def _options(self) -> dict[str, Any]:
        """Attributes that ``load`` must set before the model is built, as plain data."""
        return {name: getattr(self, name) for name in self._option_names}

    @classmethod
    def _structure_in_parents_file(cls, name: str, asked: Any) -> Any:
        """The value to assume for a structural option that a file lacks, such as a parent class's file.

        :param name: One of the class's ``_structural_options``.
        :param asked: The value that was passed to ``load``.
        """
        return None

    def _own_state(self) -> dict[str, Any]:
        """What changes in training and SB3 does not save, as plain data."""
        return {}

    def _load_own_state(self, state: dict[str, Any]) -> None:
        """The inverse of ``_own_state``."""

    def _honour_overrides(self, names: set[str]) -> None:
        """After ``load`` has overridden the arguments in ``names``, undo whatever the saved state put in their place."""

    def _excluded_save_params(self) -> list[str]:
        own = ["_ranks", "_observations", "_actions", "_announced", "_is_device_auto", "n_threads", "_n_cores", "_scheduled"]
        return [*super()._excluded_save_params(), *self._option_names, *own]

    def state_dict(self) -> dict[str, Any]:
        """A copy of all that training changes in the model. It has no env, replay buffer, action noise or generator."""
        progress = {name: getattr(self, name) for name in self._progress_names}
        return deepcopy({"parameters": self.get_parameters(), "progress": progress, "own": self._own_state()})

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Continue from the ``state_dict`` of a model with the same arguments."""
        state = deepcopy(state)
        self.set_parameters(state["parameters"])
        vars(self).update(state["progress"])
        self._load_own_state(state["own"])

    def set_env(self, env: GymEnv, force_reset: bool = True) -> None:
        """As in SB3, but the model's ``VecNormalize`` and ``VecFrameStack`` follow it to an env that lacks them."""
        vec_env = self._wrap_env(for_training(as_vec_env(env), model_preprocessing(self)), self.verbose)
        own = {"observation_space": self.observation_space, "action_space": self.action_space}
        adopted = adopted_spaces(own, vec_env)
        vars(self).update(adopted)
        try:
            super().set_env(vec_env, force_reset)
        except (AssertionError, ValueError):
            vars(self).update(own)
            raise
        if "action_space" in adopted:
            self._take_action_bounds()

    def _take_action_bounds(self) -> None:
        """Give the policy the bounds of the model's ``action_space``, which has just changed."""
        space = self.action_space if self._actions is None else ActionAdapter(self.action_space).space
        for module in self.policy.modules():
            if hasattr(module, "action_space"):
                module.action_space = space  # type: ignore[assignment]

    def save(self, path: ZipPath, exclude: Iterable[str] | None = None, include: Iterable[str] | None = None) -> None:
        """As in SB3, but atomic, and with the normaliser's present statistics inside. Of several ranks, rank 0 writes."""
        save_model(self, path, exclude, include)

    @classmethod
    def load(
        cls,
        path: ZipPath,
        env: GymEnv | None = None,
        device: th.device | str = "auto",
        custom_objects: dict[str, Any] | None = None,
        print_system_info: bool = False,
        force_reset: bool = True,
        *,
        safe: bool = False,
        **kwargs: Any,
    ) -> Self:
        """As in SB3, but ``env`` gets the model's ``VecNormalize`` and ``VecFrameStack`` if it lacks them.

        :param safe: Run no code from the file, as for ``sb3_ext.load``.
        """
        kwargs.update(device=device, custom_objects=custom_objects, print_system_info=print_system_info)
        with safe_mode(safe):
            return restore_model(cls, ModelFile.read(path, custom_objects or ()), env, force_reset=force_reset, **kwargs)
