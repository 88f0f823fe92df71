"""Compile time, start-up time and peak memory beside stock SB3's, on HalfCheetah with 8 envs."""

import time
from statistics import median
from tempfile import TemporaryDirectory

from trainer import STOCK, Trainer
from worker import ROLLOUT

OURS = "sb3_ext.DualPPO+ours"
SHORT_RUN = 10 * ROLLOUT


def start_up(name: str, **environment: str) -> tuple[float, float]:
    """The seconds from a new process to the end of its first update, less a later update's; and the peak memory."""
    start = time.perf_counter()
    with Trainer(name, "HalfCheetah-v5", 8, **environment) as trainer:
        trainer.train(ROLLOUT)
        seconds = time.perf_counter() - start
        second = trainer.train(ROLLOUT)
    return seconds - second["seconds"], second["peak_mb"]


def main() -> None:
    with TemporaryDirectory() as cache:
        cold_seconds, cold_mb = start_up(OURS, NUMBA_CACHE_DIR=cache)
        pairs = [(start_up(STOCK)[0], start_up(OURS, NUMBA_CACHE_DIR=cache)[0]) for _ in range(7)]
        stock_seconds, warm_seconds = (median(column) for column in zip(*pairs, strict=True))
        added = median(ours - stock for stock, ours in pairs)
        print(f"Start-up: stock {stock_seconds:.1f} s, ours {warm_seconds:.1f} s with a warm cache ({added:+.1f} s in pairs)")
        print(f"Compiling, once: {cold_seconds - warm_seconds:.1f} s")
        with Trainer(STOCK, "HalfCheetah-v5", 8) as stock, Trainer(OURS, "HalfCheetah-v5", 8, NUMBA_CACHE_DIR=cache) as ours:
            stock_mb, short_mb = stock.train(SHORT_RUN)["peak_mb"], ours.train(SHORT_RUN)["peak_mb"]
            long_mb = ours.train(9 * SHORT_RUN)["peak_mb"]
    print(
        f"Peak memory after {SHORT_RUN:,} steps: stock {stock_mb:.0f} MB, ours {short_mb:.0f} MB ({short_mb / stock_mb:.2f}x)"
    )
    print(
        f"Ours after {10 * SHORT_RUN:,} steps: {long_mb:.0f} MB. While compiling: {cold_mb:.0f} MB ({cold_mb / stock_mb:.2f}x)"
    )


if __name__ == "__main__":
    main()
