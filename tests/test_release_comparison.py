"""The comparison behind the pins reports what would break a user's program, and nothing else."""

import argparse

import pytest

from tests.release.commands import describe_parser
from tests.release.comparison import losses
from tests.release.signatures import describe_call, function_parameters, method_parameters


def released(model, steps=10, *, seed=None):
    pass


def losses_of_function(function):
    return list(losses(describe_call(function_parameters(released)), describe_call(function_parameters(function))))


def losses_of_flag(pinned, current):
    descriptions = []
    for settings in (pinned, current):
        parser = argparse.ArgumentParser()
        parser.add_argument("--flag", **settings)
        descriptions.append(describe_parser(parser))
    return list(losses(*descriptions))


def test_each_loss_is_named_with_its_place():
    pinned = {"eval": {"keys": ["mean", "std"], "episodes": 20, "seed": 0}}
    current = {"eval": {"keys": ["median", "mean"], "episodes": 10}, "runs": {}}
    expected = ["/eval/keys: 'std' is gone", "/eval/episodes: was 20 and is now 10", "/eval: 'seed' is gone"]
    assert list(losses(pinned, current)) == expected


@pytest.mark.parametrize(
    "function",
    [
        lambda model, steps=10, verbose=0, *, seed=None, safe=False: None,
        lambda model, steps=10, seed=None: None,
        lambda model=None, steps=10, *, seed=None: None,
    ],
)
def test_a_function_may_take_more(function):
    assert losses_of_function(function) == []


@pytest.mark.parametrize(
    ("function", "loss"),
    [
        (lambda model, steps=10: None, ": 'seed' is gone"),
        (lambda model, steps=20, *, seed=None: None, "/steps/default: was 10 and is now 20"),
        (lambda model, env=None, steps=10, *, seed=None: None, "/steps/position: was 1 and is now 2"),
        (lambda model, *, steps=10, seed=None: None, "/steps: 'position' is gone"),
        (lambda model, /, steps=10, *, seed=None: None, "/model: 'keyword' is gone"),
        (lambda model, steps=10, *, env, seed=None: None, ": 'env' must now be given"),
    ],
)
def test_a_function_may_not_break_a_call(function, loss):
    assert losses_of_function(function) == [loss]


def test_passing_arguments_on_is_the_same_as_spelling_them_out():
    class Parent:
        def __init__(self, env, gamma=0.99, *, backend="auto"):
            pass

    class PassesOn(Parent):
        def __init__(self, env, *args, agents=None, **kwargs):
            pass

    class SpellsOut:
        def __init__(self, env, gamma=0.99, *, backend="auto", agents=None):
            pass

    assert describe_call(method_parameters(PassesOn, "__init__")) == describe_call(method_parameters(SpellsOut, "__init__"))


@pytest.mark.parametrize(
    ("narrow", "wide"),
    [
        ({"type": int, "default": -1}, {"type": int, "default": [-1], "nargs": "+"}),
        ({"choices": ["a"]}, {"choices": ["a", "b"]}),
        ({"type": int}, {"type": float}),
        ({"required": True}, {}),
    ],
)
def test_a_flag_may_widen_but_not_narrow(narrow, wide):
    assert losses_of_flag(narrow, wide) == []
    assert losses_of_flag(wide, narrow) != []
