"""Files whose pickles name classes of this library by their modules, and agents that were exported."""

import pickle
from pathlib import Path
from typing import Any

import numpy as np
import stable_baselines3 as sb3
import torch as th
from gymnasium import spaces
from stable_baselines3.common.policies import BasePolicy

from sb3_ext import PPO, AgentSpec, DualACKTR, DualPPO, ImageAndVectorExtractor, NarrowCNN, SmallCNN, make_vec_env
from tests.release import write_yaml
from tests.release.envs import TWO_AGENTS, Noise, box, image

SENSES = spaces.Dict({"camera": image(5), "joints": box(3)})
SPECS = {
    "sliced": {"obs": "0:2", "action": [0, 2], "reward": "comfort"},
    "keyed": {"obs": {"own": "camera"}, "action": "arm", "reward": None},
}
_THREE_SENSES = {
    "Mlp": AgentSpec("joints", [0]),
    "Cnn": AgentSpec("camera", [1]),
    "MultiInput": AgentSpec(["camera", "joints"], [2]),
}
_SMALL_CNN = {"features_extractor_class": SmallCNN, "features_extractor_kwargs": {"features_dim": 4}}
_SMALL_MIXED = {"features_extractor_class": ImageAndVectorExtractor, "features_extractor_kwargs": {"cnn_output_dim": 4}}
_EXTRACTORS = {"Mlp": {}, "Cnn": _SMALL_CNN, "MultiInput": _SMALL_MIXED}
_N_STEPS = 3


def observation(space: spaces.Space, step: int) -> Any:
    """A fixed one for each step. No generator makes it, since their streams may change."""
    if isinstance(space, spaces.Dict):
        return {key: observation(entry, step) for key, entry in space.items()}
    wave = np.sin(np.arange(np.prod(space.shape)) + step).reshape(space.shape)
    return (127 * (wave + 1)).astype(np.uint8) if space.dtype == np.uint8 else wave.astype(space.dtype)


def behaviour_of(policy: BasePolicy) -> dict[str, Any]:
    """Its actions along an episode and its memory after that. The sum of squares covers the weights that do not act."""
    state = None
    actions = []
    for step in range(_N_STEPS):
        action, state = policy.predict(observation(policy.observation_space, step), state, deterministic=True)
        actions.append(action.tolist())
    weights = policy.parameters_to_vector().astype(np.float64)
    return {
        "actions": actions,
        "state": [float(number) for array in state or () for number in np.ravel(array)],
        "weights": weights.size,
        "sum of squares": float(weights @ weights),
    }


def _shaken(model: Any) -> Any:
    """New policies act close to zero, whatever they see. After this, a wrong weight shows in the actions."""
    with th.no_grad():
        for parameter in model.policy.parameters():
            parameter += 0.3 * th.randn_like(parameter) / parameter[0].numel() ** 0.5
    return model


def _single(algorithm: type, policy: Any, space: spaces.Space, **policy_kwargs: Any) -> Any:
    policy_kwargs = {"net_arch": [4], **policy_kwargs}
    return _shaken(algorithm(policy, Noise(space), n_steps=8, batch_size=8, policy_kwargs=policy_kwargs, seed=0, device="cpu"))


def _team(policy: str, env: Any, policy_kwargs: dict[str, Any], **kwargs: Any) -> DualPPO:
    policy_kwargs = {"net_arch": [4], **policy_kwargs}
    return _shaken(DualPPO(policy, env, n_steps=8, batch_size=8, policy_kwargs=policy_kwargs, seed=0, device="cpu", **kwargs))


def _team_with_memory(network: str) -> DualPPO:
    """Each of its agents has another of the network's three policies."""
    own = {name: {"policy": f"{name}{network}Policy", "policy_kwargs": _EXTRACTORS[name]} for name in _THREE_SENSES}
    return _team(f"Mlp{network}Policy", Noise(SENSES, box(3)), {"memory_size": 3}, agents=_THREE_SENSES, agent_kwargs=own)


def _team_with_informed_critics() -> DualACKTR:
    settings = {"n_steps": 8, "policy_kwargs": {"net_arch": [4]}, "seed": 0, "device": "cpu"}
    return _shaken(DualACKTR("MlpPolicy", Noise(), agents=TWO_AGENTS, informed_critic=True, **settings))


def write_embedding_files(folder: Path) -> None:
    """Zips are SB3's own ``PPO``. A ``.pth`` comes from ``policy.save``, and its name starts with that of its policy."""
    folder.mkdir()
    narrow = {"features_extractor_class": NarrowCNN, "features_extractor_kwargs": {"features_dim": 4}}
    stock_models = {
        "NarrowCNN.zip": _single(sb3.PPO, "CnnPolicy", image(36), **narrow),
        "SmallCNN.zip": _single(sb3.PPO, "CnnPolicy", image(5), **_SMALL_CNN),
        "ImageAndVectorExtractor.zip": _single(sb3.PPO, "MultiInputPolicy", SENSES, **_SMALL_MIXED),
        "MlpGruPolicy.zip": _single(sb3.PPO, PPO.policy_aliases["MlpGruPolicy"], box(4), memory_size=3),
    }
    models = {
        "CnnPolicy.pth": _single(PPO, "CnnPolicy", image(5), **_SMALL_CNN),
        "MultiInputLstmPolicy.pth": _single(PPO, "MultiInputLstmPolicy", SENSES, memory_size=3, **_SMALL_MIXED),
        "SplitPolicy-gru.pth": _team_with_memory("Gru"),
        "SplitPolicy-lstm.pth": _team_with_memory("Lstm"),
        "SplitPolicy-central.pth": _team("MlpPolicy", Noise(), {}, agents=TWO_AGENTS, central_critic=True),
        "SplitPolicy-informed.pth": _team_with_informed_critics(),
    }
    for name, model in stock_models.items():
        model.save(folder / name)
    for name, model in models.items():
        model.policy.save(folder / name)
    specs = {name: AgentSpec(**fields) for name, fields in SPECS.items()}
    (folder / "specs.pkl").write_bytes(pickle.dumps(specs))
    write_yaml(folder / "expected.yml", {name: behaviour_of(model.policy) for name, model in (stock_models | models).items()})


def exporting_team() -> DualPPO:
    """A team with statistics and central critics. One agent reads numbers, and the other an image too."""
    agents = {"arm": AgentSpec("joints", [0]), "eye": AgentSpec(["camera", "joints"], [1])}
    env = make_vec_env(lambda: Noise(SENSES), seed=0, normalize=True)
    own = {"eye": {"policy_kwargs": _SMALL_MIXED}}
    return _team("MlpPolicy", env, {}, agents=agents, agent_kwargs=own, central_critic=True)


def team_actions(team: DualPPO) -> np.ndarray:
    """For the fixed raw observations: ``(n_steps, n_agents)``."""
    normalizer = team.get_vec_normalize_env()
    observations = [normalizer.normalize_obs(observation(SENSES, step)) for step in range(_N_STEPS)]
    return np.array([team.predict(each, deterministic=True)[0] for each in observations])


def write_exported_agents(folder: Path) -> None:
    """Each agent, with the actions that it took inside its team."""
    folder.mkdir()
    team = exporting_team().learn(16)
    actions = team_actions(team)
    expected = {}
    for column, name in enumerate(team.policy.agents):
        team.export_agent(name, folder / f"{name}.zip")
        expected[name] = actions[:, column].tolist()
    write_yaml(folder / "expected.yml", expected)
