"""Whole-training steps per second beside stock SB3's: default settings, one thread, 2,048 steps a rollout.

The trainers take turns, so that they meet the same noise. A speed-up is the median over rounds of the ratio within a
round. The first rollout, which compiles, is left out; ``footprint.py`` reports it.
"""

import argparse
import sys
from contextlib import ExitStack
from statistics import median, quantiles

from trainer import STOCK, Trainer
from worker import ROLLOUT

# The first trainer of each group is its baseline.
GROUPS = {
    "cheetah": ("HalfCheetah-v5", [STOCK, "sb3_ext.PPO", "sb3_ext.PPO+ours", "sb3_ext.DualPPO+ours", "sbx.PPO", "simulator"]),
    "cartpole": ("CartPole-v1", [STOCK, "sb3_ext.PPO", "sb3_ext.PPO+ours", "sbx.PPO"]),
    "a2c": ("CartPole-v1", ["stable_baselines3.A2C", "sb3_ext.A2C"]),
}


def compare(env_id: str, names: list[str], n_envs: int, rounds: int, sbx_python: str | None) -> None:
    names = [name for name in names if sbx_python or not name.startswith("sbx")]
    with ExitStack() as stack:
        trainers = {}
        for name in names:
            python = sbx_python if name.startswith("sbx") else sys.executable
            trainers[name] = stack.enter_context(Trainer(name, env_id, n_envs, python))
            trainers[name].train(ROLLOUT)
        # Faster trainers run more rollouts, so that a burst of noise weighs alike on all.
        steps = {name: ROLLOUT * (1 if name.startswith(("stable", "sbx")) else 4) for name in names}
        history = [{name: trainer.train(steps[name]) for name, trainer in trainers.items()} for _ in range(rounds)]
    speeds = {name: [turn[name]["steps"] / turn[name]["seconds"] for turn in history] for name in names}
    for name in names:
        low, middle, high = quantiles([own / stock for own, stock in zip(speeds[name], speeds[names[0]], strict=True)])
        env_share = median(turn[name]["env_seconds"] / turn[name]["seconds"] for turn in history)
        print(
            f"| {env_id} | {n_envs} | {name} | {median(speeds[name]):,.0f} | {middle:.1f} ({low:.1f} to {high:.1f}) "
            f"| {env_share:.0%} | {history[-1][name]['peak_mb']:.0f} |",
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--groups", nargs="+", choices=GROUPS, default=list(GROUPS))
    parser.add_argument("--n-envs", nargs="+", type=int, default=[1, 8])
    parser.add_argument("--rounds", type=int, default=11)
    parser.add_argument("--sbx-python", help="a Python that has sbx-rl; without it SBX is left out")
    args = parser.parse_args()
    print("`+ours` runs on sb3_ext.make_vec_env, and the rest on SB3's env stack.\n")
    print("| Env | Envs | Trainer | Steps/s | Speed-up (quartiles) | In env.step | Peak MB |\n" + "| --- " * 7 + "|")
    for group in args.groups:
        for n_envs in args.n_envs:
            compare(*GROUPS[group], n_envs, args.rounds, args.sbx_python)


if __name__ == "__main__":
    main()
