"""``policy_kwargs=dict(layer_norm=True)``."""

import copy

import numpy as np
import pytest
import stable_baselines3 as sb3
from gymnasium import spaces
from sb3_contrib import TQC
from stable_baselines3.common.policies import ActorCriticPolicy
from torch import nn

from sb3_ext import A2C, ACKTR, GAIL, PPO, DualA2C, DualACKTR, DualPPO, load
from sb3_ext.nn.policies.layer_norm import with_layer_norm
from sb3_ext.zoo.config import config_from
from tests.envs import TWO_AGENTS, NoiseEnv, box
from tests.helpers import assert_same, collect, weights

NORMED = {"layer_norm": True, "net_arch": [6, 5]}


def n_norms(module):
    return sum(isinstance(each, nn.LayerNorm) for each in module.modules())


@pytest.mark.parametrize(
    ("cls", "options"),
    [
        (PPO, {"batch_size": 8, "n_epochs": 2, "use_sde": True}),
        (A2C, {}),
        (ACKTR, {}),
        (ACKTR, {"desired_kl": 0.002}),
        (DualPPO, {"batch_size": 8, "n_epochs": 2, "agents": TWO_AGENTS, "central_critic": True}),
        (DualA2C, {"agents": TWO_AGENTS}),
        (DualACKTR, {"agents": TWO_AGENTS}),
    ],
)
def test_both_back_ends_learn_alike_and_the_model_loads(cls, options, tmp_path):
    policy_kwargs = {**NORMED, "activation_fn": nn.GELU}
    tuned, twin = (
        cls("MlpPolicy", NoiseEnv(), n_steps=32, seed=0, backend=backend, policy_kwargs=policy_kwargs, **options)
        for backend in ("tuned", "torch")
    )
    assert n_norms(tuned.policy) == 4 * len(options.get("agents", "1"))
    before = weights(tuned)
    for model in (tuned, twin):
        collect(model)
    for own, other in zip(tuned._collector.learners, twin._collector.learners, strict=True):
        vars(own.buffer).update(copy.deepcopy(vars(other.buffer)))
    for model in (tuned, twin):
        np.random.seed(0)
        model.train()
    assert np.abs(weights(tuned) - before).max() > 1e-4
    np.testing.assert_allclose(weights(tuned), weights(twin), rtol=0, atol=1e-4)

    tuned.save(tmp_path / "model")
    loaded = load(tmp_path / "model", NoiseEnv())
    assert_same(weights(loaded), weights(tuned))
    assert loaded.learn(32).active_backend == "tuned"


@pytest.mark.parametrize(
    ("cls", "policy", "options"), [(PPO, "MlpGruPolicy", {}), (ACKTR, "MlpPolicy", {"informed_critic": True})]
)
def test_our_own_policies_take_it(cls, policy, options):
    assert n_norms(cls(policy, NoiseEnv(), n_steps=64, policy_kwargs=NORMED, **options).learn(64).policy) == 4


@pytest.mark.parametrize("alias", ["MlpPolicy", "MultiInputPolicy"])
@pytest.mark.parametrize(("cls", "n_networks"), [(sb3.A2C, 2), (sb3.DQN, 2), (sb3.TD3, 6), (sb3.SAC, 5), (TQC, 5)])
def test_every_stock_policy_gets_trained_norms_and_its_own_file_loads(cls, n_networks, alias, tmp_path):
    observations = box(4) if alias == "MlpPolicy" else spaces.Dict({"a": box(4)})
    env = NoiseEnv(observations, spaces.Discrete(3) if cls is sb3.DQN else box(2))
    policy_class, policy_kwargs = with_layer_norm(cls.policy_aliases[alias], NORMED)
    options = {} if cls is sb3.A2C else {"learning_starts": 4, "buffer_size": 20, "batch_size": 4}
    policy = cls(policy_class, env, policy_kwargs=policy_kwargs, device="cpu", **options).learn(10).policy
    assert n_norms(policy) == 2 * n_networks
    for name, module in policy.named_modules():
        if isinstance(module, nn.LayerNorm) and "target" not in name:
            assert module.bias.abs().max() > 0, name
    policy.save(tmp_path / "policy")
    assert_same(weights(policy_class.load(tmp_path / "policy", device="cpu")), weights(policy))


@pytest.mark.parametrize("update_rule", ["ppo", "acktr"])
def test_gail_takes_it(update_rule):
    shown = [{"obs": np.zeros((201, 4), np.float32), "acts": np.zeros((200, 2), np.float32), "terminal": False}]
    model = GAIL("MlpPolicy", NoiseEnv(), demonstrations=shown, n_steps=64, update_rule=update_rule, policy_kwargs=NORMED)
    assert n_norms(model.learn(64).policy) == 4


def test_an_exported_agent_keeps_its_norms(tmp_path):
    model = DualA2C("MlpPolicy", NoiseEnv(), agents=TWO_AGENTS, policy_kwargs=NORMED).learn(10)
    model.export_agent("left", tmp_path / "left.zip")
    assert_same(weights(sb3.PPO.load(tmp_path / "left.zip", device="cpu")), weights(model.policy.agents["left"]))


def test_off_it_leaves_sb3s_class_and_a_wrong_value_is_refused():
    assert type(PPO("MlpPolicy", NoiseEnv(), policy_kwargs={"layer_norm": False}).policy) is ActorCriticPolicy
    with pytest.raises(ValueError, match="layer_norm must be True or False, not 'no'"):
        PPO("MlpPolicy", NoiseEnv(), policy_kwargs={"layer_norm": "no"})


def test_a_config_may_ask_for_it_of_our_classes_alone():
    section = {"n_timesteps": 1, "policy": "MlpPolicy", "policy_kwargs": {"layer_norm": True}}
    assert config_from(section, PPO, "here").values["policy_kwargs"] == {"layer_norm": True}
    with pytest.raises(ValueError, match="no setting 'layer_norm'"):
        config_from(section, sb3.PPO, "here")
