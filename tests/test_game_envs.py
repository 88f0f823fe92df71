"""The standard multi-agent benchmarks, by their ids."""

from functools import partial
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces

from sb3_ext import DualPPO, evaluate, load, make_vec_env
from sb3_ext.envs import PettingZooEnv, TupleAgents
from tests.helpers import assert_same
from tests.test_cli import in_empty_folder, scores, train  # noqa: F401
from tests.test_resume import assert_resumes_exactly

SMALL = {"n_steps": 8, "batch_size": 8, "n_epochs": 1, "seed": 0}


@pytest.mark.parametrize(
    ("env_id", "env_kwargs", "n_agents"),
    [
        ("pettingzoo/connect_four_v3", {}, 2),
        ("pettingzoo/rps_v2", {}, 2),
        ("pettingzoo/pursuit_v6", {"n_pursuers": 2, "n_evaders": 1, "max_cycles": 5}, 2),
        ("pettingzoo/knights_archers_zombies_v11", {"max_cycles": 5}, 4),
        ("open_spiel/kuhn_poker", {"players": 3}, 3),
        ("open_spiel/matrix_rps", {}, 2),
        ("Foraging-8x8-2p-2f-coop-v3", {}, 2),
        ("rware-tiny-2ag-v2", {"max_steps": 5}, 2),
    ],
)
def test_an_id_trains_and_is_scored(env_id, env_kwargs, n_agents):
    model = DualPPO("MlpPolicy", make_vec_env(env_id, 2, env_kwargs=env_kwargs), **SMALL).learn(32)
    result = evaluate(model, make_vec_env(env_id, env_kwargs=env_kwargs), 2, seed=0)
    assert len(result.agent_rewards) == n_agents


@pytest.mark.parametrize("env_id", ["pettingzoo/tictactoe_v3", "open_spiel/kuhn_poker", "Foraging-8x8-2p-2f-coop-v3"])
def test_a_benchmark_resumes_exactly(env_id, tmp_path):
    assert_resumes_exactly(tmp_path, lambda: make_vec_env(env_id, 2, seed=0), lambda env: DualPPO("MlpPolicy", env, **SMALL))


@pytest.mark.parametrize("model_seed", [0, None])
def test_looking_for_masks_leaves_a_seeded_run_repeatable_though_the_env_remembers_its_last_episode(model_seed, tmp_path):
    class Remembering(gym.Wrapper):
        last_draw = 0.0

        def reset(self, **kwargs):
            observations, info = super().reset(**kwargs)
            observations[0][0] = self.first_draw = self.last_draw
            self.last_draw = self.np_random.random()
            return observations, info

        def step(self, action):
            observations, *rest = super().step(action)
            observations[0][0] = self.first_draw
            return observations, *rest

    def build_env():
        foraging = partial(gym.make, "lbforaging:Foraging-8x8-2p-2f-coop-v3", disable_env_checker=True)
        return make_vec_env(lambda: Remembering(foraging()), 2, seed=0)

    def build_model(env):
        return DualPPO("MlpPolicy", env, **SMALL | {"seed": model_seed})

    assert_same(*(build_model(build_env()).env.reset() for _ in range(2)))
    assert_resumes_exactly(tmp_path, build_env, build_model)


@pytest.mark.parametrize("game", ["kuhn_poker", "leduc_poker", "tic_tac_toe", "goofspiel"])
def test_open_spiels_returns_reach_each_player(game):
    env = make_vec_env(f"open_spiel/{game}", seed=0).envs[0].unwrapped
    _, info = env.reset(seed=0)
    rng = np.random.default_rng(0)
    for _ in range(30):
        returns = np.zeros(2)
        terminated = False
        while not terminated:
            action = [rng.choice(np.flatnonzero(mask)) for mask in info["action_mask"].reshape(2, -1)]
            _, _, terminated, _, info = env.step(np.array(action))
            returns += [info.get(f"reward_player_{seat}", 0) for seat in range(2)]
        assert returns.tolist() == env.parallel_env.game_state.returns()
        _, info = env.reset()


@pytest.mark.parametrize(("env_id", "hint"), [("pettingzoo/tictactoe_v9", "tictactoe_v3"), ("open_spiel/kuhn", "kuhn_poker")])
def test_an_unknown_game_gets_the_nearest(env_id, hint):
    with pytest.raises(gym.error.NameNotFound, match=hint):
        make_vec_env(env_id)


def test_a_config_wraps_a_pettingzoo_env(capsys):
    Path("wrapped.yml").write_text(
        "default:\n  n_timesteps: 16\n  n_steps: 16\n  batch_size: 16\n"
        "  pettingzoo_wrapper:\n    - supersuit.pad_observations_v0\n    - supersuit.frame_stack_v2: {stack_size: 2}\n"
    )
    run = train("--algo dual_ppo --env mpe2/simple_speaker_listener_v4 -conf wrapped.yml")
    assert {space.shape for space in load(run / "best_model").observation_space.values()} == {(22,)}
    assert len(scores(run, capsys)["agent_rewards"]) == 2


class Pair(gym.Env):
    """Its second step is its last."""

    observation_space = spaces.Tuple([spaces.Box(0, 9, (1,)), spaces.Box(0, 9, (2,))])
    action_space = spaces.Tuple([spaces.Discrete(2), spaces.Discrete(3)])

    def __init__(self, style="list"):
        self.style = style

    def reset(self, *, seed=None, options=None):
        self.n_steps = 0
        return self.observation_space.sample(), {}

    def step(self, action):
        self.n_steps += 1
        obs = self.observation_space.sample()
        is_over = self.n_steps == 2
        if self.style == "info":
            return obs, 0.5, False, is_over, {"agents_rewards": action}
        return obs, list(action), [True, is_over], False, {}


@pytest.mark.parametrize("style", ["list", "info"])
def test_each_member_of_a_tuple_is_an_agent_with_its_own_reward(style):
    env = PettingZooEnv(TupleAgents(Pair(style)))
    env.reset()
    _, _, terminated, truncated, info = env.step(np.array([1, 2]))
    assert (info["reward_agent_0"], info["reward_agent_1"], terminated, truncated) == (1, 2, False, False)
    assert env.step(np.array([0, 0]))[2:4] == (style == "list", style == "info")
    assert list(DualPPO("MlpPolicy", Pair(style), **SMALL).learn(8).policy.agents) == ["agent_0", "agent_1"]
    with pytest.raises(ValueError, match="TupleAgents"):
        make_vec_env(Pair, wrapper_class=gym.Wrapper)
