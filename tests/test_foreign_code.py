"""A file that another minor version of Python wrote never has its bytecode run."""

import numpy as np
import pytest
from stable_baselines3.common.noise import NormalActionNoise
from stable_baselines3.common.torch_layers import FlattenExtractor

from sb3_ext import PPO, TD3, CheckpointCallback, DualPPO, load, make_vec_env, resume
from sb3_ext.core.errors import InputError
from tests.envs import TWO_AGENTS, NoiseEnv
from tests.helpers import assert_same, weights
from tests.test_cli import in_empty_folder  # noqa: F401
from tests.test_safe_loading import rewrite

SMALL = {"n_steps": 16, "batch_size": 16, "seed": 0}
CALLS = []


def note_call():
    CALLS.append(True)


def by_value(value):
    """A closure, which is pickled with its bytecode."""
    return lambda _: note_call() or value


def from_another_python(path="model.zip"):
    rewrite(path, **{"system_info.txt": "- OS: Linux\n- Python: 3.9.18\n"})
    CALLS.clear()
    return path


@pytest.mark.parametrize("name", ["learning_rate", "clip_range"])
def test_a_model_with_a_schedule_function_acts_and_trains_only_once_that_is_replaced(name):
    model = PPO("MlpPolicy", NoiseEnv(), **SMALL, **{name: by_value(0.01)}).learn(16)
    model.save("model.zip")
    loaded = load(from_another_python())
    obs = model.observation_space.sample()
    assert_same(loaded.predict(obs, deterministic=True)[0], model.predict(obs, deterministic=True)[0])

    loaded.set_env(NoiseEnv())
    message = rf"The {name} of model\.zip holds code that Python 3\.9 compiled.*custom_objects=\{{'{name}'"
    with pytest.raises(InputError, match=message):
        loaded.learn(16)
    assert_same(weights(loaded), weights(model))

    replaced = load("model.zip", NoiseEnv(), custom_objects={name: 0.01}).learn(16)
    assert (weights(replaced) != weights(model)).any()
    assert not CALLS


def test_a_function_that_loading_must_check_is_refused_unless_it_is_replaced():
    PPO("MlpPolicy", NoiseEnv(), **SMALL, ent_coef=by_value(0.01)).save("model.zip")
    with pytest.raises(InputError, match=r"The ent_coef of model\.zip holds code that Python 3\.9 compiled"):
        load(from_another_python())
    assert load("model.zip", NoiseEnv(), custom_objects={"ent_coef": 0.02}).learn(16).ent_coef == 0.02
    assert not CALLS


def test_under_the_same_python_the_function_runs():
    PPO("MlpPolicy", NoiseEnv(), **SMALL, clip_range=by_value(0.1)).save("model.zip")
    CALLS.clear()
    load("model.zip", NoiseEnv()).learn(16)
    assert CALLS


def test_a_resumed_run_stops_and_keeps_its_checkpoint():
    PPO("MlpPolicy", NoiseEnv(), **SMALL, learning_rate=by_value(0.01)).learn(64, CheckpointCallback(32, "run"))
    path = from_another_python("run/rl_model_32_steps.zip")
    before = weights(load(path))
    with pytest.raises(InputError, match=r"learning_rate of .* Python 3\.9"):
        resume(path, NoiseEnv(), CheckpointCallback(32, "run"))
    assert_same(weights(load(path)), before)
    assert not CALLS


def test_a_class_that_the_policy_needs_is_refused_unless_it_is_replaced():
    class Doubled(FlattenExtractor):
        def forward(self, observations):
            return 2 * super().forward(observations)

    policy_kwargs = {"features_extractor_class": Doubled}
    model = PPO("MlpPolicy", NoiseEnv(), **SMALL, policy_kwargs=policy_kwargs)
    model.save("model.zip")
    with pytest.raises(InputError, match=r"The policy_kwargs of model\.zip holds code that Python 3\.9 compiled"):
        load(from_another_python())
    assert_same(weights(load("model.zip", custom_objects={"policy_kwargs": policy_kwargs})), weights(model))


def test_another_object_is_refused_when_it_is_used_or_saved():
    class Noise(NormalActionNoise):
        def reset(self):
            note_call()

    TD3("MlpPolicy", NoiseEnv(), action_noise=Noise(np.zeros(2), np.ones(2)), buffer_size=10).save("model.zip")
    loaded = load(from_another_python(), NoiseEnv())
    for use in (lambda: loaded.learn(1), lambda: loaded.save("again.zip")):
        with pytest.raises(InputError, match=r"The action_noise of model\.zip holds code"):
            use()
    assert not CALLS


def test_an_exported_agent_acts_through_our_own_classes():
    team = DualPPO("MlpPolicy", make_vec_env(NoiseEnv, normalize=True), agents=TWO_AGENTS, **SMALL).learn(32)
    team.export_agent("left", "model.zip")
    carried = load("model.zip")
    ours = load(from_another_python())
    obs = ours.observation_space.sample()
    assert_same(ours.predict(obs, deterministic=True)[0], carried.predict(obs, deterministic=True)[0])
    assert type(ours.policy.features_extractor) is type(load("model.zip", safe=True).policy.features_extractor)
