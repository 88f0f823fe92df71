"""``export``: a model, a zip or a run's folder as an ONNX file."""

import os
from contextlib import ExitStack, closing
from pathlib import Path

from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.preprocessing import is_image_space
from stable_baselines3.common.vec_env import VecEnv

from sb3_ext.core.trust import safe_mode
from sb3_ext.deployment.checking import Agreement
from sb3_ext.deployment.writing import agent_to_export, check_can_export, write_onnx
from sb3_ext.envs.factory import as_vec_env
from sb3_ext.envs.vec.preprocessing import preprocessors_of
from sb3_ext.evaluation.raw_policy import RawPolicy
from sb3_ext.persistence.model_file import SAVED_ENV, ZipPath
from sb3_ext.spaces.batches import entries_of
from sb3_ext.zoo.acting import raw_policy
from sb3_ext.zoo.playback import own_env_of


def export(
    model_or_path: BaseAlgorithm | ZipPath,
    path: str | os.PathLike[str],
    agent: str | None = None,
    *,
    env: object = None,
    safe: bool = False,
) -> None:
    """Write ``raw_policy``'s deterministic step as an ONNX file, once ONNX Runtime has given the same actions from it.

    The inputs are ``obs``, or one for each key of a Dict, and where needed ``action_mask`` and ``state``. The outputs are
    ``action`` and ``next_state``. The first axis of each is the batch, and a new episode's ``state`` is zeros.

    :param model_or_path: As for ``raw_policy``.
    :param agent: The agent or group to export, of a Dual model.
    :param env: As for ``evaluate``, but without a normaliser or a frame stack. The check plays in it. By default it is
        a new env like the one of training. If that cannot be built, the check draws its observations at random.
    :param safe: Run no code from the model's files, as for ``load``.
    """
    with safe_mode(safe):
        checked_export(model_or_path, Path(path), agent, env)


def checked_export(model_or_path: BaseAlgorithm | ZipPath, path: Path, agent: str | None, env: object) -> Agreement:
    """``export``, with what its check found."""
    check_can_export(path)
    whole = raw_policy(model_or_path)
    agent = agent_to_export(whole.model, agent)
    with ExitStack() as stack:
        played_in = own_env_of(model_or_path, whole.model) if env is None else as_vec_env(env)
        if played_in is not None and (env is None or isinstance(env, str) or callable(env)):
            stack.enter_context(closing(played_in))
        if played_in is not None and preprocessors_of(played_in):
            raise ValueError("export needs the raw env, since it adds the model's own normaliser and frame stack.")
        steps = whole.preprocessing()
        if "transpose" not in steps and _has_transposed_images(whole.model, played_in):
            steps = steps | {"transpose": {"skip": False}}
        return write_onnx(RawPolicy(whole.model, steps.copy, agent), path, played_in)


def _has_transposed_images(model: BaseAlgorithm, env: VecEnv | None) -> bool:
    """SB3's own zips do not say whether the env had its channels last. Nearly all have."""
    if model.env is not None or hasattr(model, SAVED_ENV):
        return False
    images = {key: space for key, space in entries_of(model.observation_space).items() if is_image_space(space)}
    if env is None:
        return bool(images)
    return any(entries_of(env.observation_space)[key].shape != space.shape for key, space in images.items())
