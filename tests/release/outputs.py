"""What short runs of the commands log, print as JSON and write to files."""

import csv
import json
import zipfile
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from sb3_ext import Demonstrations
from tests.release import envs, read_yaml, write_yaml
from tests.release.commands import run


class Run(NamedTuple):
    algo: str
    config: dict[str, Any]
    env: str = "release/Noise-v0"


_SMALL = {"n_timesteps": 40, "policy_kwargs": {"net_arch": [8]}}
_PPO = {"n_steps": 8, "batch_size": 8, "n_epochs": 1, "clip_range_vf": 0.2}
_ACKTR = {"n_steps": 8, "desired_kl": 0.01, "n_critic_steps": 1}
_TEAM = {"agents": envs.TWO_AGENTS}
_OFF_POLICY = {"learning_starts": 8, "batch_size": 8, "buffer_size": 100, "train_freq": 4}
_NOISE = {"noise_type": "normal", "noise_std": 0.1}
_DQN_OPTIONS = {"prioritized_replay": True, "param_noise": True}
_OPTIONS = {"push": {"policy": f"{envs.__name__}.push", "is_done": f"{envs.__name__}.is_positive", "clone": True}}
_CALLBACKS = [
    {"sb3_ext.EpisodeStatsCallback": {"keys": ["r", "height", "rooms"], "step_keys": ["speed"]}},
    {"sb3_ext.EvalCallback": {"eval_env": "release/Noise-v0", "eval_freq": 20, "episode_keys": ["height", "rooms"]}},
    "sb3_ext.PhaseTimerCallback",
]
RUNS = {
    "ppo": Run("ppo", _PPO),
    "ppo with memory": Run("ppo", {**_PPO, "policy": "MlpGruPolicy"}),
    "ppo with callbacks": Run("ppo", {**_PPO, "callback": _CALLBACKS}),
    "a2c": Run("a2c", {}),
    "acktr": Run("acktr", {"n_steps": 8}),
    "acktr with desired_kl": Run("acktr", _ACKTR),
    "dual_ppo": Run("dual_ppo", {**_PPO, **_TEAM}),
    "dual_ppo with a group": Run("dual_ppo", {**_PPO, **_TEAM, "shared_weights": {"both": ["left", "right"]}}),
    "dual_a2c": Run("dual_a2c", _TEAM),
    "dual_acktr": Run("dual_acktr", {**_ACKTR, **_TEAM}),
    "gail": Run("gail", {**_PPO, "warmup_epochs": 1, "discriminator_arch": [8], "discriminator_batch_size": 8}),
    "gac": Run("gac", _OFF_POLICY),
    "ddpg": Run("ddpg", {**_OFF_POLICY, **_NOISE, "noise_decay": 0.9, "critic_learning_rate": 0.01}),
    "dqn": Run("dqn", _OFF_POLICY, "release/Choice-v0"),
    "dqn with options": Run("dqn", {**_OFF_POLICY, **_DQN_OPTIONS}, "release/Choice-v0"),
    "option_a3c": Run("option_a3c", {"options": _OPTIONS, "cloning_steps": 20}),
    "sac": Run("sac", _OFF_POLICY),
    "sac with gSDE": Run("sac", {**_OFF_POLICY, "use_sde": True}),
    "td3": Run("td3", {**_OFF_POLICY, **_NOISE}),
    "tqc": Run("tqc", _OFF_POLICY),
}


def train(spec: Run, folder: Path, *flags: Any) -> Path:
    """Train below ``folder``, and return the run's own folder."""
    config = {**_SMALL, **spec.config}
    if spec.algo == "gail":
        config["demonstrations"] = str(folder / "expert.npz")
        Demonstrations([{"obs": np.ones((9, 4)), "acts": np.ones((8, 2)), "terminal": True}]).save(config["demonstrations"])
    write_yaml(folder / "config.yml", config)
    words = ["train", "--algo", spec.algo, "--env", spec.env, "-conf", folder / "config.yml", "-f", folder, "--seed", 0]
    run(*words, "--log-interval", 1, "--eval-freq", 20, "--eval-episodes", 1, "--verbose", 0, *flags)
    return folder / spec.algo / f"{spec.env.replace('/', '-')}_1"


def log_keys(name: str, folder: Path) -> list[str]:
    return sorted(_columns(train(RUNS[name], folder) / "progress.csv"))


def _columns(path: Path) -> list[str]:
    lines = [line for line in path.read_text().splitlines() if not line.startswith("#")]
    return next(csv.reader(lines))


def _files(folder: Path) -> list[str]:
    """Hidden files, such as locks, are no part of the layout."""
    return sorted(path.relative_to(folder).as_posix() for path in folder.rglob("[!.]*") if path.is_file())


def _array_names(path: Path) -> list[str]:
    with np.load(path) as arrays:
        return sorted(arrays)


def _shape_of(value: Any) -> Any:
    """A JSON value with the kind of each entry in its place."""
    if isinstance(value, dict):
        return {key: _shape_of(entry) for key, entry in value.items()}
    if isinstance(value, list):
        return {"each": _shape_of(value[0])}
    return "number" if isinstance(value, (int, float)) else type(value).__name__


def _printed_json(*words: Any) -> Any:
    printed, _ = run(*words, "--episodes", 1, "--json")
    return _shape_of(json.loads(printed))


def describe_json(folder: Path) -> dict[str, Any]:
    """What each ``--json`` prints."""
    single = train(RUNS["ppo"], folder)
    team = train(RUNS["dual_ppo"], folder)
    return {
        "eval": _printed_json("eval", single),
        "eval of a team": _printed_json("eval", team),
        "crossplay": _printed_json("crossplay", team, team),
    }


def describe_run_files(folder: Path) -> dict[str, Any]:
    """The files of ``train`` and ``record``, and the keys inside them."""
    path = train(Run("ddpg", {**_OFF_POLICY, "normalize": True}), folder, "--save-replay-buffer")
    run("record", path, "--episodes", 1, "-o", folder / "recorded.npz")
    monitor_header = (path / "0.monitor.csv").read_text().splitlines()[0]
    with zipfile.ZipFile(path / "rl_model_40_steps.zip") as checkpoint:
        members = sorted(checkpoint.namelist())
        manifest = json.loads(checkpoint.read("sb3_ext/manifest.json"))
    return {
        "files": _files(path),
        "args.yml": sorted(read_yaml(path / "release-Noise-v0" / "args.yml")),
        "evaluations.npz": _array_names(path / "evaluations.npz"),
        "monitor's header": sorted(json.loads(monitor_header.removeprefix("#"))),
        "monitor's columns": _columns(path / "0.monitor.csv"),
        "zip's members": members,
        "zip's manifest": sorted(manifest),
        "recorded.npz": _array_names(folder / "recorded.npz"),
    }


def describe_study_files(folder: Path) -> dict[str, Any]:
    """The files of ``tune``, which is started here as in RL Zoo."""
    study = ["--algo", "a2c", "--env", "release/Noise-v0", "--gym-packages", envs.__name__, "-f", folder, "--seed", 0]
    budget = ["-n", 80, "--n-trials", 1, "--n-finalists", 1, "--n-final-seeds", 1, "--eval-episodes", 1]
    run("train", "-optimize", *study, *budget, "--study-name", "pins", "-params", "n_envs:1", "backend:torch")
    files = [name for name in _files(folder) if "study.db." not in name]  # Without the storage's locks.
    columns = [name for name in _columns(folder / "a2c" / "report_pins.csv") if not name.startswith("params_")]
    return {"files": files, "report's columns": columns}
