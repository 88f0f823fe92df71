"""Images, mixed precision, Atari, MiniGrid, and Obstacle Tower on a stand-in."""

import sys
import tracemalloc
from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import onnxruntime
import pytest
import torch as th
from gymnasium import spaces
from stable_baselines3.common.vec_env import VecFrameStack, VecNormalize, VecTransposeImage

from sb3_ext import A2C, PPO, CheckpointCallback, ImageAndVectorExtractor, SmallCNN, load, make_vec_env, raw_policy, resume
from sb3_ext.cli import main
from sb3_ext.envs import MiniGridView, VisitedRooms
from sb3_ext.training.on_policy import base
from sb3_ext.training.on_policy.backend import Loss
from tests.envs import NoiseEnv, box
from tests.helpers import assert_same, collect, log_rows, weights
from tests.test_cli import in_empty_folder, scores, train  # noqa: F401


def image(*shape):
    return spaces.Box(0, 255, shape, np.uint8)


def test_the_buffer_keeps_bytes_and_an_update_makes_no_copy_of_it():
    space = spaces.Dict(visual=image(3, 64, 64), vector=box(2))
    model = PPO("MultiInputGruPolicy", make_vec_env(lambda: NoiseEnv(space), 8), n_steps=64, batch_size=16, n_epochs=1)
    model.learn(1)  # Imports and compiles.
    tracemalloc.start()
    model.learn(1)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert model.rollout_buffer.observations["visual"].dtype == np.uint8
    assert 1 <= peak / (8 * 64 * (3 * 64 * 64 + 8)) <= 1.2


@pytest.mark.parametrize("side", [1, 4, 7, 13, 35])
def test_the_small_cnn_takes_any_small_image(side):
    assert SmallCNN(image(3, side, side + 1))(th.zeros(2, 3, side, side + 1)).shape == (2, 64)


def test_a_small_image_may_be_scaled_already():
    model = PPO("CnnGruPolicy", NoiseEnv(spaces.Box(0, 1, (3, 10, 10))), policy_kwargs={"normalize_images": False})
    assert type(model.policy.features_extractor) is SmallCNN


def test_a_shipped_variant_is_found_by_its_name():
    run = train("--env CartPole-v1 -conf ppo_recurrent.yml -n 1 --eval-freq -1 -params n_envs:4 n_epochs:1")
    assert type(load(run / "CartPole-v1").policy).__name__ == "MlpGruPolicy"


def test_each_image_of_a_dict_gets_the_cnn_that_fits_it():
    space = spaces.Dict(large=image(3, 36, 36), small=image(3, 7, 7), vector=box(2))
    extractor = ImageAndVectorExtractor(space, cnn_output_dim=5)
    assert [type(each).__name__ for each in extractor.extractors.values()] == ["NatureCNN", "SmallCNN", "Flatten"]
    assert (
        extractor({key: th.zeros(1, *each.shape) for key, each in space.items()}).shape
        == (1, extractor.features_dim)
        == (1, 12)
    )


def test_bad_observations_are_refused_with_the_cure():
    with pytest.raises(RuntimeError, match=r"too small for the CNN.*sb3_ext\.SmallCNN"):
        PPO("CnnPolicy", NoiseEnv(image(7, 7, 3)))
    for build in (lambda: make_vec_env("MiniGrid-MemoryS7-v0"), lambda: PPO("MultiInputGruPolicy", "MiniGrid-MemoryS7-v0")):
        with pytest.raises(ValueError, match=r"'mission' is text.*MiniGridView"):
            build()
    with pytest.raises(ValueError, match="is text"):
        A2C("MlpPolicy", NoiseEnv(spaces.Text(5)))
    with pytest.raises(ValueError, match=r"needs 42,400\.0 GB for 1,000,000,000 steps of 2 envs"):
        A2C("CnnPolicy", make_vec_env(lambda: NoiseEnv(image(84, 84, 3)), 2), n_steps=10**9)
    with pytest.raises(ValueError, match=r"'fp16' needs a CUDA device.*Pass 'bf16'"):
        PPO("MlpPolicy", NoiseEnv(), precision="fp16", device="cpu")


def pixels():
    return make_vec_env(lambda: NoiseEnv(image(36, 36, 1)), 2)


def gradient_of(model):
    learner = model._collector.learners[0]
    learner.attach(model.policy, model.rollout_buffer, tuned=False)
    learner.start_update(0)
    terms = learner.backend.gradient(learner.backend.minibatch_of(np.arange(16)), Loss(0.01, 0.5, False, 0.2))
    return terms, th.cat([each.grad.flatten() for each in model.policy.parameters()])


def stacked_frames(policy):
    model = PPO(policy, make_vec_env(lambda: NoiseEnv(image(4, 44, 44)), 2), n_steps=8, batch_size=16, device="cpu", seed=0)
    collect(model)
    return model


@pytest.mark.parametrize("policy", ["CnnPolicy", "CnnGruPolicy"])
def test_stacked_frames_give_the_same_gradient_with_their_channels_last_and_a_hook_never_sees_that(policy, monkeypatch):
    model, are_usual, convolve = stacked_frames(policy), [], th.nn.functional.conv2d
    monkeypatch.setattr(th.nn.functional, "conv2d", lambda x, *rest: are_usual.append(x.is_contiguous()) or convolve(x, *rest))
    _, fast = gradient_of(model)
    assert not are_usual[0]
    assert all(each.grad.is_contiguous() for each in model.policy.parameters())
    are_usual.clear()
    model.policy.features_extractor.cnn[2].register_forward_hook(lambda *_: None)
    _, usual = gradient_of(model)
    assert set(are_usual) == {True}
    assert (fast - usual).norm() < 1e-4 * usual.norm()
    assert not model.policy.features_extractor.cnn._forward_pre_hooks


def test_a_hook_on_all_modules_sees_stacked_frames_in_the_usual_layout():
    model, are_usual = stacked_frames("CnnPolicy"), []

    def note_layout(module, _, output):
        if isinstance(module, th.nn.Conv2d):
            are_usual.append(output.is_contiguous())

    with th.nn.modules.module.register_module_forward_hook(note_layout):
        gradient_of(model)
    assert set(are_usual) == {True}


@pytest.mark.parametrize(("policy", "use_sde"), [("CnnPolicy", False), ("CnnPolicy", True), ("CnnGruPolicy", False)])
def test_bf16_rounds_only_the_hidden_layers_and_gives_nearly_the_same_gradient(policy, use_sde):
    model = PPO(policy, pixels(), n_steps=8, batch_size=16, precision="bf16", use_sde=use_sde, device="cpu", seed=0)
    dtypes = {"hidden": set(), "head": set()}
    for kind, layer in (("hidden", model.policy.features_extractor.cnn), ("head", model.policy.action_net)):
        layer.register_forward_hook(lambda _, __, output, kind=kind: dtypes[kind].add(output.dtype))
    collect(model)
    terms, mixed = gradient_of(model)
    assert (dtypes, mixed.dtype, th.is_autocast_enabled("cpu")) == (
        {"hidden": {th.bfloat16}, "head": {th.float32}},
        th.float32,
        False,
    )
    assert terms.approx_kl < 1e-4
    model._collector.learners[0].state.dtype = th.float32
    assert 0 < (mixed - (full := gradient_of(model)[1])).norm() < 0.15 * full.norm()


@pytest.mark.parametrize(
    ("precision", "device"),
    [
        ("bf16", "cpu"),
        ("fp16", "cpu"),
        pytest.param("bf16", "cuda", marks=pytest.mark.gpu),
        pytest.param("fp16", "cuda", marks=pytest.mark.gpu),
    ],
)
def test_a_mixed_run_resumes_exactly_and_fp16_skips_the_steps_that_overflow(precision, device, monkeypatch):
    monkeypatch.setattr(base, "check_precision", lambda *_: None)  # A CPU can do fp16, only slowly.
    saver = CheckpointCallback(16, ".", deterministic_torch=device == "cuda")
    model = PPO(
        "MlpGruPolicy",
        make_vec_env(NoiseEnv, 2),
        n_steps=8,
        batch_size=8,
        vf_coef=100,
        precision=precision,
        device=device,
        seed=0,
    )
    start = weights(model)
    model.learn(64, saver)
    resumed = resume("rl_model_32_steps.zip", make_vec_env(NoiseEnv, 2), CheckpointCallback(16, "."), device=device)
    assert_same(weights(resumed), weights(model))
    assert np.isfinite(weights(model)).all() and (weights(model) != start).any()
    if precision == "fp16":
        assert model._collector.learners[0].state.loss_scaler.get_scale() < 2**16
    assert load("rl_model_32_steps.zip", device="cpu").precision == precision


def test_minigrid_reports_success_and_trains_from_its_config(capsys):
    env = MiniGridView(gym.make("minigrid:MiniGrid-Empty-5x5-v0"))
    env.reset(seed=0)
    assert [env.step(action)[4]["is_success"] for action in (2, 2, 1, 2, 2)] == [False] * 4 + [True]
    flags = MiniGridView(env.env, one_hot=True).reset(seed=0)[0]["image"].reshape(7, 7, 20)
    assert_same(np.stack([part.argmax(2) for part in np.split(flags, [11, 17], 2)], 2), env.reset(seed=0)[0]["image"])
    PPO("MultiInputGruPolicy", env, n_steps=8, batch_size=8, n_epochs=1).learn(8)
    run = train("--env MiniGrid-MemoryS7-v0 -n 1 --eval-freq -1 --env-kwargs max_steps:5 -params n_envs:8")
    assert 0 <= scores(run, capsys)["success_rate"] <= 1


def test_rooms_are_read_from_the_games_memory():
    env = VisitedRooms(gym.make("ale_py:ALE/MontezumaRevenge-v5"))
    assert env.reset(seed=0)[1]["visited_rooms"] == [1]
    env.unwrapped.ale.setRAM(3, 0)
    assert env.step(0)[4]["visited_rooms"] == [0, 1]
    assert env.reset()[1]["episode_stats"] == {"rooms": 1}
    with pytest.raises(ValueError, match="only Montezuma's Revenge"):
        VisitedRooms(gym.make("ALE/Pong-v5"))


def test_montezumas_revenge_trains_on_single_frames_logs_its_rooms_and_resumes_exactly(capsys):
    small = "n_envs:2 n_sampled_envs:1 n_steps:16 n_epochs:2 policy_kwargs:dict(memory_size=8)"
    game = "--env ALE/MontezumaRevenge-v5 --env-kwargs frameskip:1 max_episode_steps:110"
    run = train(f"{game} -n 96 --save-freq 32 --eval-freq -1 -params {small}")
    final, row = load(run / "ALE-MontezumaRevenge-v5"), log_rows(run / "progress.csv")[-1]
    assert (final.observation_space.shape, row["rollout/visited_rooms/union"], row["rollout/r/max"]) == (
        (1, 84, 84),
        "[1]",
        "0.0",
    )
    for name in ("ALE-MontezumaRevenge-v5.zip", "rl_model_96_steps.zip"):
        (run / name).unlink()
    assert main(["train", "--resume", str(run), "--verbose", "0"]) == 0
    assert "sb3-ext: warning" not in capsys.readouterr().err
    assert_same(weights(load(run / "ALE-MontezumaRevenge-v5")), weights(final))


class UnityWorkerInUseException(Exception):
    pass


class TowerStandIn:
    """`obstacle_tower_env.ObstacleTowerEnv`. It climbs a floor every other step, and pays 1 at every step, as a puzzle may."""

    def __init__(self, environment_filename=None, worker_id=0, retro=True, realtime_mode=False, config=None):
        self.worker_id = worker_id
        self.config = config
        if worker_id % 2:
            raise UnityWorkerInUseException(worker_id)
        assert (environment_filename, retro) == ("tower", False)
        self.observation_space, self.action_space = SimpleNamespace(spaces=()), SimpleNamespace(nvec=np.array([3, 3, 2, 3]))

    def seed(self, seed):
        self.seeds.append(seed)

    def _observe(self):
        return np.full((168, 168, 3), 0.5), np.int64(1), np.float32(3000 - self.t), self.t // 2

    def reset(self):
        self.t = 0
        return self._observe()

    def step(self, action):
        self.t += 1
        return self._observe(), 1.0, self.t == 7, {"brain_info": object(), "total_keys": 1, "current_floor": self.t // 2}

    def close(self):
        pass


@pytest.fixture
def tower_seeds(monkeypatch):
    monkeypatch.setitem(sys.modules, "obstacle_tower_env", SimpleNamespace(ObstacleTowerEnv=TowerStandIn))
    monkeypatch.setattr(TowerStandIn, "seeds", [], raising=False)
    return TowerStandIn.seeds


@pytest.mark.parametrize(
    ("kwargs", "expected"),
    [
        ({"towers": "evaluation"}, [1001, 1002, 1003, 1004, 1005, 1001]),
        ({"towers": [7, 9]}, [7, 9] * 3),
        ({"config": {"tower-seed": 42}, "towers": "evaluation"}, [42] * 6),
    ],
)
def test_chosen_towers_are_played_in_turn(kwargs, expected, tower_seeds):
    env = gym.make("sb3_ext/ObstacleTower-v0", environment_filename="tower", **kwargs)
    for seed in (0, *[None] * 5):
        env.reset(seed=seed)
    assert tower_seeds == expected


def test_training_draws_from_every_tower_but_those_of_evaluation(tower_seeds):
    env = gym.make("sb3_ext/ObstacleTower-v0", environment_filename="tower", config={"tower-seed": -1}).unwrapped
    for drawn in (0, 1000, 1001, -1):
        env.np_random = SimpleNamespace(integers=lambda high, drawn=drawn: drawn % high)
        env.reset()
    assert tower_seeds == [0, 1000, 1006, 99_998]
    with pytest.raises(ValueError, match="towers must be"):
        gym.make("sb3_ext/ObstacleTower-v0", environment_filename="tower", towers="test")


def test_a_towers_port_follows_from_its_index(tower_seeds):
    env = make_vec_env("sb3_ext/ObstacleTower-v0", 3, env_kwargs={"environment_filename": "tower", "worker_id": 10})
    assert [tower.worker_id for tower in env.get_attr("tower")] == [10, 11 + 257, 12]


def test_obstacle_tower_trains_from_its_config_and_eval_reports_the_floors_in_info(tower_seeds, capsys):
    obs, _ = gym.make("sb3_ext/ObstacleTower-v0", environment_filename="tower").reset()
    assert_same(obs, {"visual": np.full((84, 84, 3), 128), "vector": np.float32([0.2, 0.3])})
    small = "n_envs:2 n_steps:8 batch_size:16 n_epochs:1 policy_kwargs:dict(memory_size=8)"
    run = train(f"--env sb3_ext/ObstacleTower-v0 -n 16 --eval-freq -1 --env-kwargs environment_filename:tower -params {small}")
    assert set(tower_seeds).isdisjoint(range(1001, 1006))
    tower_seeds.clear()
    results = scores(run, capsys)
    assert tower_seeds and set(tower_seeds) <= set(range(1001, 1006))
    assert (results["mean_reward"], results["episode_stats"]) == (7, {"floor": 3})
    assert log_rows(run / "progress.csv")[-1]["rollout/floor/mean"] == "3.0"


@pytest.mark.parametrize("is_dict", [False, True])
def test_frames_that_are_normalised_last_reach_a_raw_policy_as_the_env_gives_them(is_dict):
    space = spaces.Dict(view=image(9, 8, 1), grid=box(3, 2, 2)) if is_dict else image(9, 8, 1)
    raw_env = make_vec_env(lambda: NoiseEnv(space))
    env = VecNormalize(VecTransposeImage(VecFrameStack(raw_env, 4)))
    kwargs = {"normalize_images": False}
    if is_dict:
        kwargs["features_extractor_class"] = ImageAndVectorExtractor
    model = A2C("MultiInputPolicy" if is_dict else "MlpPolicy", env, policy_kwargs=kwargs).learn(20)
    policy = raw_policy(model)
    assert (policy.observation_space["view"] if is_dict else policy.observation_space) == image(9, 8, 1)
    env.training = False
    env.seed(1)
    expected = model.predict(env.reset(), deterministic=True)[0]
    raw_env.seed(1)
    np.testing.assert_allclose(policy.predict(raw_env.reset(), deterministic=True)[0], expected, atol=1e-6)


def test_pong_whose_config_stacks_frames_in_a_vec_env_wrapper_is_scored_and_exported(capsys):
    run = train("--env PongNoFrameskip-v4 -n 16 --eval-freq -1 -params n_envs:2 n_steps:8 batch_size:16 n_epochs:1")
    assert main(["eval", str(run), "--safe", "--episodes", "1", "--max-episode-steps", "5"]) == 0
    assert main(["export", str(run), "-o", "pong.onnx"]) == 0
    assert onnxruntime.InferenceSession("pong.onnx").get_inputs()[0].shape[1:] == [44, 44, 1]
