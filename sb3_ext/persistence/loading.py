"""Rebuilding a model from its zip."""

import io
import json
import warnings
import zipfile
from collections.abc import Callable, Container, Iterator, Mapping
from contextlib import contextmanager
from importlib import import_module
from types import UnionType
from typing import Any, TypeVar

import torch as th
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.noise import VectorizedActionNoise
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.common.save_util import json_to_data, recursive_getattr
from stable_baselines3.common.vec_env import VecEnv

from sb3_ext.core.errors import DamagedFileError, InputError
from sb3_ext.core.registry import algorithm_class, find_entry
from sb3_ext.core.trust import safe_mode
from sb3_ext.core.versions import warn_of_new_versions
from sb3_ext.envs.discovery import pettingzoo_spaces
from sb3_ext.envs.factory import as_vec_env
from sb3_ext.envs.vec.preprocessing import for_training
from sb3_ext.persistence.aliases import resolved_attributes
from sb3_ext.persistence.foreign_code import foreign_code_replacements, placeholders_loading
from sb3_ext.persistence.model_file import ENV_ENTRIES, SAVED_ENV, SPACE_ATTRIBUTES, ModelFile, ZipPath
from sb3_ext.persistence.old_files import modern_attributes
from sb3_ext.persistence.placeholder import Placeholder
from sb3_ext.persistence.stored_schedules import (
    FUNCTION_PREFIX,
    followed_by,
    schedules_from_data,
    schedules_of_rl_zoo,
    with_agent_rates,
)
from sb3_ext.spaces.bounds import adopted_spaces
from sb3_ext.spaces.policy_spaces import has_start, is_integer_box

Model = TypeVar("Model", bound=BaseAlgorithm)

NO_BUFFER: dict[str, Any] = {"replay_buffer_class": None, "replay_buffer_kwargs": {}, "buffer_size": 1}
"""``custom_objects`` for a model that only acts. A replay buffer would take memory, and HER's would need an env."""

# SB3's own files do not name their algorithm. The first entry whose attributes are all in the file decides.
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


def load(
    path: ZipPath, env: Any = None, device: th.device | str = "auto", *, safe: bool = False, **kwargs: Any
) -> BaseAlgorithm:
    """Load a model as the class that its zip names. Files that SB3 or sb3-contrib wrote load too.

    The model's ``predict`` takes observations as its training env gave them, normalised and stacked. To act on an env's raw
    observations, use ``raw_policy``. A zip contains pickles, so load an untrusted one with ``safe=True``.

    :param env: Needed only to train further. The model's ``VecNormalize`` and ``VecFrameStack`` are added if the env lacks
        them.
    :param safe: Run no code from the file. A file that needs more than stock classes is refused, unless ``custom_objects``
        replaces those entries.
    :param kwargs: As in SB3's ``load``.
    """
    with safe_mode(safe):
        file = ModelFile.read(path, replaced=kwargs.get("custom_objects") or ())
        cls = class_in(file)
        if cls is None:
            raise ValueError(
                f"{file.name} holds none of the algorithms that sb3_ext knows. Load it with its own class's load()."
            )
        return restore_model(cls, file, env, device=device, **kwargs)


def class_in(file: ModelFile) -> type[BaseAlgorithm] | None:
    """The class that loads a file, if it is registered or sb3-contrib's."""
    name = algorithm_in(file)
    if name is not None:
        check_is_registered(file)
        return algorithm_class(name, stock=file.manifest.get("stock", False))
    return import_module("sb3_contrib").MaskablePPO if _has_contribs_policy(file, "maskable") else None


def check_is_registered(file: ModelFile) -> None:
    """Refuse a file that names an algorithm which this process does not know."""
    name = file.manifest.get("algorithm")
    if name is None or find_entry(name) is not None:
        return
    module = file.manifest.get("module")
    if module is None:
        cure = "A later release may have written it. Upgrade sb3_ext."
    elif module == "__main__":
        cure = "Import the script that trained it first, or pass that script's module as --gym-packages."
    else:
        cure = f"Import {module} first, or pass --gym-packages {module}."
    raise InputError(f"{file.name} holds the algorithm {name!r}, which is not registered. {cure}")


def _has_contribs_policy(file: ModelFile, kind: str) -> bool:
    """Whether a PPO's policy is sb3-contrib's ``"recurrent"`` or ``"maskable"`` kind, which only its base classes show."""
    data = file.stock_data()
    if "clip_range" not in data or "'__module__': 'stable_baselines3" in str(data.get("policy_class")):
        return False
    try:
        policy_class = saved_attributes(file, ["policy_class"]).get("policy_class")
    except Exception:  # Loading reports this error later, unless the user replaces the class.
        return kind == "recurrent" and "RecurrentActorCritic" in str(data.get("policy_class"))
    return any(each.__module__.startswith(f"sb3_contrib.common.{kind}") for each in getattr(policy_class, "__mro__", ()))


def algorithm_in(file: ModelFile) -> str | None:
    """The name of the algorithm that a file holds, if that can be told."""
    if file.manifest:
        return file.manifest["algorithm"]
    data = file.stock_data()
    if _has_contribs_policy(file, "recurrent"):
        return "ppo_lstm"
    is_old_her = "model_class" in data  # Before SB3 1.1, HER was an algorithm class.
    if is_old_her or _has_contribs_policy(file, "maskable"):
        return None
    return algorithm_by_attributes(data)


def algorithm_by_attributes(data: Mapping[str, Any]) -> str | None:
    """Infer the algorithm's name from SB3's ``data`` member alone, without unpickling anything."""
    for attributes, name in _TELLTALE_ATTRIBUTES.items():
        if all(attribute in data for attribute in attributes.split()):
            # SB3's DDPG is a TD3 without delayed updates or target noise.
            return "ddpg" if name == "td3" and data["policy_delay"] == 1 and data["target_noise_clip"] == 0 else name
    return None


def restore_model(
    cls: type[Model], file: ModelFile, env: Any, before_parameters: Callable[[Model], None] | None = None, **kwargs: Any
) -> Model:
    """Build a ``cls`` through SB3's ``load``, then add what the manifest holds.

    :param before_parameters: Called with the newly built model, before its weights and optimiser states are loaded.
    """
    manifest = file.manifest
    if not hasattr(cls, "n_threads"):  # A stock model has no kernels, and would write the number into its files.
        kwargs.pop("n_threads", None)
    _check_structure(cls, file, kwargs)
    warn_of_new_versions(file.name, manifest.get("simulators", {}), "The env may behave differently.")
    if env is not None:
        env = as_vec_env(env)
        if _has_other_agents(file, env):
            model = restore_model(cls, file, None, before_parameters, **kwargs)._for_agents_of(env)  # type: ignore[attr-defined]
            model.set_env(env)
            return model
        env = cls._wrap_env(for_training(env, manifest.get("preprocessing", {})))
    overridden = {*kwargs, *(kwargs.get("custom_objects") or {})}
    with _naming_failures(file):
        schedules = _further_schedules(cls, file, overridden)
        options = {**getattr(cls, "_released_defaults", {}), **manifest.get("options", {})}
        arguments = {**options, **schedules, **_load_arguments(cls, file, env, kwargs)}
        with placeholders_loading(arguments["custom_objects"]):
            model = _load(cls, file, env, arguments, before_parameters)
    for name in [name for name in vars(model) if name.startswith(FUNCTION_PREFIX)]:
        delattr(model, name)
    if env is None and manifest:
        setattr(model, SAVED_ENV, {entry: manifest.get(entry, {}) for entry in ENV_ENTRIES})
    if env is not None and isinstance(model.action_noise, VectorizedActionNoise) and model.action_noise.n_envs != env.num_envs:
        model.action_noise = model.action_noise.base_noise  # learn() makes a copy for each env.
    is_ours = hasattr(model, "_load_own_state")
    if is_ours and "state" in manifest and not manifest["stock"]:  # A stock model's file has no state of ours.
        model._load_own_state(manifest["state"])  # type: ignore[attr-defined]
    if is_ours:
        model._honour_overrides(overridden)  # type: ignore[attr-defined]
    if is_ours and not manifest.get("adapts_spaces"):
        _warn_of_adapted_spaces(file, model)
    return model


def _has_other_agents(file: ModelFile, env: VecEnv) -> bool:
    """Whether the file has shared policies, and ``env`` is a PettingZoo env with other agents than in training."""
    if not file.manifest.get("options", {}).get("shared_weights"):
        return False
    present = pettingzoo_spaces(env)
    trained = saved_attributes(file, ["_agent_spaces"]).get("_agent_spaces")
    return bool(present and trained and present.keys() != trained.keys())


def _check_structure(cls: type, file: ModelFile, kwargs: dict[str, Any]) -> None:
    options = file.manifest.get("options", {})
    if ("agents" in options) != ("agents" in getattr(cls, "_option_names", ())):
        holds = "one policy for each agent" if "agents" in options else "a single policy"
        raise ValueError(f"{file.name} holds {holds}, which {cls.__name__} cannot load. Use sb3_ext.load(path).")
    if "agents" in kwargs and list(kwargs["agents"]) != list(options.get("agents", ())):
        raise ValueError(
            f"{file.name} holds the agents {list(options.get('agents', ()))}. Keep their names, or leave out agents=."
        )
    saved_ent_coef = file.stock_data().get("ent_coef") if "ent_coef" in kwargs else None
    if saved_ent_coef is not None and str(saved_ent_coef).startswith("auto") != str(kwargs["ent_coef"]).startswith("auto"):
        raise ValueError(
            f"{file.name} was built with ent_coef={saved_ent_coef!r}, and cannot change between a learned and a fixed one. "
            "Build a new model, and copy the weights with model.policy.load_state_dict(..., strict=False)."
        )
    for name in getattr(cls, "_structural_options", ()):
        if name not in kwargs:
            continue
        saved = options.get(name, cls._structure_in_parents_file(name, kwargs[name]))  # type: ignore[attr-defined]
        given, saved = (list(each) if isinstance(each, tuple) else each for each in (kwargs[name], saved))
        if (given or None) != (saved or None):
            raise ValueError(f"{file.name} was built with {name}={saved!r}, which its weights need. Leave it out.")


def _further_schedules(cls: type, file: ModelFile, overridden: set[str]) -> dict[str, Any]:
    """The schedules for which SB3's part of the file holds a number, except those that the user replaces."""
    schedules = schedules_from_data(file.manifest.get("further_schedules", {}))
    keys = {key for key in file.stock_data() if key.startswith(FUNCTION_PREFIX)}
    functions = saved_attributes(file, keys - {FUNCTION_PREFIX + name for name in overridden}) if keys else {}
    schedules |= {key.removeprefix(FUNCTION_PREFIX): function for key, function in functions.items()}
    return followed_by(cls, {name: each for name, each in schedules.items() if name not in overridden}, file.name)


def _load_arguments(cls: type, file: ModelFile, env: VecEnv | None, given: dict[str, Any]) -> dict[str, Any]:
    """The arguments for SB3's ``load``: the user's, and whatever else it needs to open this file for this env."""
    data = file.stock_data()
    users_objects = given.get("custom_objects") or {}
    foreign = foreign_code_replacements(file, data.keys() - users_objects.keys())
    aliased = [name for name in file.manifest.get("aliased", ()) if name not in users_objects]
    objects = {
        **foreign,
        **modern_attributes({name: entry for name, entry in data.items() if name not in users_objects}),
        **schedules_of_rl_zoo(data),
        **schedules_from_data(file.manifest.get("schedules", {})),
        **resolved_attributes(data, aliased),
        **{name: None for name in data if name.startswith(FUNCTION_PREFIX)},  # _further_schedules reads these.
        **users_objects,
    }
    if file.manifest.get("agent_schedules") and "agent_kwargs" in data.keys() - users_objects.keys():
        agent_kwargs = saved_attributes(file, ["agent_kwargs"], objects)["agent_kwargs"]
        objects["agent_kwargs"] = with_agent_rates(agent_kwargs, file.manifest["agent_schedules"])
    arguments = dict(given)
    if given.get("action_masks") and not file.manifest.get("options", {}).get("action_masks"):
        arguments["force_reset"] = True  # The file does not hold the masks of its last observations.
    if env is not None:
        objects |= adopted_spaces(saved_attributes(file, SPACE_ATTRIBUTES, objects), env)
        if data.get("n_envs") != env.num_envs:
            arguments["force_reset"] = True
    if hasattr(cls, "_load_own_state") and "replay_buffer_kwargs" not in {*given, *users_objects}:
        objects |= _updated_n_step_kwargs(file, given)
    if "policy_kwargs" in given:
        saved = saved_attributes(file, ["policy_kwargs"], objects).get("policy_kwargs", {})
        added = {key: saved[key] for key in getattr(cls, "_added_policy_kwargs", ()) if key in saved}
        if added | (given["policy_kwargs"] or {}) == saved:
            del arguments["policy_kwargs"]
    if hasattr(cls, "_load_own_state") and given.get("device", "auto") == "auto":
        arguments["device"] = "cpu"  # Our models choose a device once their policy is known, or always use the CPU.
        arguments["_is_device_auto"] = True
    return {**arguments, "custom_objects": objects}


def _updated_n_step_kwargs(file: ModelFile, given: Mapping[str, object]) -> dict[str, object]:
    """Pass a new ``gamma`` or ``n_steps`` on to an n-step buffer, in whose saved arguments SB3 keeps copies of them."""
    changed = {name: given[name] for name in given.keys() & {"gamma", "n_steps"}}
    changed = {name: value for name, value in changed.items() if not callable(value)}  # The loop passes a schedule on.
    if not changed or "replay_buffer_kwargs" not in file.stock_data():
        return {}
    saved = saved_attributes(file, ["replay_buffer_kwargs", "n_steps"])
    settings = saved["replay_buffer_kwargs"]
    is_copy = "gamma" in settings and settings.get("n_steps") == saved.get("n_steps")
    return {"replay_buffer_kwargs": settings | changed} if is_copy else {}


def saved_attributes(file: ModelFile, names: Container[str], replacements: dict[str, Any] | None = None) -> dict[str, Any]:
    """Unpickle the model's attributes ``names``, leaving out any that the file lacks."""
    entries = {name: entry for name, entry in file.stock_data().items() if name in names}
    replacements = replacements or {}
    foreign = foreign_code_replacements(file, entries.keys() - replacements.keys())
    return json_to_data(json.dumps(entries), foreign | replacements)


def _load(
    cls: type[Model],
    file: ModelFile,
    env: VecEnv | None,
    arguments: dict[str, Any],
    before_parameters: Callable[[Model], None] | None,
) -> Model:
    if before_parameters is not None:
        # SB3's load() sets extra arguments as attributes. This one shadows set_parameters, and only collects the parameters.
        parameters: dict[str, Any] = {}
        model = _load(cls, file, env, {**arguments, "set_parameters": lambda given, **_: parameters.update(given)}, None)
        del model.set_parameters
        before_parameters(model)
        model.set_parameters(parameters)
        return model
    try:
        return _stock_load(cls, file, env, arguments)
    except Exception as error:  # A replay buffer that lacks its env, its module or memory can raise any type of error.
        if env is not None or not issubclass(cls, OffPolicyAlgorithm):
            raise
        return _load_without_buffer(cls, file, arguments, error)


def _stock_load(cls: type[Model], file: ModelFile, env: VecEnv | None, arguments: dict[str, Any]) -> Model:
    objects = dict(arguments["custom_objects"])
    if objects.get("replay_buffer_kwargs") is not None:  # SB3 mutates this dict, and NO_BUFFER's is shared by all loads.
        objects["replay_buffer_kwargs"] = dict(objects["replay_buffer_kwargs"])
    arguments = arguments | {"custom_objects": objects}
    model = BaseAlgorithm.load.__func__(cls, io.BytesIO(file.content), env, **arguments)  # type: ignore[attr-defined]
    _move_variables(model)
    return model


def _move_variables(model: BaseAlgorithm) -> None:
    """SB3 leaves loose tensors, such as SAC's ``log_ent_coef``, on the device that it was given. Ours may choose another."""
    for name in model._get_torch_save_params()[1]:
        variable = recursive_getattr(model, name)
        if variable is not None and variable.device.type != model.device.type:
            variable.data = variable.data.to(model.device)


def _load_without_buffer(cls: type[Model], file: ModelFile, arguments: dict[str, Any], cause: Exception) -> Model:
    try:
        model = _stock_load(cls, file, None, {**arguments, "custom_objects": arguments["custom_objects"] | NO_BUFFER})
    except Exception:
        raise cause from None
    missing_buffer = Placeholder(
        f"{file.name} was loaded without its replay buffer, which could not be built ({cause}). "
        "To train it, pass env= to load()."
    )
    vars(model).update(saved_attributes(file, ["buffer_size"]), replay_buffer=missing_buffer)
    try:
        vars(model).update(saved_attributes(file, NO_BUFFER, arguments["custom_objects"]))
    except ImportError as error:
        warnings.warn(
            f"The replay buffer of {file.name} is left out ({error}). The model can act, but not learn.", stacklevel=1
        )
    return model


@contextmanager
def _naming_failures(file: ModelFile) -> Iterator[None]:
    """Re-raise an error from loading with the name of the file, and of the entry or member that caused it."""
    try:
        yield
    except ModuleNotFoundError as error:
        entry = next((name for name in file.stock_data() if _raises(ImportError, saved_attributes, file, [name])), None)
        if entry is None:
            raise
        raise ModuleNotFoundError(
            f"{file.name} needs the module {error.name!r} for its {entry}, and there is none. Install that module or put it "
            f"on Python's path, or replace the entry: load(..., custom_objects={{{entry!r}: ...}}).",
            name=error.name,
        ) from error
    except Exception as error:
        member = _unreadable_member(file)
        if member is None:
            raise
        raise DamagedFileError(file.name, f"its {member} cannot be read") from error


def _raises(kind: type[Exception] | UnionType, function: Callable[..., object], *arguments: object) -> bool:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            function(*arguments)
    except Exception as error:
        return isinstance(error, kind)
    return False


def _unreadable_member(file: ModelFile) -> str | None:
    with zipfile.ZipFile(io.BytesIO(file.content)) as archive:
        members = {name: archive.read(name) for name in archive.namelist() if name.endswith(".pth")}
    for name in {"policy.pth": None, **members}:
        if name not in members or _raises(Exception, _check_torch_member, members[name]):
            return name
    for name in file.stock_data():
        fails = _raises(Exception, saved_attributes, file, [name])
        if fails and not _raises(ImportError | InputError, saved_attributes, file, [name]):
            return f"entry {name!r}"
    return None


def _check_torch_member(content: bytes) -> None:
    if not isinstance(th.load(io.BytesIO(content), map_location="cpu", weights_only=True), dict | None):
        raise TypeError("It holds no state_dict.")


def _warn_of_adapted_spaces(file: ModelFile, model: BaseAlgorithm) -> None:
    """SB3, and sb3_ext up to 0.3.0, ignored a ``start`` and sent fractions to an integer Box."""
    is_affected = has_start(model.observation_space) or has_start(model.action_space) or is_integer_box(model.action_space)
    if is_affected and file.manifest.get("algorithm") != "option_a3c":
        warnings.warn(
            f"{file.name} was trained without regard to the start or the integers of its spaces, {model.observation_space} "
            f"and {model.action_space}. They are obeyed now, so it acts differently. Train it further, or anew.",
            stacklevel=1,
        )
