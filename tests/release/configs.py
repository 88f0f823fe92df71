"""Writes configs that hold every key, name and choice that ``sb3-ext check`` takes."""

import io
import re
import typing
from contextlib import redirect_stderr
from inspect import Parameter
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import sb3_contrib
import stable_baselines3

import sb3_ext
from sb3_ext.cli import main
from tests.release import write_yaml
from tests.release.api import policy_settings
from tests.release.commands import parser_of, run
from tests.release.envs import TWO_AGENTS
from tests.release.signatures import method_parameters

_RUN_KEYS = {
    "n_timesteps": "1e5",
    "n_envs": 1,
    "normalize": False,
    "frame_stack": None,
    "env_kwargs": {},
    "monitor_kwargs": {},
    "env_wrapper": [],
    "vec_env_wrapper": [],
    "callback": [],
}
_NOISES = ("normal", "ornstein-uhlenbeck")
_ACTIVATIONS = (
    "ELU",
    "GELU",
    "Hardtanh",
    "Identity",
    "LeakyReLU",
    "Mish",
    "ReLU",
    "SELU",
    "SiLU",
    "Sigmoid",
    "Softplus",
    "Tanh",
)
_OPTIMIZERS = ("Adagrad", "Adam", "AdamW", "NAdam", "RAdam", "RMSprop", "SGD")
_EXTRACTORS = ("FlattenExtractor", "NatureCNN", "CombinedExtractor", "NarrowCNN", "SmallCNN", "ImageAndVectorExtractor")
_OPTION = {"policy": "my.policy", "is_done": "my.aim", "can_start": "my.test", "max_steps": 5, "min_steps": 2, "clone": True}
_NORMALIZER = {
    "training": True,
    "norm_obs": True,
    "norm_reward": True,
    "clip_obs": 5,
    "clip_reward": 5,
    "gamma": 0.9,
    "epsilon": 1e-8,
    "norm_obs_keys": ["observation"],
}
# The forms of values, and the keys inside them. Each is pinned for one algorithm.
_FORMS: dict[str, list[dict[str, Any]]] = {
    "ppo": [
        {"learning_rate": "lin_3e-4", "clip_range": "lin_0.2"},
        {"policy": "my.Policy"},
        {"normalize": _NORMALIZER},
        {"frame_stack": 4},
        {"env_wrapper": "my.Wrapper", "vec_env_wrapper": ["my.Wrapper"], "callback": [{"my.Callback": {"size": 1}}]},
        {"search_space": {"gamma": None, "n_steps": [64, 256], "vf_coef": {"low": 0.1, "high": 1, "log": True}}},
        {"search_space": {"policy_kwargs.net_arch": [[64, 64], [128]]}},
        {"rollout_buffer_class": "RolloutBuffer"},
        {"rollout_buffer_class": "DictRolloutBuffer"},
        {"policy_kwargs": "dict(activation_fn=th.nn.ReLU, optimizer_class=torch.optim.Adam)"},
        {"policy_kwargs": "dict(optimizer_class=RMSpropTFLike)"},
        *({"policy_kwargs": f"dict(activation_fn=nn.{name})"} for name in _ACTIVATIONS),
        *({"policy_kwargs": f"dict(optimizer_class=optim.{name})"} for name in _OPTIMIZERS),
        *({"policy_kwargs": f"dict(features_extractor_class={name})"} for name in _EXTRACTORS),
    ],
    "dual_ppo": [
        {"agents": {"robot": {"obs": "0:2", "action": [0], "reward": "comfort"}}},
        {"agents": TWO_AGENTS, "partners": {"left": "earlier.zip"}},
        {"agents": TWO_AGENTS, "partners": {"left": "my.partner"}},
        {"agent_kwargs": {"robot": {"learning_rate": "lin_1e-3", "policy": "MlpGruPolicy", "time_feature": True}}},
    ],
    "option_a3c": [{"options": {"reach": _OPTION}, "features": "my.features"}],
    "sac": [{"train_freq": [1, "episode"]}, {"ent_coef": "auto_0.1"}, {"ent_coef": 0.1}, {"target_entropy": -1.0}],
    "tqc": [{"replay_buffer_class": name} for name in ("HerReplayBuffer", "ReplayBuffer", "DictReplayBuffer")],
}


def algorithm_names() -> list[str]:
    """Those that ``train --help`` lists."""
    (action,) = [each for each in parser_of("train")._actions if "--algo" in each.option_strings]
    return re.search(r"one of (.*?) \(", action.help)[1].split(", ")


def write_configs(folder: Path) -> None:
    """A file for each algorithm, and a list of those that take ``--stock``."""
    folder.mkdir()
    for algo in algorithm_names():
        path = folder / f"{algo}.yml"
        write_yaml(path, _sections(algo))
        run("check", path, "--algo", algo)
    stock = [algo for algo in algorithm_names() if _is_valid({"n_envs": 1}, algo, "--stock")]
    (folder / "stock.txt").write_text("\n".join(stock) + "\n")


def _is_valid(section: dict[str, Any], algo: str, *flags: str) -> bool:
    with TemporaryDirectory() as folder, redirect_stderr(io.StringIO()):
        path = Path(folder, "config.yml")
        write_yaml(path, {"default": section})
        return main(["check", str(path), "--algo", algo, *flags]) == 0


def _class_of(algo: str) -> type:
    with TemporaryDirectory() as folder:
        path = Path(folder, "config.yml")
        write_yaml(path, {"default": {"n_envs": 1}})
        printed, _ = run("check", path, "--algo", algo)
    name = re.search(r"is valid for (\w+)", printed)[1]
    return next(getattr(package, name) for package in (sb3_ext, stable_baselines3, sb3_contrib) if hasattr(package, name))


def _sections(algo: str) -> dict[str, Any]:
    cls = _class_of(algo)
    parameters = [each for each in method_parameters(cls, "__init__") if each.default is not Parameter.empty]
    sections = {"every key": dict(_RUN_KEYS)}
    for each in parameters:
        if _is_valid({each.name: _written(each.default)}, algo):  # The others are set by flags.
            sections["every key"][each.name] = _written(each.default)
            for choice in _choices(each.annotation):
                sections[f"{each.name} {choice}"] = {each.name: choice}
    for noise in _NOISES:
        section = {"noise_type": noise, "noise_std": 0.1}
        if _is_valid(section, algo):
            sections[f"noise_type {noise}"] = section
    for name, policy in cls.policy_aliases.items():
        settings = {each.name: _written(each.default) for each in policy_settings(policy)}
        sections[name] = {"policy": name, "policy_kwargs": settings}
    for number, section in enumerate(_FORMS.get(algo, []), start=1):
        sections[f"form {number}"] = section
    return sections


def _written(default: Any) -> Any:
    """A default as a config spells it."""
    if isinstance(default, tuple):
        return list(default)
    if not isinstance(default, type):
        return default
    if default.__module__.startswith("torch."):
        return f"{default.__module__.split('.')[1]}.{default.__name__}"
    return default.__name__


def _choices(annotation: Any) -> list[Any]:
    if typing.get_origin(annotation) is typing.Literal:
        return list(typing.get_args(annotation))
    return [choice for member in typing.get_args(annotation) for choice in _choices(member)]
