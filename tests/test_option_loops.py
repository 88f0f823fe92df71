"""OptionA3C's deterministic play leaves the loops that sampling leaves, and otherwise takes the likeliest option."""

from statistics import fmean

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from stable_baselines3.common.evaluation import evaluate_policy

from sb3_ext import Option, OptionA3C, evaluate, make_vec_env
from tests.helpers import assert_same

OPEN, CLOSE, LIFT = range(3)


class Gripper(gym.Env):
    """Open, close, and then lift. A wrong action only wastes a step. It shows whether it is open, and whether it holds."""

    observation_space = spaces.Box(0, 1, (2,))
    action_space = spaces.Discrete(3)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.is_open = False
        self.holds = False
        self.n_steps = 0
        return np.zeros(2, np.float32), {}

    def step(self, action):
        self.n_steps += 1
        is_success = bool(action == LIFT and self.holds)
        self.holds = action != OPEN and (self.holds or (action == CLOSE and self.is_open))
        self.is_open = action == OPEN or (action == LIFT and self.is_open)
        obs = np.array([self.is_open, self.holds], np.float32)
        return obs, float(is_success), is_success, self.n_steps == 60, {"is_success": is_success}


def gripper_options(has_end_tests=True):
    return {
        "open": Option(lambda _: OPEN, (lambda obs: obs[0] == 1) if has_end_tests else None, max_steps=1),
        "close": Option(lambda _: CLOSE, (lambda obs: obs[1] == 1) if has_end_tests else None, max_steps=1),
        "lift": Option(lambda _: LIFT, (lambda _: False) if has_end_tests else None, max_steps=1),
    }


def with_probabilities(options, at_first, when_open=None, when_holding=None):
    """A model whose controller has these probabilities, and no use for its memory."""
    model = OptionA3C("MlpPolicy", Gripper(), options=options, policy_kwargs={"net_arch": []}, seed=0)
    head = model.policy.controller.action_net
    head.bias.data = th.tensor(at_first).log()
    head.weight.data.zero_()
    head.weight.data[:, 0] = th.tensor(when_open or at_first).log() - head.bias.data
    head.weight.data[:, 1] = th.tensor(when_holding or at_first).log() - head.bias.data
    return model


def picks(model, n_steps):
    """The options of so many steps, in all of which the gripper holds."""
    state = None
    chosen = []
    for _ in range(n_steps):
        _, state = model.predict(np.array([0, 1], np.float32), state, deterministic=True)
        chosen.append(state[2][0])
    return chosen


def test_a_trained_controller_scores_as_it_trained_though_its_likeliest_options_loop():
    model = OptionA3C("MlpPolicy", Gripper(), 1e-2, options=gripper_options(), controller_reward="dense", seed=0).learn(300)
    assert fmean(model.ep_success_buffer) > 0.9
    assert evaluate(model, Gripper, 2).success_rate == 1

    model.policy.has_primitive_options = True  # This gives the likeliest option, whatever has gone before.
    assert evaluate(model, Gripper, 2).success_rate == 0


@pytest.mark.parametrize("has_end_tests", [True, False])
@pytest.mark.parametrize(
    "probabilities",
    [
        pytest.param(([0.8, 0.1, 0.1], [0.1, 0.8, 0.1], [0.3, 0.5, 0.2]), id="a finished option repeats"),
        pytest.param(([0.8, 0.1, 0.1], [0.1, 0.89, 0.01], [0.5, 0.3, 0.2]), id="two options undo each other"),
        pytest.param(([0.2, 0.7, 0.1], [0.1, 0.8, 0.1], [0.1, 0.1, 0.8]), id="a failing option repeats"),
        pytest.param(([0.8, 0.1, 0.1], [0.1, 0.8, 0.1], [0.01, 0.93, 0.06]), id="the way out is rare"),
    ],
)
def test_every_kind_of_loop_is_left(probabilities, has_end_tests):
    model = with_probabilities(gripper_options(has_end_tests), *probabilities)
    assert evaluate(model, Gripper, 20, seed=0, deterministic=False).success_rate >= 0.9
    result = evaluate(model, make_vec_env(Gripper, 2), 6)
    assert result.success_rate == 1
    assert len(set(result.episode_lengths)) == 1
    assert evaluate_policy(model, make_vec_env(Gripper), 2) == (1, 0)


def test_an_option_that_fails_at_one_point_of_a_loop_still_gets_a_turn_at_another():
    model = with_probabilities(gripper_options(), [0.9, 0.01, 0.09], [0.01, 0.4, 0.59], [0.59, 0.01, 0.4])
    assert evaluate(model, Gripper, 1).success_rate == 1


def test_an_option_gets_a_turn_once_sampling_would_have_picked_it_on_average():
    model = with_probabilities(gripper_options(), [0.001, 0.699, 0.3])
    chosen = picks(model, 500)
    assert chosen[:5] == [CLOSE, CLOSE, CLOSE, CLOSE, LIFT]
    waits = np.diff(np.flatnonzero(np.array(chosen) == LIFT))
    assert set(waits) == {2, 3, 4, 5}  # From 0.5 / 0.3 to 1.5 / 0.3, so that no loop keeps step with the turns.
    assert picks(model, 500) == chosen


@pytest.mark.parametrize("has_end_tests", [True, False])
def test_options_that_take_turns_by_themselves_are_left_alone(has_end_tests):
    model = with_probabilities(gripper_options(has_end_tests), [0.6, 0.399, 0.001], [0.399, 0.6, 0.001])
    actions = []
    env = Gripper()
    obs, _ = env.reset()
    state = None
    for _ in range(40):
        action, state = model.predict(obs, state, deterministic=True)
        obs, *_ = env.step(action)
        actions.append(action)
    assert actions == [OPEN, CLOSE] * 20


def test_a_goal_that_is_held_is_not_given_up_for_another_finished_option_or_one_that_cannot_start():
    options = gripper_options()
    options["open"] = Option(lambda _: OPEN, is_done=lambda _: True)
    options["lift"] = Option(lambda _: LIFT, can_start=lambda _: False)
    assert set(picks(with_probabilities(options, [0.3, 0.4, 0.3]), 20)) == {CLOSE}


def test_primitive_actions_are_always_the_likeliest():
    assert set(picks(with_probabilities("primitive", [0.3, 0.4, 0.3]), 20)) == {CLOSE}


def test_the_state_keeps_its_five_arrays_and_is_not_changed_by_the_next_call():
    model = with_probabilities(gripper_options(), [0.3, 0.4, 0.3])
    obs = np.zeros(2, np.float32)
    state = None
    for _ in range(30):
        first, again = (model.predict(obs, state, deterministic=True)[1] for _ in range(2))
        assert len(first) == 5
        assert_same(first[:4], again[:4])
        state = first
