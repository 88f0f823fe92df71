"""Speed depends on what a user's code overrides, and never on where a class was defined."""

import pytest
from stable_baselines3.common import callbacks as stock

import sb3_ext
from sb3_ext.callbacks import CheckpointCallback, EpisodeStatsCallback, EvalCallback, PhaseTimerCallback
from sb3_ext.core.overrides import overrides, trusted
from sb3_ext.training.callback_tree import needs_scores


class Base:
    def step(self):
        pass

    def log(self):
        pass


@trusted
class Loop(Base):
    pass


def empty_subclass(parent):
    return type("Mine", (parent,), {})


def test_an_undeclared_class_is_not_trusted():
    assert overrides(Base())


def test_a_subclass_may_add_a_constructor_and_new_methods():
    class Mine(Loop):
        def __init__(self):
            self.count = 0

        def report(self):
            pass

    assert not overrides(Mine())


@pytest.mark.parametrize("place", ["subclass", "later base", "instance", "class"])
def test_a_replaced_method_is_found_wherever_it_is(place, monkeypatch):
    other = type("Other", (Base,), {"step": lambda self: None})
    loop = type("Mine", {"subclass": (other, Loop), "later base": (Loop, other)}.get(place, (Loop,)), {})()
    if place in ("instance", "class"):
        monkeypatch.setattr(loop if place == "instance" else Base, "step", lambda *_: None)
    assert overrides(loop)
    assert overrides(loop, "step")
    assert not overrides(loop, "log")


def test_an_override_can_be_declared_trusted():
    loop = trusted(type("Mine", (Loop,), {"step": lambda self: None}))()
    loop.log = trusted(lambda: None)
    assert not overrides(loop)


@pytest.mark.parametrize("name", ["PPO", "A2C", "ACKTR", "DualPPO", "DualA2C", "DualACKTR", "GAIL", "DQN", "DDPG", "GAC"])
def test_an_empty_subclass_of_an_algorithm_overrides_nothing(name):
    assert not overrides(object.__new__(empty_subclass(getattr(sb3_ext, name))))


@pytest.mark.parametrize("name", ["PPO", "DQN", "SAC"])
@pytest.mark.parametrize("make_class", [lambda parent: parent, empty_subclass])
def test_a_built_model_overrides_nothing(name, make_class):
    assert not overrides(make_class(getattr(sb3_ext, name))("MlpPolicy", "CartPole-v1" if name == "DQN" else "Pendulum-v1"))


def test_empty_subclasses_of_callbacks_keep_the_short_cuts_while_they_run(tmp_path):
    callbacks = stock.CallbackList(
        [
            empty_subclass(PhaseTimerCallback)(),
            empty_subclass(CheckpointCallback)(100, tmp_path),
            empty_subclass(EvalCallback)("CartPole-v1", eval_freq=100),
            empty_subclass(EpisodeStatsCallback)(["r"]),
            empty_subclass(stock.StopTrainingOnMaxEpisodes)(100),
        ]
    )
    sb3_ext.A2C("MlpPolicy", "CartPole-v1", backend="torch").learn(10, callbacks)
    assert "obs_tensor" not in callbacks.locals
    assert not needs_scores(callbacks)
    callbacks.callbacks[3]._on_step = lambda: True
    assert needs_scores(callbacks)
