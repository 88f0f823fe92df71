"""What prioritized replay costs as its buffer grows: a draw of 32 CartPole transitions, and the update of their priorities."""

import time
from statistics import median

import gymnasium as gym
import numpy as np

from sb3_ext import PrioritizedReplayBuffer
from sb3_ext.training.off_policy.replay import sample_arrays

N_ENVS, N_DRAWS, N_ROUNDS = 100, 2000, 9


def full_buffer(size: int) -> PrioritizedReplayBuffer:
    env, rng = gym.make("CartPole-v1"), np.random.default_rng(0)
    buffer = PrioritizedReplayBuffer(size, env.observation_space, env.action_space, "cpu", N_ENVS)
    while not buffer.full:
        buffer.add(*rng.random((2, N_ENVS, 4)), np.ones(N_ENVS), np.ones(N_ENVS), np.zeros(N_ENVS), [{}] * N_ENVS)
    buffer.update_priorities(np.arange(size), rng.exponential(size=size))
    return buffer


def seconds_for_one(buffer: PrioritizedReplayBuffer) -> float:
    errors, start = np.random.exponential(size=(N_DRAWS, 32)), time.perf_counter()
    for row in errors:
        buffer.update_priorities(sample_arrays(buffer, 32, None, 0.99).indices, row)
    return (time.perf_counter() - start) / N_DRAWS


def main() -> None:
    buffers = [full_buffer(size) for size in (100_000, 1_000_000)]
    rounds = [[seconds_for_one(buffer) for buffer in buffers] for _ in range(N_ROUNDS)]
    print("| Transitions | Microseconds | Ratio | MB of the trees |\n" + "| --- " * 4 + "|")
    for index, buffer in enumerate(buffers):
        own, ratio = median(each[index] for each in rounds), median(each[index] / each[0] for each in rounds)
        megabytes = (buffer._sums.nbytes + buffer._mins.nbytes) / 1e6
        print(f"| {buffer.dones.size:,} | {own * 1e6:.0f} | {ratio:.2f} | {megabytes:.1f} |")


if __name__ == "__main__":
    main()
