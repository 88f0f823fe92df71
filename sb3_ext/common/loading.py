"""Rebuilding a model from its zip."""

import io
from typing import Any, TypeVar

import torch as th
from stable_baselines3.common.base_class import BaseAlgorithm

from sb3_ext.base.algorithms import algorithm_class
from sb3_ext.common.aliases import resolved_attributes
from sb3_ext.common.model_file import ENV_ENTRIES, SAVED_ENV, ModelFile, ZipPath
from sb3_ext.common.schedules import schedules_from_plain, schedules_of_rl_zoo
from sb3_ext.common.versions import warn_of_new_versions
from sb3_ext.envs.factory import as_vec_env
from sb3_ext.envs.preprocessing import for_training

Model = TypeVar("Model", bound=BaseAlgorithm)

NO_BUFFER: dict[str, Any] = {"replay_buffer_class": None, "replay_buffer_kwargs": {}, "buffer_size": 1}
"""``custom_objects`` for playing, which needs no replay buffer. One would take memory and, with HER, an env."""

# SB3's own files do not name their algorithm. The first entry whose attribute they hold decides.
_TELLTALE_ATTRIBUTES = {
    "n_delta": "ars",
    "cg_max_steps": "trpo",
    "clip_range": "ppo",
    "n_steps gae_lambda": "a2c",
    "top_quantiles_to_drop_per_net": "tqc",
    "target_entropy policy_delay": "crossq",
    "target_entropy": "sac",
    "n_quantiles": "qrdqn",
    "exploration_rate": "dqn",
    "policy_delay": "td3",
}


def load(path: ZipPath, env: Any = None, device: th.device | str = "auto", **kwargs: Any) -> BaseAlgorithm:
    """Load a model with the class that its zip names. Files that SB3 or sb3-contrib wrote load too.

    A zip holds pickled parts, so load only files that you trust.

    :param env: Needed only to train further. It gets the model's ``VecNormalize`` and ``VecFrameStack`` if it lacks them.
    :param kwargs: As in SB3's ``load``.
    """
    file = ModelFile.read(path)
    if (name := algorithm_in(file)) is None:
        raise ValueError(f"{file.name} holds none of the algorithms that sb3_ext knows. Load it with its own class's load().")
    return restore_model(algorithm_class(name, stock=file.manifest.get("stock", False)), file, env, device=device, **kwargs)


def algorithm_in(file: ModelFile) -> str | None:
    """The name of the algorithm that a file holds, if it is in our table."""
    if file.manifest:
        return file.manifest["algorithm"]
    data = file.stock_data()
    if "RecurrentActorCritic" in str(data.get("policy_class")):
        return "ppo_lstm"  # Only the description of its policy tells it from PPO.
    if "MaskableActorCritic" in str(data.get("policy_class")):
        return None
    for attributes, name in _TELLTALE_ATTRIBUTES.items():
        if all(attribute in data for attribute in attributes.split()):
            # DDPG is TD3 with one setting of its options.
            return "ddpg" if name == "td3" and data["policy_delay"] == 1 and data["target_noise_clip"] == 0 else name
    return None


def restore_model(cls: type[Model], file: ModelFile, env: Any, **kwargs: Any) -> Model:
    """Build a ``cls`` through SB3's ``load``, then add what the manifest holds."""
    manifest = file.manifest
    options, preprocessing = manifest.get("options", {}), manifest.get("preprocessing", {})
    if ("agents" in options) != ("agents" in getattr(cls, "_option_names", ())):
        holds = "one policy for each agent" if "agents" in options else "a single policy"
        raise ValueError(f"{file.name} holds {holds}, which {cls.__name__} cannot load. Use sb3_ext.load(path).")
    if "agents" in kwargs and list(kwargs["agents"]) != list(options.get("agents", ())):
        raise ValueError(
            f"{file.name} holds the agents {list(options.get('agents', ()))}. Keep their names, or leave out agents=."
        )
    for name in (name for name in getattr(cls, "_structural_options", ()) if name in kwargs):
        saved = options.get(name, cls._structure_in_parents_file(name, kwargs[name]))  # type: ignore[attr-defined]
        given, saved = (list(each) if isinstance(each, tuple) else each for each in (kwargs[name], saved))
        if (given or None) != (saved or None):
            raise ValueError(f"{file.name} was built with {name}={saved!r}, which its weights need. Leave it out.")
    warn_of_new_versions(file.name, manifest.get("simulators", {}), "The env may behave differently.")
    if env is not None:
        env = for_training(as_vec_env(env), preprocessing)
    replacements = kwargs.get("custom_objects") or {}
    overridden = {*kwargs, *replacements}
    if aliased := [name for name in manifest.get("aliased", ()) if name not in replacements]:
        replacements = {**resolved_attributes(file.stock_data(), aliased), **replacements}
    schedules = schedules_of_rl_zoo(file.stock_data()) | schedules_from_plain(manifest.get("schedules", {}))
    kwargs["custom_objects"] = schedules | replacements
    model = BaseAlgorithm.load.__func__(cls, io.BytesIO(file.content), env, **{**options, **kwargs})  # type: ignore[attr-defined]
    if env is None and manifest:
        setattr(model, SAVED_ENV, {entry: manifest[entry] for entry in ENV_ENTRIES})
    if "state" in manifest and hasattr(model, "_load_own_state") and not manifest["stock"]:  # SB3's class has no use for it.
        model._load_own_state(manifest["state"])
        model._honour_overrides(overridden)
    return model
