"""Whole training with masks, many agents and pools, each beside its baseline. The two take turns on one core."""

import argparse
from statistics import median, quantiles
from typing import NamedTuple

from trainer import Trainer

GROUP = {"n_steps": 64, "batch_size": 1024}
CENTRAL = {**GROUP, "central_critic": True}


class Side(NamedTuple):
    """A function of ``game_trainers.py`` with its options. SuperSuit counts each agent's step, so it may take more."""

    trainer: str
    options: dict
    steps_per_env_step: int = 1


class Pair(NamedTuple):
    """Two trainers that each take one rollout of ``steps`` in a turn."""

    n_envs: int
    steps: int
    ours: Side
    baseline: Side


def against_ten_agents(n_agents: int) -> Pair:
    return Pair(8, 512, Side("shared", {**CENTRAL, "n_agents": n_agents}), Side("shared", {**CENTRAL, "n_agents": 10}))


def against_supersuit(**settings: int) -> Pair:
    options = {**settings, "n_agents": 50}
    return Pair(4, 256, Side("shared", options), Side("supersuit", options, 50))


def pool_of_sixteen(n_envs: int) -> Pair:
    return Pair(n_envs, 2048, Side("with_partners", {"n_partners": 16}), Side("with_partners", {"n_partners": 1}))


PAIRS = {
    "masks, over MaskablePPO": Pair(8, 2048, Side("masked", {}), Side("maskable", {})),
    "50 agents, batches of 64, over SuperSuit": against_supersuit(n_steps=64),
    "50 agents, batches of 1,024, over SuperSuit": against_supersuit(**GROUP),
    "central critic, 20 agents over 10": against_ten_agents(20),
    "central critic, 50 agents over 10": against_ten_agents(50),
    "pool of 16 over one partner, 8 envs": pool_of_sixteen(8),
    "pool of 16 over one partner, 64 envs": pool_of_sixteen(64),
}


def row(name: str, pair: Pair, rounds: int) -> str:
    sides = pair.ours, pair.baseline
    ours, baseline = (Trainer(f"games.{side.trainer}", "", pair.n_envs, options=side.options) for side in sides)
    with ours, baseline:
        turns = [
            [
                trainer.train(pair.steps * side.steps_per_env_step)
                for trainer, side in zip((ours, baseline), sides, strict=True)
            ]
            for _ in range(rounds + 1)
        ][1:]  # The first turn compiles and warms up.
    low, middle, high = quantiles(other["cpu_seconds"] / own["cpu_seconds"] for own, other in turns)
    speed = median(pair.steps / own["cpu_seconds"] for own, _ in turns)
    megabytes = " and ".join(f"{result['peak_mb']:.0f}" for result in turns[-1])
    return f"| {name} | {speed:,.0f} | {middle:.2f} ({low:.2f} to {high:.2f}) | {megabytes} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--only", default="", help="the rows whose names hold this")
    args = parser.parse_args()
    print("| Case | Env steps/s | Speed over the baseline (quartiles) | Peak MB of both |")
    print("| --- " * 4 + "|")
    for name, pair in PAIRS.items():
        if args.only in name:
            print(row(name, pair, args.rounds), flush=True)


if __name__ == "__main__":
    main()
