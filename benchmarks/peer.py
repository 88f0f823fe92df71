"""Train another library's SAC at its defaults for some CPU seconds on one core, and leave a Monitor file."""

import argparse
import importlib
import os
import time
from pathlib import Path

import gymnasium as gym
import torch as th
from stable_baselines3.common.monitor import Monitor


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("package", choices=["stable_baselines3", "sbx"])
    parser.add_argument("env_id")
    parser.add_argument("folder", type=Path)
    parser.add_argument("--seconds", type=float, required=True)
    parser.add_argument("--seed", type=int, default=1)
    args = parser.parse_args()
    if hasattr(os, "sched_setaffinity"):  # JAX obeys no thread limit.
        os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
    th.set_num_threads(1)
    args.folder.mkdir(parents=True)
    env = Monitor(gym.make(args.env_id), str(args.folder))
    model = importlib.import_module(args.package).SAC("MlpPolicy", env, seed=args.seed, device="cpu")
    model.learn(10**9, callback=lambda *_: time.process_time() < args.seconds)


if __name__ == "__main__":
    main()
