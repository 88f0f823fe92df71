"""SB3 models as the policies of options."""

import io
import os
from typing import Any

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.preprocessing import get_obs_shape

from sb3_ext.core.registry import algorithm_class, algorithm_name
from sb3_ext.core.rng import borrowed_rng
from sb3_ext.envs.vec.preprocessing import normalize_with
from sb3_ext.persistence.loading import NO_BUFFER, load, restore_model
from sb3_ext.persistence.model_file import ModelFile, model_preprocessing, save_model


def stored_form(name: str, policy: Any) -> Any:
    """Convert an option's policy to the form that model files store.

    A function is kept as it is. A model, or the path of one, becomes a pair: the bytes of its zip, and its class, or ``None``
    if the zip names the class.
    """
    if isinstance(policy, BaseAlgorithm):
        content = io.BytesIO()
        save_model(policy, content)
        known, is_stock = algorithm_name(type(policy))
        is_named = known is not None and algorithm_class(known, stock=is_stock) is type(policy)
        return content.getvalue(), None if is_named else type(policy)
    if isinstance(policy, (str, os.PathLike)):
        return read_model_file(policy, f"The policy of option {name!r}").content, None
    is_part_of_model = isinstance(policy, BasePolicy) or isinstance(getattr(policy, "__self__", None), BaseAlgorithm)
    if is_part_of_model or not (callable(policy) or isinstance(policy, tuple)):
        raise TypeError(f"The policy of option {name!r} must be a whole SB3 model, or a function that returns an action.")
    return policy


def read_model_file(path: str | os.PathLike[str], what: str) -> ModelFile:
    """Read the zip at ``path``. ``what`` names its purpose in the error for a missing file."""
    try:
        return ModelFile.read(path)
    except FileNotFoundError:
        raise FileNotFoundError(f"{what} should be in {path}, which is missing. Pass the path of a model's zip.") from None


class ModelPolicy:
    """Runs a saved model deterministically on raw observations, which it normalises with the model's own statistics."""

    def __init__(
        self, name: str, content: bytes, cls: type | None, observation_space: spaces.Space, action_space: spaces.Space
    ) -> None:
        file = io.BytesIO(content)
        kwargs: dict[str, Any] = {"device": "cpu", "custom_objects": NO_BUFFER, "verbose": 0}
        with borrowed_rng(0, action_space):  # Loading seeds the global generators.
            model: Any = load(file, **kwargs) if cls is None else restore_model(cls, ModelFile.read(file), None, **kwargs)
        self.model = model
        steps = model_preprocessing(model)
        self._normalizer = steps.get("normalize")
        fits = "transpose" in steps or get_obs_shape(model.observation_space) == get_obs_shape(observation_space)
        if not fits or model.action_space != action_space or "frame_stack" in steps:
            raise ValueError(
                f"The model of option {name!r} maps {model.observation_space} to {model.action_space}, but the env has "
                f"{observation_space} and {action_space}. Pass a function that adapts it."
            )

    def act(self, obs: Any, state: Any) -> tuple[np.ndarray, Any]:
        """The action and the model's next recurrent state. ``state`` is ``None`` when the option starts."""
        obs = obs if self._normalizer is None else normalize_with(self._normalizer, obs)
        return self.model.predict(obs, state, deterministic=True)
