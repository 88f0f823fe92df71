"""Behaviour cloning of every kind of policy."""

import numpy as np
import pytest
import sb3_contrib
import stable_baselines3 as sb3
from gymnasium import spaces

from sb3_ext import ACKTR, GAC, GAIL, PPO, DualPPO, OptionA3C, clone_behaviour, load, make_vec_env
from sb3_ext.imitation.demonstrations.episodes import Episode
from tests.envs import TWO_AGENTS, NoiseEnv, box, clock_options
from tests.helpers import assert_same, weights

WIDE = spaces.Box(np.float32([0, -4]), np.float32([2, 4]))
TEACHERS = {
    "box": (WIDE, lambda obs: np.stack([1 + 2 * obs[:, 0], 3 * obs[:, 2]], axis=1).clip(WIDE.low, WIDE.high)),
    "huge": (box(2, bound=1e9), lambda obs: 2 * obs[:, [0, 2]]),
    "discrete": (spaces.Discrete(2), lambda obs: (obs[:, 0] > 0).astype(int)),
    "multi": (spaces.MultiDiscrete([2, 3]), lambda obs: (obs[:, [0, 2]] > 0) * np.array([1, 2])),
    "binary": (spaces.MultiBinary(2), lambda obs: obs[:, [0, 2]] > 0),
}


def small():
    """New each time, since SB3 writes into policy_kwargs."""
    return {"policy_kwargs": {"net_arch": [32]}, "seed": 0}


def lessons(teacher, n_episodes=100, length=5, seed=0, seen=np.asarray):
    every_obs = seen(np.random.default_rng(seed).uniform(-1, 1, (n_episodes, length + 1, 4)).astype(np.float32))
    return [Episode(obs, teacher(obs[:-1]), False) for obs in every_obs]


def mean_error(model, teacher, **kwargs):
    """Over unseen episodes, played side by side through ``predict``."""
    episodes, state, errors = lessons(teacher, 40, seed=1, **kwargs), None, []
    for step in range(5):
        obs, normalizer = np.array([each.obs[step] for each in episodes]), model.get_vec_normalize_env()
        actions, state = model.predict(normalizer.normalize_obs(obs) if normalizer else obs, state, deterministic=True)
        errors.append(np.abs(actions - np.array([each.acts[step] for each in episodes], float)))
    return np.mean(errors)


@pytest.mark.parametrize(
    ("kind", "build"),
    [
        *((kind, lambda env: PPO("MlpPolicy", env, **small())) for kind in TEACHERS),
        ("box", lambda env: PPO("MlpPolicy", env, use_sde=True, seed=0, policy_kwargs={"squash_output": True})),
        ("box", lambda env: ACKTR("MlpPolicy", env, informed_critic=True, **small())),
        ("box", lambda env: DualPPO("MlpPolicy", env, agents=TWO_AGENTS, central_critic=True, **small())),
        ("multi", lambda env: DualPPO("MlpGruPolicy", env, agents=TWO_AGENTS, **small())),
        ("box", lambda env: GAC("MlpPolicy", env, buffer_size=10, **small())),
        ("box", lambda env: sb3.DDPG("MlpPolicy", env, buffer_size=10, **small())),
        ("box", lambda env: sb3.SAC("MlpPolicy", env, buffer_size=10, **small())),
        ("discrete", lambda env: sb3.DQN("MlpPolicy", env, buffer_size=10, **small())),
        ("discrete", lambda env: OptionA3C("MlpPolicy", env.venv, **small())),
    ],
)
def test_a_clone_acts_as_its_teacher(kind, build):
    space, teacher = TEACHERS[kind]
    model = build(make_vec_env(lambda: NoiseEnv(action_space=space), normalize=True))
    before = mean_error(model, teacher)
    clone_behaviour(model, lessons(teacher), 200, batch_size=40, learning_rate=0.02)
    assert mean_error(model, teacher) < 0.15 < 0.3 < before


@pytest.mark.parametrize("policy", ["MlpGruPolicy", "MlpLstmPolicy"])
def test_a_policy_with_memory_learns_what_only_the_first_observation_tells(policy):
    def teacher(obs):
        return np.full(len(obs), int(obs[0, 0] > 0))

    model = PPO(policy, NoiseEnv(action_space=spaces.Discrete(2)), **small())
    # Signs leave no case near the boundary, where rounding would decide the count.
    clone_behaviour(model, lessons(teacher, 400, seen=np.sign), 200, learning_rate=0.01)
    assert mean_error(model, teacher, seen=np.sign) < 0.05


def test_a_team_with_dict_actions_is_cloned_but_for_its_frozen_agent():
    space = spaces.Dict(a=box(1), b=box(2), c=spaces.Discrete(2))
    agents = {"left": {"obs": "0:4", "action": ["b", "a"]}, "right": {"obs": "2:4", "action": "c"}}
    model = DualPPO("MlpPolicy", NoiseEnv(action_space=space), agents=agents, frozen=["right"], **small())
    before = weights(model.policy.agents["right"])
    given = lessons(lambda obs: {"a": obs[:, :1], "b": -obs[:, 1:3], "c": np.ones(len(obs))})
    clone_behaviour(model, given, 200, learning_rate=0.02)
    action = model.predict(np.float32([0.5, 0.2, -0.6, 0]), deterministic=True)[0]
    np.testing.assert_allclose([*action["a"], *action["b"]], [0.5, -0.2, 0.6], atol=0.1)
    assert_same(weights(model.policy.agents["right"]), before)


def test_cloning_fits_the_normaliser_syncs_targets_and_leaves_exploration_and_the_optimiser_alone():
    given = lessons(TEACHERS["box"][1])
    model = PPO("MlpPolicy", make_vec_env(lambda: NoiseEnv(action_space=WIDE), normalize=True), n_steps=64).learn(64)
    state, log_std = model.state_dict()["parameters"]["policy.optimizer"], model.policy.log_std.detach().clone()
    count = model.env.obs_rms.count
    clone_behaviour(model, given, 5)
    assert model.env.obs_rms.count == pytest.approx(count + 500)
    assert_same((model.policy.optimizer.state_dict(), model.policy.log_std.detach()), (state, log_std))
    cloned = weights(model)
    assert model.learn(64).active_backend == "tuned"
    assert not np.array_equal(weights(model), cloned)
    off_policy = sb3.DDPG("MlpPolicy", NoiseEnv(action_space=WIDE), buffer_size=10, **small())
    clone_behaviour(off_policy, given, 5)
    assert_same(off_policy.actor_target.state_dict(), off_policy.actor.state_dict())


def test_gail_is_warm_started_once(tmp_path):
    space, teacher = TEACHERS["discrete"]
    env = make_vec_env(lambda: NoiseEnv(action_space=space), normalize=True)
    model = GAIL("MlpPolicy", env, lessons(teacher), cloning_updates=200, **small()).learn(0)
    assert mean_error(model, teacher) < 0.1
    model.save(tmp_path / "model")
    assert_same(weights(load(tmp_path / "model", NoiseEnv(action_space=space)).learn(0)), weights(model))


def test_what_cannot_be_cloned_is_refused(tmp_path):
    given = lessons(lambda obs: obs[:, :2])
    with pytest.raises(TypeError, match="no choices of options"):
        clone_behaviour(OptionA3C("MlpPolicy", NoiseEnv(), options=clock_options()), given)
    with pytest.raises(TypeError, match="cannot be cloned"):
        clone_behaviour(sb3_contrib.RecurrentPPO("MlpLstmPolicy", NoiseEnv()), given)
    (model := PPO("MlpPolicy", NoiseEnv())).save(tmp_path / "model")
    with pytest.raises(ValueError, match="n_updates must be a whole number"):
        clone_behaviour(model, given, 0)
    with pytest.raises(ValueError, match="Pass env= to load"):
        clone_behaviour(load(tmp_path / "model"), given)
