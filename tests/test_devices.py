"""How devices are chosen and checked. The tests with stand-ins run anywhere, and those marked `gpu` under `make gpu`."""

import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest
import torch as th

from sb3_ext import A2C, GAIL, PPO, EvalCallback, evaluate, load, resume
from sb3_ext.cli import main
from sb3_ext.distributed import gpus
from sb3_ext.nn.precision import check_precision
from tests import contract
from tests.envs import Clock, NoiseEnv
from tests.helpers import assert_same
from tests.test_cli import in_empty_folder  # noqa: F401


@pytest.mark.parametrize("kind", ["mps", "xpu"])
def test_evaluating_seeds_an_accelerator_and_leaves_it_as_it_was(kind, monkeypatch):
    model, generator, seen = A2C("MlpPolicy", Clock()), th.Generator().manual_seed(1), []
    module = getattr(th, kind)
    monkeypatch.setattr(*((th.backends.mps, "is_available") if kind == "mps" else (th.xpu, "is_initialized")), lambda: True)
    monkeypatch.setattr(module, "device_count", lambda: 1)
    monkeypatch.setattr(module, "get_rng_state", lambda device: generator.get_state())
    monkeypatch.setattr(module, "set_rng_state", lambda state, device: generator.set_state(state))
    monkeypatch.setattr(module, "manual_seed" if kind == "mps" else "manual_seed_all", generator.manual_seed)
    evaluate(model, Clock(1), 1, seed=7, on_step=lambda _: seen.append(generator.initial_seed()))
    assert (seen, generator.initial_seed()) == ([7], 1)


def test_evaluating_queues_no_seed_for_a_device_that_has_not_started(monkeypatch):
    model, seeds = A2C("MlpPolicy", Clock()), []
    for module in (th.cuda, th.xpu):
        monkeypatch.setattr(module, "is_initialized", lambda: False)
        monkeypatch.setattr(module, "manual_seed_all", seeds.append)
    evaluate(model, Clock(1), 1, seed=7)
    assert seeds == []


@pytest.fixture
def cuda_calls(monkeypatch):
    """Who asks SB3 for a device that may be a GPU. There seems to be one, and using it fails."""
    callers = []

    def is_available():
        is_choosing_a_device = sys._getframe(1).f_code.co_name == "get_device"
        callers.extend([sys._getframe(2).f_code.co_qualname] * is_choosing_a_device)
        return is_choosing_a_device

    monkeypatch.setattr(th.cuda, "is_available", is_available)
    return callers


@pytest.mark.parametrize("name", contract.NAMES)
def test_a_model_that_stays_on_the_cpu_never_asks_for_cuda(name, cuda_calls):
    contract.build(name).learn(contract.TOTAL, contract.checkpoints(name, "run"))
    assert load("run/rl_model_96_steps").device.type == "cpu"
    resume("run/rl_model_96_steps.zip", contract.training_env(name), contract.checkpoints(name, "more"))
    assert cuda_calls == []


def test_nor_does_the_command_line(cuda_calls):
    assert main(["train", "--algo", "dqn", "--env", "CartPole-v1", "-n", "50", "--eval-freq", "50", "--verbose", "0"]) == 0
    assert main(["eval", "logs/dqn/CartPole-v1_1", "--episodes", "1"]) == 0
    assert cuda_calls == []


def test_a_large_model_is_moved_to_the_gpu(cuda_calls, monkeypatch):
    targets = []
    monkeypatch.setattr(th.nn.Module, "to", lambda module, device: targets.append(str(device)) or module)
    monkeypatch.setattr(th.backends.cudnn, "deterministic", False)
    model = A2C("MlpPolicy", Clock(), policy_kwargs={"net_arch": [1024, 1024], "ortho_init": False}, seed=0)
    assert (model.device.type, targets[-1], th.backends.cudnn.deterministic) == ("cuda", "cuda", True)


def test_emulated_bf16_does_not_count(monkeypatch):
    monkeypatch.setattr(th.cuda, "is_bf16_supported", lambda including_emulation=True: including_emulation)
    with pytest.raises(ValueError, match="This GPU has no bf16"):
        check_precision("bf16", th.device("cuda"))


def test_fp16_with_kfac_is_refused():
    with pytest.raises(ValueError, match="K-FAC cannot take the scaled gradients of precision='fp16'"):
        GAIL("MlpPolicy", contract.raw_env("gail"), **contract.required("gail"), update_rule="acktr", precision="fp16")


def ranks_that_chose(choices, monkeypatch, n_gpus):
    monkeypatch.setattr(th.cuda, "device_count", lambda: n_gpus)
    return SimpleNamespace(is_leader=False, gather=lambda own: [(own[0], choice) for choice in choices])


@pytest.mark.parametrize(
    ("given", "n_gpus", "expected"),
    [
        (["cuda:0", "cuda:0"], 4, ["cuda:0", "cuda:1"]),
        (["cuda:2", "cuda:2"], 4, ["cuda:2", "cuda:3"]),
        (["cuda:3", "cuda:1"], 4, ["cuda:3", "cuda:1"]),
        (["cuda:0", "cuda:0"], 1, ["cuda:0", "cuda:0"]),
        (["cpu", "cpu"], 4, ["cpu", "cpu"]),
    ],
)
def test_ranks_that_are_all_given_one_gpu_take_one_each(given, n_gpus, expected, monkeypatch):
    ranks = ranks_that_chose(given, monkeypatch, n_gpus)
    for rank, device in enumerate(given):
        monkeypatch.setenv("LOCAL_RANK", str(rank))
        assert gpus.spread_device(ranks, device) == expected[rank]


def test_in_python_ranks_on_one_of_several_gpus_are_refused(monkeypatch):
    gpus.check_gpus_are_spread(ranks_that_chose([0, 1], monkeypatch, 2), 0)
    gpus.check_gpus_are_spread(ranks_that_chose([0, 0], monkeypatch, 1), 0)
    with pytest.raises(ValueError, match="2 ranks are all on cuda:0"):
        gpus.check_gpus_are_spread(ranks_that_chose([0, 0], monkeypatch, 2), 0)


@pytest.mark.gpu
def test_a_small_model_leaves_cuda_unstarted():
    code = "import torch, sb3_ext; sb3_ext.DQN('MlpPolicy', 'CartPole-v1', seed=0).learn(200).save('m'); sb3_ext.load('m')"
    subprocess.run([sys.executable, "-c", f"{code}; assert not torch.cuda.is_initialized()"], check=True)


@pytest.mark.gpu
@pytest.mark.filterwarnings("ignore:You are trying to run")
def test_evaluating_changes_no_training_on_cuda():
    def trained(callbacks):
        model = PPO("MlpPolicy", NoiseEnv(), n_steps=16, batch_size=16, seed=0, device="cuda")
        return model.learn(48, callbacks).policy.parameters_to_vector()

    assert_same(trained([EvalCallback(NoiseEnv, eval_freq=7, deterministic=False, verbose=0)]), trained([]))


@pytest.mark.gpu
def test_two_ranks_train_on_the_gpus_that_there_are():
    launch = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2", "--master-addr", "127.0.0.1"]
    flags = "-m sb3_ext train --env CartPole-v1 -n 512 --device cuda:0 --eval-freq -1 -params n_envs:1 n_steps:64"
    subprocess.run([*launch, *flags.split()], check=True, timeout=240)
    assert np.isfinite(load("logs/ppo/CartPole-v1_1/CartPole-v1").policy.parameters_to_vector()).all()
