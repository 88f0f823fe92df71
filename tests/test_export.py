"""Exported policies play whole episodes in ONNX Runtime as their models do."""

import json
import subprocess
import sys
from functools import partial
from importlib.metadata import version
from pathlib import Path

import gymnasium as gym
import numpy as np
import onnxruntime
import pytest
import sb3_contrib
import stable_baselines3 as sb3
from gymnasium import spaces
from stable_baselines3.common.torch_layers import FlattenExtractor
from stable_baselines3.common.vec_env import VecFrameStack

import sb3_ext
from sb3_ext import DQN, GAC, PPO, TD3, DualPPO, DualSAC, Option, OptionA3C, export, make_vec_env, raw_policy, record
from sb3_ext.cli import main
from sb3_ext.deployment import writing
from sb3_ext.envs.catalog import env_constructor
from sb3_ext.spaces.batches import rows_of
from tests import test_raw_policy
from tests.envs import TWO_AGENTS, NoiseEnv, TwoRobots, box
from tests.games import Masked
from tests.helpers import weights
from tests.test_cli import in_empty_folder, train  # noqa: F401
from tests.test_raw_policy import OFF_POLICY, OFFSET, QUICK, normalized, offset_env

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


class Robot:
    """What a user would write, with nothing of ours."""

    def __init__(self, path):
        self.session = onnxruntime.InferenceSession(path)
        self.inputs = {each.name: each for each in self.session.get_inputs()}
        self.restart()

    def restart(self):
        self.state = {"state": np.zeros((1, self.inputs["state"].shape[1]), np.float32)} if "state" in self.inputs else {}

    def act(self, obs, **more):
        entries = (obs if isinstance(obs, dict) else {"obs": obs}) | more
        action, *state = self.session.run(None, {key: np.asarray(value)[None] for key, value in entries.items()} | self.state)
        self.state = {"state": state[0]} if state else {}
        return action[0]


def assert_plays_alike(model, env, path="policy.onnx", n_episodes=3):
    robot = Robot(path)
    for episode in record(model, env, n_episodes, seed=5):
        robot.restart()
        actions = [robot.act(rows_of(episode.obs, step)) for step in range(len(episode.acts))]
        np.testing.assert_allclose(actions, episode.acts, atol=1e-5)
        assert actions[0].dtype == model.action_space.dtype


def odd_spaces():
    observations = spaces.Dict(height=spaces.Box(0, 9, ()), cells=spaces.MultiDiscrete([2, 3], start=[4, -1]))
    return NoiseEnv(observations, spaces.MultiDiscrete([3, 4], start=[-1, 5]))


def rescaled():
    return NoiseEnv(OFFSET, spaces.Box(np.float32([[2, -9]]), np.float32([[3, 0]])))


CASES = {
    **{name: test_raw_policy.CASES[name] for name in ("stacked twice, then normalised", "stacked images", "gac", "options")},
    "a GRU": test_raw_policy.CASES["memory"],
    "starts and single numbers": (odd_spaces, lambda env: PPO("MultiInputPolicy", normalized(env), **QUICK)),
    "rescaled": (rescaled, lambda env: TD3("MlpPolicy", normalized(env), **OFF_POLICY)),
    "gSDE": (rescaled, lambda env: PPO("MlpPolicy", env, use_sde=True, policy_kwargs={"squash_output": True}, **QUICK)),
    "whole numbers": (
        lambda: NoiseEnv(OFFSET, spaces.Box(-50, 50, (2,), np.int32)),
        lambda env: sb3_ext.TQC("MlpPolicy", env, **OFF_POLICY),
    ),
    "bits": (lambda: NoiseEnv(OFFSET, spaces.MultiBinary(5)), lambda env: sb3_ext.ACKTR("MlpPolicy", normalized(env), seed=0)),
    "sb3-contrib's memory": (offset_env, lambda env: sb3_contrib.RecurrentPPO("MlpLstmPolicy", normalized(env), **QUICK)),
}


@pytest.mark.parametrize("case", CASES)
def test_it_takes_the_actions_that_the_model_takes_in_its_env(case):
    env, build = CASES[case]
    model = build(env).learn(32)
    export(model, "policy.onnx")
    assert_plays_alike(model, env)


def test_exporting_leaves_a_run_as_it_was():
    def trained(exports):
        model = sb3_ext.SAC("MlpPolicy", normalized(offset_env), policy_kwargs={"net_arch": [8]}, **OFF_POLICY).learn(20)
        if exports:
            export(model, "policy.onnx")
        return weights(model.learn(20, reset_num_timesteps=False))

    np.testing.assert_array_equal(trained(True), trained(False))


def test_a_stock_zip_takes_images_with_their_channels_last():
    env = partial(NoiseEnv, spaces.Box(0, 255, (36, 40, 3), np.uint8))
    model = sb3.PPO("CnnPolicy", env(), policy_kwargs={"features_extractor_kwargs": {"features_dim": 8}}, **QUICK)
    model.save("stock")
    export("stock.zip", "policy.onnx")
    assert_plays_alike(model, env, n_episodes=1)


@pytest.mark.parametrize(
    "build",
    [
        partial(DQN, action_masks=True, dueling=True, **OFF_POLICY),
        partial(sb3_contrib.MaskablePPO, **QUICK),
    ],
    ids=["dqn", "maskable_ppo"],
)
def test_a_mask_is_an_input_and_is_obeyed(build):
    env = Masked(action_space=spaces.Discrete(5))
    export(build("MlpPolicy", env), "policy.onnx")
    robot = Robot("policy.onnx")
    obs, _ = env.reset(seed=0)
    assert [robot.act(obs, action_mask=mask) for mask in np.eye(5, dtype=bool)] == [0, 1, 2, 3, 4]


@pytest.mark.parametrize("agent", ["left", "right"])
def test_an_agent_brings_its_frames_its_time_its_memory_and_its_own_statistics(agent):
    model = test_raw_policy.frozen_team(VecFrameStack(normalized(offset_env), 2)).learn(64)
    model.export_agent(agent, "agent.onnx")
    robot = Robot("agent.onnx")
    policy = raw_policy(model, agent)
    state = None
    for obs in np.random.default_rng(0).uniform(5, 9, (12, *policy.observation_space.shape)).astype(np.float32):
        expected, state = policy.predict(obs, state, deterministic=True)
        np.testing.assert_allclose(robot.act(obs), expected, atol=1e-5)


def test_a_group_of_dual_sac_is_exported_with_its_id():
    model = DualSAC("MlpPolicy", make_vec_env(TwoRobots, normalize=True), shared_weights=True, agent_ids=True, **OFF_POLICY)
    export(model.learn(20), "second.onnx", "robot2")
    obs = np.float32([0.3, -0.7])
    first, second = (raw_policy(model, name).predict(obs, deterministic=True)[0] for name in ("all", "robot2"))
    np.testing.assert_allclose(Robot("second.onnx").act(obs), second, atol=1e-5)
    assert abs(first - second) > 1e-4


def test_the_command_exports_a_player_that_keeps_to_the_rules(capsys):
    run = train("--algo dual_ppo --env pettingzoo/tictactoe_v3 -n 64 --eval-freq -1 -params n_envs:2 batch_size:32")
    assert main(["export", str(run), "-o", "player.onnx"]) == 2
    assert "['player_1', 'player_2']" in capsys.readouterr().err
    assert main(["export", str(run), "-o", "player.onnx", "--agent", "player_2"]) == 0
    assert "kB" in capsys.readouterr().out
    robot = Robot("player.onnx")
    assert robot.inputs.keys() == {"observation", "action_mask"}
    env = env_constructor("pettingzoo/tictactoe_v3")(render_mode=None)
    policy = raw_policy(run, "player_2")
    env.reset()
    while not env.last()[2]:
        obs = env.last()[0]
        move = robot.act(obs)
        assert obs["action_mask"][move] and move == policy.predict(obs, deterministic=True)[0]
        env.step(move)

    metadata = {key: json.loads(text) for key, text in robot.session.get_modelmeta().custom_metadata_map.items()}
    assert (metadata["env"], metadata["agent"], metadata["action_space"]["n"]) == ("pettingzoo/tictactoe_v3", "player_2", 9)
    assert metadata["observation_space"]["spaces"]["observation"]["shape"] == [3, 3, 2]
    assert metadata["versions"]["torch"] == version("torch")
    assert str(Path(sb3_ext.__file__).parent).encode() not in Path("player.onnx").read_bytes()
    assert main(["export", str(run), "-o", "player.onnx", "--agent", "player_1"]) == 2
    assert "--overwrite" in capsys.readouterr().err


@pytest.mark.parametrize("env_id", ["FetchPickAndPlace-v4", "FetchPickAndPlaceRotated-v0"])
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_the_fetch_kit_goes_whole_with_its_loop_guard(env_id):
    env = partial(env_constructor(env_id), max_episode_steps=120)
    model = OptionA3C("MultiInputPolicy", env, seed=0, options="fetch", cloning_steps=200).learn(240)
    export(model, "policy.onnx")
    assert_plays_alike(model, env, n_episodes=2)


def never(obs):
    return False


def test_options_that_are_networks_go_and_python_functions_are_named():
    first, second = (PPO("MlpPolicy", normalized(offset_env), **QUICK | {"seed": seed}).learn(32) for seed in (0, 1))
    model = OptionA3C("MlpPolicy", offset_env, options={"a": Option(first, max_steps=2), "b": Option(second, max_steps=1)})
    export(model, "policy.onnx")
    assert_plays_alike(model, offset_env)
    options = {"a": Option(first, never), "b": Option(partial(np.resize, new_shape=first.action_space.shape))}
    with pytest.raises(ValueError, match="the is_done of option 'a', the policy of option 'b'"):
        export(OptionA3C("MlpPolicy", offset_env, options=options), "other.onnx")


class Squaring(FlattenExtractor):
    def forward(self, obs):
        return super().forward(obs).square()


class Branching(FlattenExtractor):
    def forward(self, obs):
        return obs if obs.sum() > 0 else -obs


class Shy(PPO):
    def predict(self, *args, **kwargs):
        actions, state = super().predict(*args, **kwargs)
        return actions + 0.01, state


def with_extractor(extractor):
    return PPO("MlpPolicy", offset_env(), policy_kwargs={"features_extractor_class": extractor}, **QUICK)


def test_an_extractor_of_the_users_goes_with_it():
    model = with_extractor(Squaring)
    export(model, "policy.onnx")
    assert_plays_alike(model, offset_env)


def team(**kwargs):
    return DualPPO("MlpPolicy", offset_env(), agents=TWO_AGENTS, **QUICK, **kwargs)


def test_a_key_gives_way_to_the_files_own_names():
    env = NoiseEnv(spaces.Dict(action=box(2), state=box(3), goal=box(1)))
    export(PPO("MultiInputGruPolicy", env, **QUICK), "policy.onnx")
    assert Robot("policy.onnx").inputs.keys() == {"obs.action", "obs.state", "goal", "state"}


@pytest.mark.parametrize(
    ("build", "agent", "message"),
    [
        (team, None, r"one agent at a time.*\['left', 'right'\]"),
        (team, "lefft", "'left'"),
        (partial(team, partners={"left": "random"}), "left", "played by a function or a pool"),
        (partial(with_extractor, FlattenExtractor), "left", "single policy"),
        (partial(with_extractor, Branching), None, "torch cannot export Branching"),
        (lambda: Shy("MlpPolicy", offset_env(), **QUICK), None, "acts differently from the model on 50 of 50 steps"),
        (lambda: GAC("MlpPolicy", offset_env(), eval_latent_scale=0.5, buffer_size=9), None, "actions are random"),
    ],
)
def test_a_refusal_is_one_line_and_leaves_no_file(build, agent, message, capfd):
    with pytest.raises(ValueError, match=message) as refusal:
        export(build(), "policy.onnx", agent)
    assert "\n" not in str(refusal.value)
    assert not list(Path().iterdir())
    assert capfd.readouterr() == ("", "")


def test_a_missing_extra_and_a_wrong_name_are_refused_first(monkeypatch, capsys):
    assert main(["export", "absent.zip", "-o", "policy.pt"]) == 2
    assert "End the name with .onnx" in capsys.readouterr().err
    monkeypatch.setattr(writing, "find_spec", lambda name: None)
    assert main(["export", "absent.zip", "-o", "policy.onnx"]) == 2
    assert "'onnx' extra" in capsys.readouterr().err


def test_the_manuals_script_plays_without_torch():
    model = PPO("MlpGruPolicy", make_vec_env("CartPole-v1", normalize=True), **QUICK).learn(32)
    model.save("pole")
    assert main(["export", "pole.zip", "-o", "policy.onnx"]) == 0
    manual = (Path(__file__).parents[1] / "docs/export.md").read_text()
    script = manual.split("```python\nimport gymnasium")[1].split("```")[0]
    without = "import sys; sys.modules.update(torch=None, sb3_ext=None, stable_baselines3=None)\nimport gymnasium"
    printed = subprocess.check_output([sys.executable, "-c", without + script], text=True)
    policy = raw_policy(model)
    env = gym.make("CartPole-v1")
    obs, _ = env.reset(seed=0)
    state = None
    n_steps = 0
    is_over = False
    while not is_over:
        action, state = policy.predict(obs, state, deterministic=True)
        obs, _, is_over, _, _ = env.step(action)
        n_steps += 1
    assert float(printed) == n_steps


def test_a_run_of_rl_zoos_brings_the_statistics_that_lie_beside_it():
    model = sb3.PPO("MlpPolicy", sb3.common.vec_env.VecNormalize(make_vec_env("Pendulum-v1")), n_steps=64).learn(64)
    own = Path("zoo/Pendulum-v1")
    own.mkdir(parents=True)
    model.save("zoo/Pendulum-v1.zip")
    model.env.save(own / "vecnormalize.pkl")
    (own / "args.yml").write_text("algo: ppo\nenv: Pendulum-v1\nseed: 0\n")
    (own / "config.yml").write_text("normalize: true\n")
    export("zoo", "policy.onnx", safe=True)
    assert_plays_alike(model, "Pendulum-v1", n_episodes=1)
