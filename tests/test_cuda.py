"""Every algorithm on a real GPU, under `make gpu`. What it stores there must open on a machine without one."""

import os
import subprocess
import sys
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from torch.utils._pytree import tree_map_only

from sb3_ext import CheckpointCallback, clone_behaviour, evaluate, export, load, make_vec_env, raw_policy, record, resume
from sb3_ext.core.registry import algorithm_class
from tests import contract, test_data_parallel
from tests.contract import HALF, TOTAL, actions_for, build, raw_env, takes, training_env
from tests.envs import NoiseEnv, TwoRobots
from tests.games import Masked
from tests.helpers import assert_same, weights
from tests.ranks import on_ranks
from tests.test_cli import in_empty_folder  # noqa: F401
from tests.test_export import Robot, assert_plays_alike
from tests.vector_envs import Scripts

pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("ignore:You are trying to run")]

CUDA = "cuda"
NAMES = [name for name in contract.NAMES if not contract.takes_one_raw_env(name)]
OURS = [name for name in NAMES if name in contract.NAMES_WITH_FIXTURES]
every_algorithm = pytest.mark.parametrize("name", NAMES)


def exact_checkpoints(name, folder):
    return CheckpointCallback(HALF // contract.n_envs(name), folder, save_replay_buffer=True, deterministic_torch=True)


def observations_of(model):
    model.observation_space.seed(0)
    return np.stack([model.observation_space.sample() for _ in range(20)])


def devices_of(model):
    return {each.device.type for each in model.policy.parameters()} | {model.device.type}


@every_algorithm
def test_it_learns_a_simple_task(name):
    model = contract.lesson_model(name, device=CUDA)
    model.learn(contract.LESSONS.get(name, contract.USUAL_LESSON).steps)
    assert devices_of(model) == {CUDA}
    assert contract.lesson_error(name, model) < 0.25


@every_algorithm
def test_it_resumes_exactly(name):
    unbroken = build(name, device=CUDA).learn(TOTAL, exact_checkpoints(name, "run"))
    resumed = resume(f"run/rl_model_{HALF}_steps.zip", training_env(name), exact_checkpoints(name, "more"), device=CUDA)
    assert devices_of(resumed) == {CUDA}
    assert_same(weights(resumed), weights(unbroken))


def test_checkpoints_open_and_go_on_without_a_gpu():
    for name in NAMES:
        model = build(name, device=CUDA).learn(TOTAL, contract.checkpoints(name, name))
        model.save(f"{name}/final")
        observations = observations_of(model)
        np.savez(f"{name}/expected.npz", observations=observations, actions=actions_for(model, observations))
    variables = {**os.environ, "CUDA_VISIBLE_DEVICES": ""}
    code = f"from tests import test_cuda; test_cuda.open_without_a_gpu({os.getcwd()!r})"
    subprocess.run([sys.executable, "-c", code], env=variables, cwd=Path(__file__).parents[1], check=True)


def open_without_a_gpu(folder):
    assert not th.cuda.is_available()
    os.chdir(folder)
    for name in NAMES:
        expected = np.load(f"{name}/expected.npz")
        for is_safe in (False, True):
            model = load(f"{name}/final", raw_env(name), safe=is_safe)
            np.testing.assert_allclose(actions_for(model, expected["observations"]), expected["actions"], atol=1e-5)
        resumed = resume(f"{name}/rl_model_{HALF}_steps.zip", training_env(name), contract.checkpoints(name, f"{name}-more"))
        assert resumed.num_timesteps == TOTAL


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("name", OURS)
def test_a_checkpoint_from_a_cpu_acts_alike_and_goes_on(name):
    folder = sorted(contract.FIXTURES.glob(f"format-*/{name}"))[0]
    file, expected = folder / f"rl_model_{HALF}_steps.zip", np.load(folder / "expected.npz")
    model = load(file, raw_env(name), device=CUDA)
    np.testing.assert_allclose(actions_for(model, expected["obs"]), expected["actions"], atol=1e-5)
    build(name).learn(TOTAL, contract.checkpoints(name, "run"))
    resumed = resume(f"run/rl_model_{HALF}_steps.zip", training_env(name), contract.checkpoints(name, "more"), device=CUDA)
    assert (resumed.num_timesteps, devices_of(resumed)) == (TOTAL, {CUDA})


@pytest.mark.parametrize("name", OURS)
def test_it_is_scored_and_exported_as_on_the_cpu(name):
    model, make_env = build(name, device=CUDA).learn(HALF), partial(raw_env, name)
    model.save("model")
    on_cpu = load("model", device="cpu")
    scores = [evaluate(each, make_env, 3, seed=0).episode_rewards for each in (model, on_cpu)]
    np.testing.assert_allclose(*scores, atol=1e-3)
    observation = observations_of(model)[0]
    actions = [raw_policy(each).predict(observation, deterministic=True)[0] for each in (model, on_cpu)]
    np.testing.assert_allclose(*actions, atol=1e-5)
    if name.startswith("dual_"):
        export(model, "policy.onnx", agent="robot1")
        np.testing.assert_allclose(Robot("policy.onnx").act(observation[:2]), actions[1][:1], atol=1e-5)
    else:
        export(model, "policy.onnx")
        assert_plays_alike(model, make_env)
    assert devices_of(model) == {CUDA}


@pytest.mark.parametrize("name", OURS)
def test_a_large_network_moves_to_the_gpu_with_all_that_it_trains(name):
    moved, placed = (
        build(name, device=device, policy_kwargs={"net_arch": [1024, 1024]}).learn(HALF) for device in ("auto", CUDA)
    )
    assert devices_of(moved) == {CUDA}
    np.testing.assert_allclose(weights(moved), weights(placed), atol=1e-5)
    moved.save("model")
    assert devices_of(load("model", training_env(name)).learn(HALF)) == {CUDA}


@pytest.mark.parametrize("name", [name for name in NAMES if takes(name, "precision") and "acktr" not in name])
def test_bf16_trains_nearly_as_float32(name):
    arguments = {"device": CUDA, "policy_kwargs": {"net_arch": [256, 256]}, "learning_rate": 1e-4}
    if takes(name, "buffer_size"):
        arguments["batch_size"] = 256
    start = weights(build(name, **arguments))
    full, mixed = (weights(build(name, precision=each, **arguments).learn(HALF)) for each in ("float32", "bf16"))
    assert 0 < np.linalg.norm(mixed - full) < 0.5 * np.linalg.norm(full - start)


def images(action_space=None):
    return NoiseEnv(spaces.Box(0, 255, (3, 36, 36), np.uint8), action_space)


def images_and_vectors():
    return NoiseEnv(spaces.Dict(image=images().observation_space, joints=spaces.Box(-1, 1, (3,))))


VARIANTS = {
    "ppo-cnn": ("ppo", "CnnPolicy", images, {}),
    "acktr-cnn": ("acktr", "CnnPolicy", images, {}),
    "dqn-cnn": ("dqn", "CnnPolicy", partial(images, spaces.Discrete(3)), {}),
    "sac-cnn": ("sac", "MultiInputPolicy", images_and_vectors, {}),
    "gac-cnn": ("gac", "CnnPolicy", images, {}),
    "ppo-lstm": ("ppo", "MlpLstmPolicy", NoiseEnv, {}),
    "a2c-gru": ("a2c", "MlpGruPolicy", NoiseEnv, {}),
    "ppo-masks": ("ppo", "MlpPolicy", Masked, {"action_masks": True}),
    "dqn-masks": ("dqn", "MlpPolicy", Masked, {"action_masks": True}),
    "ppo-gsde": ("ppo", "MlpPolicy", NoiseEnv, {"use_sde": True, "sde_sample_freq": 4}),
    "sac-gsde": ("sac", "MlpPolicy", NoiseEnv, {"use_sde": True}),
    "tqc-prioritized": ("tqc", "MlpPolicy", NoiseEnv, {"prioritized_replay": True, "n_steps": 3}),
    "happo": ("dual_ppo", "MlpPolicy", TwoRobots, {"central_critic": True, "sequential_updates": True}),
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_each_kind_of_policy_trains_and_resumes_exactly(variant):
    name, policy, make_env, own = VARIANTS[variant]
    arguments = contract.those_it_takes(name, contract.SMALL) | own
    model = algorithm_class(name)(policy, make_vec_env(make_env, 2), seed=0, device=CUDA, **arguments)
    start = weights(model)
    model.learn(TOTAL, exact_checkpoints(name, "run"))
    file = f"run/rl_model_{HALF}_steps.zip"
    resumed = resume(file, make_vec_env(make_env, 2), exact_checkpoints(name, "more"), device=CUDA)
    assert_same(weights(resumed), weights(model))
    assert np.isfinite(weights(model)).all() and (weights(model) != start).any()


@pytest.mark.parametrize("name", ["ppo", "dual_ppo", "sac", "dqn"])
def test_cloning_follows_the_cpu(name):
    demonstrations = record(build(name, seed=1), partial(raw_env, name), 3, seed=0)
    build(name).save("model")
    losses = [clone_behaviour(load("model", training_env(name), device=each), demonstrations, 20) for each in (CUDA, "cpu")]
    np.testing.assert_allclose(*losses, rtol=1e-2)


def on_the_gpu(results):
    return tree_map_only(th.Tensor, lambda tensor: tensor.to(CUDA), results)


class ScriptsOnTheGpu(Scripts):
    def reset(self, **arguments):
        return on_the_gpu(super().reset(**arguments))

    def step(self, actions):
        assert actions.device.type == CUDA
        return on_the_gpu(super().step(actions.cpu()))


def test_a_simulator_on_the_gpu_trains_as_one_on_the_cpu():
    envs = ScriptsOnTheGpu(torch=True), Scripts(torch=True)
    assert_same(*(weights(algorithm_class("a2c")("MlpPolicy", env, seed=0).learn(200)) for env in envs))


def train_on_rank(rank):
    results = {}
    for label, (name, kwargs) in test_data_parallel.UPDATES.items():
        model = test_data_parallel.build(name, 2, normalize=True, distributed=True, device=CUDA, **kwargs)
        start = weights(model)
        model.learn(256, CheckpointCallback(32, label, deterministic_torch=True))
        env = make_vec_env(NoiseEnv, 2, normalize=True)
        resumed = resume(f"{label}/rl_model_128_steps.zip", env, CheckpointCallback(None, label), device=CUDA)
        results[label] = start, weights(model), weights(resumed)
    return results


def test_two_ranks_keep_the_same_weights_and_resume_exactly(tmp_path):
    """They use NCCL if there are two GPUs, and share one over gloo if not."""
    first, second = on_ranks(2, tmp_path, train_on_rank).checked()
    assert_same(first, second)
    for start, trained, resumed in first.values():
        assert (trained != start).any()
        assert_same(resumed, trained)
