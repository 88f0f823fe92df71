import csv
import errno
import multiprocessing
import os
import signal
import sys

import numpy as np
import torch as th
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.logger import KVWriter, Logger


def weights(model_or_policy):
    return getattr(model_or_policy, "policy", model_or_policy).parameters_to_vector()


def assert_same(first, second):
    """Nested data, equal bit for bit."""
    if isinstance(first, dict):
        assert first.keys() == second.keys()
        for key in first:
            assert_same(first[key], second[key])
    elif isinstance(first, (list, tuple)):
        for pair in zip(first, second, strict=True):
            assert_same(*pair)
    else:
        np.testing.assert_array_equal(first, second)


def collect(model, callback=None):
    """Fill the model's buffers without training."""
    _, callback = model._setup_learn(model.n_steps * model.n_envs, callback)
    callback.on_training_start({}, {})
    model.collect_rollouts(model.env, callback, model.rollout_buffer, model.n_steps)
    return model.rollout_buffer


def value_of(policy, obs):
    with th.no_grad():
        return policy.predict_values(policy.obs_to_tensor(obs)[0]).item()


class Rows(KVWriter):
    """Keeps every row that a model logs."""

    def __init__(self, model):
        self.rows = []
        model.set_logger(Logger(None, [self]))

    def write(self, key_values, key_excluded, step=0):
        self.rows.append(dict(key_values))

    def close(self):
        pass


class OnStep(BaseCallback):
    """A callback of a type that the package cannot know."""

    def __init__(self, function=lambda callback: None):
        super().__init__()
        self.function = function

    def _on_step(self):
        return self.function(self) is not False


class KillRankOnce(BaseCallback):
    """Kills rank 1 in the middle of torchrun's first attempt."""

    def _on_step(self):
        if (os.environ["RANK"], os.environ["TORCHELASTIC_RESTART_COUNT"], self.n_calls) == ("1", "0", 170):
            signal.raise_signal(signal.SIGKILL)
        return True


def disk_is_full(*_):
    raise OSError(errno.ENOSPC, "No space left on device")


def log_rows(path):
    """The rows of a Monitor or progress file, without what depends on the clock."""
    lines = [line for line in path.read_text().splitlines() if not line.startswith("#")]
    clocks = ("t", "time/fps", "time/time_elapsed", "time/decomposition_seconds")
    return [{key: value for key, value in row.items() if key not in clocks} for row in csv.DictReader(lines)]


def start_command(*arguments):
    """`sb3-ext` in a new process, without the seconds of importing torch."""
    process = multiprocessing.get_context("forkserver").Process(target=_run_command, args=([*map(str, arguments)],))
    process.start()
    return process


def _run_command(arguments):
    from sb3_ext.cli import main

    sys.exit(main(arguments))


def assignments(values):
    """As the command line takes them."""
    return " ".join(f"{key}:{value}" for key, value in values.items())
