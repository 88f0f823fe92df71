"""A released file of a team with memory, frozen statistics and a partner. Running this module wrote it, once."""

from pathlib import Path

import numpy as np
import stable_baselines3 as sb3

from sb3_ext import DualPPO, load, make_vec_env
from tests.envs import NoiseEnv, box

FIXTURE = Path(__file__).parent / "fixtures" / "team-1"
AGENTS = {name: {"obs": f"{2 * n}:{2 * n + 2}", "action": [n]} for n, name in enumerate("abcd")}
OBSERVATIONS = np.linspace(-1, 1, 24, dtype=np.float32).reshape(3, 8)


def team_env():
    return make_vec_env(lambda: NoiseEnv(box(8), box(4)), 2, normalize=True)


def actions_of(model):
    state, actions = None, []
    for obs in OBSERVATIONS:
        action, state = model.predict(obs, state, deterministic=True)
        actions.append(action)
    return np.array(actions)


def test_it_acts_as_it_did_and_trains_on():
    np.testing.assert_allclose(actions_of(load(FIXTURE / "team.zip")), np.load(FIXTURE / "actions.npy"), atol=1e-5)
    model = load(FIXTURE / "team.zip", team_env())
    moved = np.abs(actions_of(model.learn(32)) - np.load(FIXTURE / "actions.npy")).max(axis=0)
    assert (model.frozen_agents, (moved[:2] > 1e-4).all()) == (["c", "d"], True)


if __name__ == "__main__" and not FIXTURE.exists():
    partner = sb3.A2C(
        "MlpPolicy", make_vec_env(lambda: NoiseEnv(box(2), box(1)), normalize=True), policy_kwargs={"net_arch": [2]}
    )
    options = {"central_critic": True, "time_feature": 7, "shared_weights": {"pair": ["a", "b"]}, "n_rollouts": 4}
    small = {"n_steps": 4, "batch_size": 8, "learning_rate": 0.01, "policy_kwargs": {"net_arch": [4], "memory_size": 4}}
    team = DualPPO("MlpGruPolicy", team_env(), agents=AGENTS, seed=0, **options, **small).learn(32)
    team.freeze("c")
    team.replace_agent("d", partner.learn(20))
    team.learn(32).save(FIXTURE / "team.zip")
    np.save(FIXTURE / "actions.npy", actions_of(team))
