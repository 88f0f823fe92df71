"""Kernels on several threads give the bits of one thread, and their helpers disturb nothing else."""

import math
import multiprocessing
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch as th
from stable_baselines3.common.sb2_compat.rmsprop_tf_like import RMSpropTFLike

from sb3_ext.nn.kernels import activations, threads
from sb3_ext.nn.kernels.activations import Activation
from sb3_ext.nn.kernels.layer_norm import Norm
from sb3_ext.nn.kernels.mlp import Layer, Mlp
from sb3_ext.nn.kernels.optimizers import polyak_step
from sb3_ext.nn.kernels.threads import Jobs, jobs_for, use_threads
from sb3_ext.nn.parameters import FlatParameters

WIDTHS = [1, 3, 4, 5, 16, 17, 21, 67, 130]
KINDS = [Activation(activations.TANH), Activation(activations.LEAKY_RELU), Activation(activations.GELU)]


@pytest.fixture(autouse=True)
def all_work_is_divided(monkeypatch):
    monkeypatch.setattr(threads, "WORK_PER_THREAD", 1)
    yield
    use_threads(1)


def normal(rng, *shape):
    return rng.normal(size=shape).astype(np.float32)


def random_layers(rng, is_plain):
    """Hidden layers and two sibling heads, and the number of their parameters."""
    n_in, *hidden, first_head, second_head = rng.choice(WIDTHS, size=rng.integers(4, 7)).tolist()
    layers = []
    end = 0
    for n_out in hidden:
        bias = end + n_in * n_out
        norm = None if is_plain else Norm(1e-5, bias + n_out, bias + 2 * n_out)
        layers.append(Layer(n_in, n_out, end, bias, KINDS[rng.integers(2)] if is_plain else KINDS[2], norm))
        end = bias + 3 * n_out
        n_in = n_out
    for n_out, is_sibling in ((first_head, False), (second_head, True)):
        layers.append(Layer(n_in, n_out, end, end + n_in * n_out, is_sibling=is_sibling))
        end += (n_in + 1) * n_out
    return layers, end


def every_result(seed, n_threads):
    rng = np.random.default_rng(seed)
    layers, size = random_layers(rng, is_plain=seed % 3 > 0)
    params = normal(rng, size) * np.float32(0.2)
    inputs = normal(rng, 600, layers[0].n_in)
    rows = rng.integers(600, size=rng.choice([1, 15, 16, 17, 100, 257, 590]))
    gradient = np.full_like(params, 7.0)
    mlp = Mlp(params, layers)
    use_threads(n_threads)
    unkept = mlp.forward(inputs, rows, is_kept=False)
    outputs = mlp.forward(inputs, rows)
    d_outputs = normal(rng, *outputs.shape)
    d_inputs = mlp.propagate(d_outputs, layers[0].n_in)
    mlp.backward(d_outputs, gradient)
    return [each.tobytes() for each in (unkept, outputs, d_inputs, gradient)]


@pytest.mark.parametrize("seed", range(45))
def test_an_mlp_of_any_shape_gives_the_same_bits_on_any_number_of_threads(seed):
    expected = every_result(seed, 1)
    for n_threads in (2, 3, 11):
        assert every_result(seed, n_threads) == expected


def test_networks_that_share_their_scratch_go_back_side_by_side_with_the_same_bits():
    rng = np.random.default_rng(0)
    layers = [Layer(130, 130, 0, 16900, KINDS[0]), Layer(130, 1, 17030, 17160)]
    mlps = [Mlp(normal(rng, 17161) / 10, layers) for _ in range(3)]
    inputs = normal(rng, 500, 130)
    d_outputs = normal(rng, 500, 1)
    gradients = np.zeros((2, 3, 17161), np.float32)
    for index, mlp in enumerate(mlps):
        mlp.forward(inputs)
        mlp.share_deltas(mlps[0])
        mlp.backward(d_outputs, gradients[0, index])
    use_threads(3)
    jobs = jobs_for(10**7)
    for index, mlp in enumerate(mlps):
        mlp.backward(d_outputs, gradients[1, index], jobs)
    jobs.run()
    assert gradients[1].tobytes() == gradients[0].tobytes()


def optimised(optimizer_class, seed, n_threads):
    rng = np.random.default_rng(seed)
    tensors = [th.nn.Parameter(th.from_numpy(normal(rng, size))) for size in rng.choice([1, 17, 255, 700, 5003], size=4)]
    optimizer = optimizer_class(tensors, lr=0.01, weight_decay=0.1)
    tensors[1].grad = th.ones_like(tensors[1])
    optimizer.step()  # This tensor's counter is now ahead of the others.
    parameters = FlatParameters(optimizer)
    target = parameters.mirror(tensors, [th.zeros_like(each) for each in tensors])
    use_threads(n_threads)
    for _ in range(3):
        parameters.gradient[:] = normal(rng, len(parameters.gradient))
        parameters.clip_gradient(0.5)
        parameters.apply_gradient()
        target.follow(parameters, 0.1)
    state = [np.asarray(value).tobytes() for each in optimizer.state.values() for value in each.values()]
    return parameters.weights.tobytes(), target.weights.tobytes(), state


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("optimizer_class", [th.optim.Adam, th.optim.AdamW, th.optim.RMSprop, RMSpropTFLike])
def test_optimisers_and_targets_give_the_same_bits_on_any_number_of_threads(optimizer_class, seed):
    expected = optimised(optimizer_class, seed, 1)
    for n_threads in (2, 3, 11):
        assert optimised(optimizer_class, seed, n_threads) == expected


def halve(values, n_threads):
    jobs = Jobs(n_threads, 10**8)
    jobs.add(polyak_step, (values, np.zeros_like(values), 0.5))
    jobs.run()


def test_each_task_runs_exactly_once_while_the_number_of_threads_changes():
    values = np.empty(256 * 100, np.float32)
    for n_threads in np.random.default_rng(0).integers(2, 12, size=3000).tolist():
        values.fill(2.0)
        halve(values, n_threads)
        assert values.min() == values.max() == 1.0


def test_helpers_flush_denormal_numbers_exactly_when_the_caller_does():
    tiny = np.full(2_000_000, 2.0**-126, np.float32)
    halve(tiny.copy(), 2)
    for flushes in (True, False):
        copies = [tiny.copy() for _ in range(5)]
        is_supported = th.set_flush_denormal(flushes)
        try:
            for values in copies:
                halve(values, 2)
        finally:
            th.set_flush_denormal(False)
        expected = 0.0 if flushes and is_supported else math.ldexp(1, -127)
        assert all((values == expected).all() for values in copies)


def test_python_threads_may_call_kernels_at_once():
    expected = [every_result(seed, 1) for seed in range(12)]
    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(every_result, range(12), [3] * 12)) == expected


def helpers():
    return [each for each in threading.enumerate() if each.name == "sb3_ext kernels"]


@pytest.mark.skipif(sys.platform != "linux", reason="It reads /proc.")
def test_helpers_fall_asleep_when_work_ends():
    def states():
        return {Path(f"/proc/self/task/{each.native_id}/stat").read_text().rpartition(") ")[2][0] for each in helpers()}

    halve(np.ones(100_000, np.float32), 4)
    deadline = time.monotonic() + 60
    while states() != {"S"} and time.monotonic() < deadline:
        time.sleep(0.005)
    assert states() == {"S"}


def in_a_fork(connection):
    connection.send((every_result(1, 3), len(helpers())))


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_process_starts_helpers_of_its_own_which_do_not_keep_it_alive():
    expected = every_result(1, 11)
    ours, theirs = multiprocessing.Pipe()
    child = multiprocessing.get_context("fork").Process(target=in_a_fork, args=(theirs,), daemon=True)
    child.start()
    child.join(60)
    assert child.exitcode == 0
    assert ours.recv() == (expected, 2)


def test_small_work_stays_on_the_calling_thread(monkeypatch):
    monkeypatch.undo()
    use_threads(8)
    assert jobs_for(64 * 64 * 64) is None
    assert jobs_for(256 * 256 * 256) is not None
    use_threads(1)
    assert jobs_for(256 * 256 * 256) is None
