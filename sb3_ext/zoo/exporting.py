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
    """Write a model's deterministic ``raw_policy`` as an ONNX file.

    The file is written only after a check that ONNX Runtime gives the same actions as the model.

    The inputs are ``obs``, or one for each key of a Dict observation, and where needed ``action_mask`` and ``state``. The
    outputs are ``action`` and, with a ``state``, ``next_state``. The first axis of each is the batch. A new episode's
    ``state`` is zeros.

    :param model_or_path: A model, its zip or the folder of a finished run, as for ``raw_policy``.
    :param path: The file to write, such as ``"policy.onnx"``.
    :param agent: For a Dual model, the agent or group to export.
    :param env: The env that the check plays in, in any form that ``evaluate`` takes, but without a normaliser or a frame
        stack. The default is a new env like the training env. If that cannot be built, the check uses random observations.
    :param safe: Run no code from the model's files, as in ``load``.
    """
    with safe_mode(safe):
        checked_export(model_or_path, Path(path), agent, env)


def checked_export(model_or_path: BaseAlgorithm | ZipPath, path: Path, agent: str | None, env: object) -> Agreement:
    """Do what ``export`` does, and return how closely the file's actions matched the model's."""
    check_can_export(path)
    joint_policy = raw_policy(model_or_path)
    agent = agent_to_export(joint_policy.model, agent)
    with ExitStack() as stack:
        check_env = own_env_of(model_or_path, joint_policy.model) if env is None else as_vec_env(env)
        if check_env is not None and (env is None or isinstance(env, str) or callable(env)):
            stack.enter_context(closing(check_env))
        if check_env is not None and preprocessors_of(check_env):
            raise ValueError("export needs the raw env, since it adds the model's own normaliser and frame stack.")
        steps = joint_policy.preprocessing()
        if "transpose" not in steps and _has_transposed_images(joint_policy.model, check_env):
            steps = steps | {"transpose": {"skip": False}}
        return write_onnx(RawPolicy(joint_policy.model, steps.copy, agent), path, check_env)


def _has_transposed_images(model: BaseAlgorithm, env: VecEnv | None) -> bool:
    """Whether SB3 moved the image channels to the front. Its own zips do not say, so without an env we assume that it did."""
    if model.env is not None or hasattr(model, SAVED_ENV):
        return False
    images = {key: space for key, space in entries_of(model.observation_space).items() if is_image_space(space)}
    if env is None:
        return bool(images)
    return any(entries_of(env.observation_space)[key].shape != space.shape for key, space in images.items())
