"""Spaces mean what they say, in every algorithm and on both back ends."""

from copy import deepcopy

import gymnasium as gym
import numpy as np
import pytest
import stable_baselines3 as sb3
from gymnasium import spaces
from stable_baselines3.common.vec_env import VecEnvWrapper

from sb3_ext import (
    A2C,
    ACKTR,
    DDPG,
    DQN,
    GAC,
    GAIL,
    PPO,
    DualPPO,
    OptionA3C,
    clone_behaviour,
    evaluate,
    load,
    make_vec_env,
    record,
)
from sb3_ext.cli import main
from sb3_ext.core.registry import algorithm_class
from tests.envs import NoiseEnv, box
from tests.helpers import assert_same, weights
from tests.test_cli import in_empty_folder  # noqa: F401

SMALL = {"policy_kwargs": {"net_arch": [8]}, "seed": 0}
ON_POLICY = {**SMALL, "n_steps": 16}
OFF_POLICY = {**SMALL, "learning_starts": 10, "batch_size": 8, "buffer_size": 200}
WHOLE = {"a": {"obs": ":", "action": ":"}}


def gail(policy, env, **kwargs):
    demonstrations = record(PPO(policy, env, **ON_POLICY, batch_size=16), env, 3, seed=0, deterministic=False)
    arguments = {"warmup_epochs": 1, "cloning_updates": 2, "discriminator_arch": [8], "batch_size": 16}
    return GAIL(policy, env, demonstrations, **ON_POLICY, **arguments, **kwargs)


BUILDERS = {
    "ppo": lambda policy, env, **kwargs: PPO(policy, env, batch_size=16, **ON_POLICY, **kwargs),
    "gru": lambda policy, env, **_: PPO(policy.replace("Policy", "GruPolicy"), env, batch_size=16, **ON_POLICY),
    "a2c": lambda policy, env, **kwargs: A2C(policy, env, **ON_POLICY, **kwargs),
    "acktr": lambda policy, env, **kwargs: ACKTR(policy, env, **ON_POLICY, **kwargs),
    "dual": lambda policy, env, **kwargs: DualPPO(
        policy, env, agents=WHOLE, central_critic=True, batch_size=16, **ON_POLICY, **kwargs
    ),
    "gail": gail,
    "dqn": lambda policy, env, **kwargs: DQN(policy, env, exploration_final_eps=0.5, **OFF_POLICY, **kwargs),
    "noisy dqn": lambda policy, env, **kwargs: DQN(
        policy, env, param_noise=True, prioritized_replay=True, **OFF_POLICY, **kwargs
    ),
    "ddpg": lambda policy, env, **kwargs: DDPG(policy, env, **OFF_POLICY, **kwargs),
    "gac": lambda policy, env, **kwargs: GAC(policy, env, **OFF_POLICY, **kwargs),
}


def build(name, env, **kwargs):
    return BUILDERS[name]("MultiInputPolicy" if isinstance(env.observation_space, spaces.Dict) else "MlpPolicy", env, **kwargs)


def actions_for(name):
    if "dqn" in name:
        return spaces.Discrete(3)
    return box(2) if name in ("ddpg", "gac") else spaces.MultiDiscrete([2, 3])


class Relabelled(gym.Wrapper):
    """The same task with a start on every discrete space, and the shape () on every Box of one observation."""

    def __init__(self, env):
        super().__init__(env)
        self.observation_space = self._space(env.observation_space)
        self.action_space = self._space(env.action_space)

    def _space(self, space):
        if isinstance(space, spaces.Dict):
            return spaces.Dict({key: self._space(member) for key, member in space.items()})
        if isinstance(space, spaces.Discrete):
            return spaces.Discrete(space.n, start=-1)
        if isinstance(space, spaces.MultiDiscrete):
            return spaces.MultiDiscrete(space.nvec, start=[5, -7])
        return spaces.Box(-1, 1, ()) if space.shape == (1,) else space

    def observation(self, obs, space=None):
        space = space or self.observation_space
        if isinstance(obs, dict):
            return {key: self.observation(value, space[key]) for key, value in obs.items()}
        return np.reshape(obs + getattr(space, "start", 0), space.shape)

    def reset(self, **kwargs):
        return self.observation(self.env.reset(**kwargs)[0]), {}

    def step(self, action):
        assert self.action_space.contains(action)
        obs, *rest = self.env.step(action - getattr(self.action_space, "start", 0))
        return self.observation(obs), *rest


def dict_space():
    return spaces.Dict({"cell": spaces.Discrete(4), "pair": spaces.MultiDiscrete([2, 3]), "height": box(1), "rest": box(2)})


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("name", BUILDERS)
@pytest.mark.parametrize("space", [dict_space, lambda: spaces.Discrete(4), lambda: box(1)], ids=["dict", "discrete", "scalar"])
def test_a_start_or_the_shape_of_a_scalar_changes_nothing_but_the_labels(name, space, backend, tmp_path):
    def plain_env():
        return NoiseEnv(space(), actions_for(name))

    plain = build(name, plain_env(), backend=backend).learn(48)
    relabelled = build(name, Relabelled(plain_env()), backend=backend).learn(48)
    assert_same(weights(relabelled), weights(plain))

    relabelled.save(tmp_path / "model")
    env = Relabelled(plain_env())
    obs = env.env.reset(seed=0)[0]
    action = load(tmp_path / "model").predict(env.observation(obs), deterministic=True)[0]
    assert_same(action - getattr(env.action_space, "start", 0), plain.predict(obs, deterministic=True)[0])
    assert len(evaluate(relabelled, lambda: Relabelled(plain_env()), 4, deterministic=False).episode_rewards) == 4


def test_options_and_their_cloning_count_from_the_start():
    def build_env():
        return Relabelled(NoiseEnv(spaces.Discrete(4), spaces.Discrete(3)))

    model = OptionA3C("MlpPolicy", build_env, seed=0).learn(32)
    clone_behaviour(model, [{"obs": [-1, 0, 1, 2], "acts": [-1, -1, -1], "terminal": True}], 100)
    assert model.predict(-1, deterministic=True)[0] == -1


def test_agents_and_their_partners_act_from_their_own_starts(tmp_path):
    agents = {"a": {"obs": "cell", "action": [0]}, "b": {"obs": ["pair", "height"], "action": [1]}}

    def build_team(**kwargs):
        env = Relabelled(NoiseEnv(dict_space(), spaces.MultiDiscrete([2, 3])))
        return DualPPO("MlpPolicy", env, n_steps=16, batch_size=16, agents=agents, **kwargs).learn(32)

    team = build_team()
    obs = team.observation_space.sample()
    assert build_team(partners={"a": lambda cell: 5 + (cell == -1)}).predict({**obs, "cell": -1})[0][0] == 6
    borrowed = build_team(partners={"b": team}, policy_kwargs={"net_arch": [3]})
    assert borrowed.predict(obs, deterministic=True)[0][1] == team.predict(obs, deterministic=True)[0][1]
    with pytest.raises(ValueError, match=r"a stock model knows no start.*raw_policy"):
        team.export_agent("a", tmp_path / "a.zip")


def test_a_file_and_a_buffer_from_before_starts_were_obeyed_say_so_and_are_converted(tmp_path):
    class Lenient(NoiseEnv):
        def step(self, action):
            return super().step(self.action_space.sample())

    stock = sb3.DQN("MlpPolicy", Lenient(box(3), spaces.Discrete(3, start=4)), learning_starts=99).learn(20)
    stock.save(tmp_path / "stock")
    stock.save_replay_buffer(tmp_path / "buffer")
    with pytest.warns(UserWarning, match="without regard to the start"):
        model = load(tmp_path / "stock")
    model.load_replay_buffer(tmp_path / "buffer")
    assert_same(model.replay_buffer.actions[:20], stock.replay_buffer.actions[:20] - 4)


gym.register("Shifted-v0", lambda: NoiseEnv(box(2), spaces.Discrete(3, start=1)), disable_env_checker=True)


def test_the_command_line_refuses_a_start_for_a_class_that_would_ignore_it(capsys):
    assert main(["train", "--algo", "trpo", "--env", "Shifted-v0", "-n", "16"]) == 2
    assert "TRPO ignores the start" in capsys.readouterr().err


@pytest.mark.parametrize("name", ["ppo", "a2c", "dual", "gail", "ddpg"])
def test_an_integer_box_gets_whole_numbers_and_both_back_ends_learn_alike(name):
    def build_model(backend):
        return build(name, NoiseEnv(box(3), spaces.Box(-4, 4, (2,), np.int32)), backend=backend)

    tuned, on_torch = build_model("tuned").learn(32), build_model("torch").learn(32)
    for model in (tuned, on_torch):
        assert model.action_space.contains(model.predict(np.zeros(3))[0])
    if name == "ddpg":
        assert set(np.unique(tuned.replay_buffer.actions[:32] * 4)) == set(np.unique(on_torch.replay_buffer.actions[:32] * 4))
        assert len(np.unique(tuned.replay_buffer.actions[:32])) > 3
        np.testing.assert_allclose(weights(tuned), weights(on_torch), atol=1e-5)
        return
    for model in (tuned, on_torch):  # The samples are stored unrounded, as their log-probabilities were computed.
        buffer = getattr(model.rollout_buffer, "agents", {"a": model.rollout_buffer})["a"]
        assert (buffer.actions != np.rint(buffer.actions)).all()


class Scribbling(gym.ActionWrapper):
    def step(self, action):
        result = self.env.step(action)
        if isinstance(action, np.ndarray):
            action *= 0
        return result


class ScribblingVecEnv(VecEnvWrapper):
    """It edits the actions that it has passed on, and writes every observation into one array."""

    def reset(self):
        self.obs = self.venv.reset()
        return self.obs

    def step(self, actions):
        obs, *rest = self.venv.step(actions.copy())
        actions *= 0
        self.obs[...] = obs
        return self.obs, *rest

    def step_wait(self):
        raise NotImplementedError


@pytest.mark.parametrize("name", [name for name in BUILDERS if name != "gail"])
def test_an_env_that_edits_its_arrays_changes_nothing(name, backend):
    def plain_env():
        return NoiseEnv(box(3), actions_for(name))

    envs = plain_env(), Scribbling(plain_env()), ScribblingVecEnv(make_vec_env(plain_env))
    plain, *scribbled = (weights(build(name, env, backend=backend).learn(48)) for env in envs)
    assert_same(scribbled, [plain, plain])


def test_our_vec_env_shields_sb3s_own_classes_too():
    def trained(wrapper):
        env = make_vec_env(lambda: NoiseEnv(box(3), spaces.MultiBinary(2)), wrapper_class=wrapper)
        return weights(sb3.A2C("MlpPolicy", env, seed=0).learn(20))

    assert_same(trained(Scribbling), trained(None))


class Misshapen(VecEnvWrapper):
    def __init__(self, venv, part, spoil):
        super().__init__(venv)
        self.part, self.spoil, self.n_steps = part, spoil, 0

    def reset(self):
        obs = self.venv.reset()
        return self.spoil(obs) if self.part == "reset" else obs

    def step_wait(self):
        results = dict(zip(("observations", "rewards", "dones", "infos"), self.venv.step_wait(), strict=True))
        self.n_steps += 1
        if self.n_steps == 16:
            results[self.part] = self.spoil(results[self.part])
        return tuple(results.values())


@pytest.mark.parametrize("name", ["ppo", "dual", "dqn", "gac"])
@pytest.mark.parametrize(
    ("part", "spoil"),
    [
        *((part, lambda batch: batch[:1]) for part in ("reset", "observations", "rewards", "dones", "infos")),
        ("observations", lambda batch: batch[:, :2]),
        ("dones", lambda batch: np.tile(batch, 2)),
    ],
)
def test_a_wrong_shape_from_a_vec_env_is_refused_by_name(name, part, spoil):
    env = Misshapen(make_vec_env(lambda: NoiseEnv(box(3), actions_for(name)), 4), part, spoil)
    with pytest.raises(ValueError, match=f"Misshapen returned {part.replace('reset', 'observations')} of shape"):
        build(name, env).learn(128)


@pytest.mark.parametrize("algo", ["sac", "td3", "gac", "dual_sac"])
@pytest.mark.parametrize("as_dict", [False, True])
@pytest.mark.filterwarnings("ignore:The env has no second agent")
def test_a_normalised_number_without_an_axis_is_replayed_alike_on_both_back_ends(algo, as_dict):
    number = spaces.Box(0, 9, ())
    space = spaces.Dict(height=number, pose=box(2)) if as_dict else number
    trained = []
    for backend in ("tuned", "torch"):
        env = make_vec_env(lambda: NoiseEnv(deepcopy(space), box(1)), 2, normalize=True)
        settings = {"learning_starts": 20, "batch_size": 8, "policy_kwargs": {"net_arch": [8]}, "backend": backend, "seed": 0}
        trained.append(
            weights(algorithm_class(algo)("MultiInputPolicy" if as_dict else "MlpPolicy", env, **settings).learn(40))
        )
    np.testing.assert_allclose(*trained, atol=1e-4)
