"""Where a step of PPO on Pong goes: the env, acting, and NatureCNN's gradient. The parts take turns, on one thread."""

import argparse
import time
from collections.abc import Callable
from statistics import median

import numpy as np
import torch as th
from stable_baselines3.common.atari_wrappers import AtariWrapper
from stable_baselines3.common.vec_env import VecFrameStack

from sb3_ext import PPO, make_vec_env
from sb3_ext.envs import GymnasiumVecEnv
from sb3_ext.nn.frame_stacks import channels_last_in

N_ENVS = 8
N_STEPS = 32
N_FRAMES = N_ENVS * N_STEPS


def repeated(function: Callable[[], object]) -> Callable[[], object]:
    return lambda: [function() for _ in range(N_STEPS)]


def parts() -> dict[str, Callable[[], object]]:
    """Each handles ``N_FRAMES`` observations."""
    wrapped = VecFrameStack(make_vec_env("PongNoFrameskip-v4", N_ENVS, wrapper_class=AtariWrapper), 4)
    vector = make_vec_env("ALE/Pong-v5", N_ENVS, vec_env_cls=GymnasiumVecEnv, env_kwargs={"num_threads": 1})
    policy = PPO("CnnPolicy", wrapped, n_steps=N_STEPS, device="cpu").policy
    wrapped.reset()
    vector.reset()
    frames = th.randint(256, (N_FRAMES, *policy.observation_space.shape), dtype=th.uint8)

    def stock_gradient() -> None:
        policy.predict_values(frames).sum().backward()

    def own_gradient() -> None:
        with channels_last_in(policy):
            stock_gradient()

    return {
        "The env, with SB3's wrappers": repeated(lambda: wrapped.step(np.random.randint(6, size=N_ENVS))),
        "ALE's vector env": repeated(lambda: vector.step(np.random.randint(6, size=N_ENVS))),
        "Acting": repeated(th.no_grad()(lambda: policy(frames[:N_ENVS]))),
        "One epoch's gradient, in SB3": stock_gradient,
        "The same in ours": own_gradient,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=9)
    args = parser.parse_args()
    th.set_num_threads(1)
    timed = parts()
    seconds: dict[str, list[float]] = {name: [] for name in timed}
    for _ in range(args.rounds):
        for name, part in timed.items():
            start = time.process_time()
            part()
            seconds[name].append(time.process_time() - start)
    print("| Part | ms for each step |\n| --- | --- |")
    for name, own in seconds.items():
        print(f"| {name} | {1000 * median(own) / N_FRAMES:.2f} |")


if __name__ == "__main__":
    main()
