"""Whatever a run changes on its way comes back when it resumes, or is named."""

import gymnasium as gym
import numpy as np
import pytest
import stable_baselines3 as sb3
import torch as th
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.vec_env import SubprocVecEnv, VecEnvWrapper

from sb3_ext import DDPG, DQN, PPO, CheckpointCallback, DualPPO, make_vec_env, resume
from tests.envs import TwoRobots
from tests.helpers import assert_same, weights
from tests.test_watch import Slotted, Stage

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

ON_POLICY = {"n_steps": 32, "batch_size": 32, "n_epochs": 1}
OFF_POLICY = {"learning_starts": 10, "buffer_size": 500, "batch_size": 8, "policy_kwargs": {"net_arch": [8]}}
MODELS = {
    "ppo": (lambda env: PPO("MlpPolicy", env, seed=0, **ON_POLICY), "CartPole-v1"),
    "stock ppo": (lambda env: sb3.PPO("MlpPolicy", env, seed=0, **ON_POLICY), "CartPole-v1"),
    "dual": (lambda env: DualPPO("MlpPolicy", env, seed=0, **ON_POLICY), TwoRobots),
    "dqn": (lambda env: DQN("MlpPolicy", env, seed=0, n_steps=2, prioritized_replay=True, **OFF_POLICY), "CartPole-v1"),
    "ddpg": (lambda env: DDPG("MlpPolicy", env, seed=0, **OFF_POLICY), "Pendulum-v1"),
    "continuous ppo": (lambda env: PPO("MlpPolicy", env, seed=0, **ON_POLICY), "Pendulum-v1"),
}


class At(BaseCallback):
    """Calls ``change(model)`` at one step, and ``at_start(model)`` as training starts."""

    def __init__(self, step, change, at_start=lambda model: None):
        super().__init__()
        self.step, self.change, self.at_start = step, change, at_start

    def _on_training_start(self):
        self.at_start(self.model)

    def _on_step(self):
        if self.n_calls == self.step:
            self.change(self.model)
        return True


def run_and_resume(folder, build_model, build_env, build_callback, **kwargs):
    """The unbroken run, and one that was resumed from its middle and then from a checkpoint of its own."""

    def callbacks(name):
        return [CheckpointCallback(32, folder / name, save_replay_buffer=True), build_callback()]

    unbroken = build_model(build_env()).learn(128, callbacks("first"))
    resume(folder / "first/rl_model_64_steps.zip", build_env(), callbacks("second"), **kwargs).env.close()
    return unbroken, resume(folder / "second/rl_model_96_steps.zip", build_env(), callbacks("third"), **kwargs)


def new_optimizer(model):
    model.policy.optimizer = th.optim.SGD(model.policy.action_net.parameters(), 0.1, momentum=0.5)


@pytest.mark.parametrize(
    ("kind", "change"),
    [
        ("ppo", lambda model: setattr(model.rollout_buffer, "gamma", 0.5)),
        ("stock ppo", lambda model: setattr(model.rollout_buffer, "gae_lambda", 0.5)),
        ("ppo", lambda model: vars(model).update(gamma=0.5, gae_lambda=0.1)),
        ("ppo", lambda model: setattr(model, "clip_range", lambda _: 1e-4)),
        ("ppo", lambda model: model.policy.action_net.requires_grad_(False)),
        ("stock ppo", lambda model: model.policy.value_net.bias.requires_grad_(False)),
        ("ppo", new_optimizer),
        ("ppo", lambda model: vars(model.env).update(clip_obs=0.5, gamma=0.5, norm_reward=False)),
        ("dual", lambda model: setattr(model.rollout_buffer.agents["robot2"], "gamma", 0.5)),
        ("dual", lambda model: model.policy.agents["robot1"].log_std.requires_grad_(False)),
        ("dqn", lambda model: setattr(model, "exploration_schedule", lambda _: 0.9)),
        ("dqn", lambda model: setattr(model, "exploration_final_eps", 0.9)),
        ("dqn", lambda model: vars(model.replay_buffer).update(alpha=0.1, gamma=0.5)),
        ("dqn", lambda model: setattr(model, "gamma", 0.5)),
        ("ddpg", lambda model: model.actor.mu[0].requires_grad_(False)),
    ],
)
def test_a_change_to_the_model_comes_back(kind, change, tmp_path):
    build_model, env_id = MODELS[kind]
    models = run_and_resume(tmp_path, build_model, lambda: make_vec_env(env_id, normalize=True), lambda: At(20, change))
    assert_same(*(model.get_parameters() for model in models))


def test_what_a_callback_does_as_training_starts_is_not_done_twice(tmp_path):
    def at_start(model):
        model.ent_coef = 0.5
        model.policy.action_net.bias.data.zero_()
        model.policy.value_net.requires_grad_(False)
        model.env.env_method("set_level", 2.0)

    def change(model):
        model.ent_coef = 0.0
        model.policy.value_net.requires_grad_(True)
        model.env.env_method("set_level", 3.0)

    models = run_and_resume(tmp_path, MODELS["continuous ppo"][0], windy("dict"), lambda: At(20, change, at_start))
    assert_same(*map(weights, models))


def test_an_argument_of_resume_and_a_new_callback_have_their_way(tmp_path):
    MODELS["dqn"][0]("CartPole-v1").learn(64, CheckpointCallback(32, tmp_path, save_replay_buffer=True))
    callbacks = [
        CheckpointCallback(None, tmp_path / "more", save_replay_buffer=True),
        At(0, None, lambda m: setattr(m, "tau", 0.3)),
    ]
    model = resume(tmp_path / "rl_model_32_steps.zip", "CartPole-v1", callbacks, gamma=0.5, exploration_final_eps=0.7)
    assert (model.replay_buffer.gamma, model.exploration_rate, model.tau) == (0.5, 0.7, 0.3)


@pytest.mark.parametrize(
    ("change", "name"),
    [
        (lambda model: model.policy.action_net.register_forward_hook(lambda *_: None), "the hooks of policy.action_net"),
        (lambda model: model.policy.mlp_extractor.policy_net.__setitem__(1, th.nn.ELU()), "policy.mlp_extractor.policy_net.1"),
        (lambda model: model.env.env_method("set_wrapper_attr", "shaping", abs), "Windy.shaping"),
        (lambda model: model.env.env_method("set_wrapper_attr", "stage", Stage.HARD), "Windy.stage"),
    ],
)
def test_any_other_change_is_named_and_threads_are_not_blamed(change, name, tmp_path):
    with pytest.warns(UserWarning) as caught:
        run_and_resume(tmp_path, MODELS["continuous ppo"][0], windy("dict"), lambda: At(20, change))
    messages = [str(each.message) for each in caught]
    assert messages[0].startswith(f"The run had changed {name}, which")
    assert not any("threads" in message for message in messages)


class Windy(gym.Wrapper):
    """Its level, which is kept in one of many ways, pushes the pendulum at every step."""

    def __init__(self, env, kind):
        super().__init__(env)
        self.kind, self.shaping, self.stage = kind, float, Stage.EASY
        self.number, self.nested, self.array = 1.0, {"wind": [0, {"levels": (np.ones(1),)}]}, np.ones(1)
        self.large, self.history, self.part, self.name = np.ones(50_000), [1.0], Slotted(1), "1"

    def set_level(self, level):
        match self.kind:
            case "number":
                self.number = level
            case "dict":
                self.nested["wind"][1]["levels"][0][0] = level
            case "array":
                self.array[:] = level
            case "large":
                self.large[-1] = level
            case "list":
                self.history.append(level)
            case "object":
                self.part.level = level
            case "text":
                self.name = str(level)

    def level(self):
        factors = self.number, self.nested["wind"][1]["levels"][0][0], self.array[0], self.large[-1], self.history[-1]
        return float(np.prod(factors) * self.part.level * float(self.name))

    def step(self, action):
        return super().step(action + np.float32(0.1 * self.level()))


def windy(kind, **kwargs):
    arguments = {"wrapper_class": Windy, "wrapper_kwargs": {"kind": kind}, "env_kwargs": {"max_episode_steps": 25}}
    return lambda: make_vec_env("Pendulum-v1", **arguments, **kwargs)


@pytest.mark.parametrize("kind", ["number", "dict", "array", "large", "list", "object", "text"])
@pytest.mark.parametrize("step", [20, 50, 55, 64], ids=["an earlier episode", "after a reset", "mid-episode", "last step"])
def test_a_curriculum_comes_back_whenever_it_was_changed(kind, step, tmp_path):
    def build_callback():
        return At(step, lambda model: model.env.env_method("set_level", 5.0))

    unbroken, resumed = run_and_resume(tmp_path, MODELS["continuous ppo"][0], windy(kind), build_callback)
    assert resumed.env.env_method("level") == [5.0]
    assert_same(weights(resumed), weights(unbroken))


@pytest.mark.parametrize("vec_env", [{}, {"vec_env_cls": SubprocVecEnv, "vec_env_kwargs": {"start_method": "fork"}}])
def test_set_attr_in_mid_episode_comes_back(vec_env, tmp_path):
    def build_callback():
        return At(55, lambda model: model.env.set_attr("number", 5.0))

    models = run_and_resume(tmp_path, MODELS["continuous ppo"][0], windy("number", **vec_env), build_callback)
    assert_same(*map(weights, models))
    for model in models:
        model.env.close()


def test_a_curriculum_comes_back_even_if_its_episode_does_not(tmp_path):
    def build_callback():
        return At(55, lambda model: model.env.envs[0].set_level(5.0))

    with pytest.warns(UserWarning, match="Starting new episodes"):
        resumed = run_and_resume(tmp_path, MODELS["continuous ppo"][0], windy("dict"), build_callback)[1]
    assert resumed.env.env_method("level") == [5.0]


@pytest.mark.parametrize("step", [3, 64])
def test_a_change_to_mujocos_model_comes_back(step, tmp_path):
    def change(model):
        physics = model.env.envs[0].unwrapped.model
        physics.body_mass[1] *= 2
        physics.opt.gravity[2] = -3.0

    def build_env():
        return make_vec_env("HalfCheetah-v5", env_kwargs={"max_episode_steps": 25})

    unbroken, resumed = run_and_resume(tmp_path, MODELS["ppo"][0], build_env, lambda: At(step, change))
    assert resumed.env.envs[0].unwrapped.model.opt.gravity[2] == -3.0
    assert_same(weights(resumed), weights(unbroken))


class Visits(gym.Wrapper):
    """Pays a bonus from a large table of its own, which every step changes."""

    def __init__(self, env):
        super().__init__(env)
        self.visits = np.zeros(20_000)

    def step(self, action):
        obs, reward, *rest = super().step(action)
        self.visits[int(action)] += 1
        return obs, reward + 1 / self.visits[int(action)], *rest


class Bonus(VecEnvWrapper):
    def __init__(self, venv):
        super().__init__(venv)
        self.totals = {"steps": np.zeros(1)}

    def reset(self):
        return self.venv.reset()

    def step_wait(self):
        obs, rewards, dones, infos = self.venv.step_wait()
        self.totals["steps"] += 1
        return obs, rewards + np.float32(self.totals["steps"] / 100), dones, infos


class Plan(BaseCallback):
    """It uses up its argument, and keeps a generator and an object."""

    def __init__(self, coefficients):
        super().__init__()
        self.coefficients, self.rng, self.part = coefficients, np.random.default_rng(0), Slotted()

    def _on_rollout_start(self):
        self.part.level += 1
        self.model.ent_coef = self.coefficients.pop() * self.rng.random() * self.part.level

    def _on_step(self):
        return True


def test_the_nested_state_of_envs_vec_env_wrappers_and_callbacks_comes_back(tmp_path):
    def build_env():
        return Bonus(make_vec_env("CartPole-v1", wrapper_class=Visits))

    assert_same(*map(weights, run_and_resume(tmp_path, MODELS["ppo"][0], build_env, lambda: Plan([0.1, 0.2, 0.3, 0.4]))))


def test_a_callbacks_network_is_named(tmp_path):
    class Teacher(At):
        def __init__(self):
            super().__init__(20, lambda _: self.network.bias.data.add_(1))
            self.network = th.nn.LayerNorm(1)

    with pytest.warns(UserWarning, match=r"The run had changed Teacher\.network"):
        run_and_resume(tmp_path, MODELS["ppo"][0], lambda: make_vec_env("CartPole-v1"), Teacher)


def test_a_large_constant_array_is_not_in_the_checkpoint(tmp_path):
    def with_terrain(env):
        env.unwrapped.terrain = np.random.default_rng(0).random(2_000_000)
        return env

    MODELS["ppo"][0](make_vec_env("CartPole-v1", wrapper_class=with_terrain)).learn(64, CheckpointCallback(None, tmp_path))
    assert (tmp_path / "rl_model_64_steps.zip").stat().st_size < 300_000
