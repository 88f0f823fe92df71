"""What every algorithm of ours adds to SB3's base class: complete files and explicit state."""

from collections.abc import Iterable
from copy import deepcopy
from typing import Any, ClassVar, Self

import gymnasium as gym
import torch as th
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.type_aliases import GymEnv
from stable_baselines3.common.vec_env import VecEnv

from sb3_ext.base.ranks import Ranks
from sb3_ext.common.loading import restore_model
from sb3_ext.common.model_file import ModelFile, ZipPath, model_preprocessing, save_model
from sb3_ext.envs.factory import as_vec_env, check_no_text
from sb3_ext.envs.preprocessing import for_training


class Algorithm(BaseAlgorithm):
    """A subclass lists its new arguments in ``_option_names``, and gives its new state in ``_own_state``.

    Both go into the zip's manifest, so that SB3's members hold nothing that SB3 cannot load.
    """

    _option_names: ClassVar[tuple[str, ...]] = ()
    _shared_state_names: ClassVar[tuple[str, ...]] = ()
    """Entries of ``_own_state`` that are the same on every rank, and large."""
    _progress_names: ClassVar[tuple[str, ...]] = (
        *("num_timesteps", "_total_timesteps", "_current_progress_remaining", "_episode_num", "_n_updates"),
        *("ep_info_buffer", "ep_success_buffer", "_last_obs", "_last_original_obs", "_last_episode_starts"),
    )
    """What changes in training, and SB3 saves."""
    _ranks: Ranks | None = None
    """Set by a data-parallel ``learn``."""

    def __init__(self, policy: Any, env: Any, *args: Any, **kwargs: Any) -> None:
        if callable(env) or (isinstance(env, str) and env not in gym.registry):  # SB3 would not know what to do with them.
            env = as_vec_env(env)
        super().__init__(policy, env, *args, **kwargs)

    @staticmethod
    def _wrap_env(env: GymEnv, verbose: int = 0, monitor_wrapper: bool = True) -> VecEnv:
        check_no_text(getattr(env, "observation_space", None))
        return BaseAlgorithm._wrap_env(env, verbose, monitor_wrapper)

    def _options(self) -> dict[str, Any]:
        """Attributes that ``load`` must set before the model is built, as plain data."""
        return {name: getattr(self, name) for name in self._option_names}

    @classmethod
    def _structure_in_parents_file(cls, name: str, asked: Any) -> Any:
        """The value of one of the ``_structural_options`` that a file without it stands for."""
        return None

    def _own_state(self) -> dict[str, Any]:
        """What changes in training and SB3 does not save, as plain data."""
        return {}

    def _load_own_state(self, state: dict[str, Any]) -> None:
        """The inverse of ``_own_state``."""

    def _honour_overrides(self, names: set[str]) -> None:
        """After a ``load`` that replaced these arguments: undo whatever the saved state has put in their place."""

    def _excluded_save_params(self) -> list[str]:
        return [*super()._excluded_save_params(), *self._option_names, "_ranks"]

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
        super().set_env(for_training(as_vec_env(env), model_preprocessing(self)), force_reset)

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
        **kwargs: Any,
    ) -> Self:
        """As in SB3, but ``env`` gets the model's ``VecNormalize`` and ``VecFrameStack`` if it lacks them."""
        kwargs.update(device=device, custom_objects=custom_objects, print_system_info=print_system_info)
        return restore_model(cls, ModelFile.read(path), env, force_reset=force_reset, **kwargs)
