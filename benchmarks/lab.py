"""What the learning benchmarks share."""

from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import gymnasium as gym
from runs import Run, run

from sb3_ext.cli.tables import brief


class Lab:
    """Starts runs in the background, and reports them."""

    def __init__(self, root: Path, pool: ThreadPoolExecutor, pictures: Path) -> None:
        self.root, self._submit, self.pictures = root, partial(pool.submit, run, root), pictures

    def start(
        self, algo: str, env_id: str, *options: object, seeds: tuple[int, ...] = (1, 2, 3), n_episodes: int = 20
    ) -> list[Future[Run]]:
        return [self._submit(algo, env_id, seed, *options, n_episodes=n_episodes) for seed in seeds]

    @staticmethod
    def report(started: dict[tuple[str, str], list[Future[Run]]]) -> dict[str, dict[str, list[Run]]]:
        """Print a row for each env and label, and return their runs."""
        print("\n| Env | Trainer | Steps | Median score | Each seed | Minutes |\n" + "| --- " * 6 + "|")
        results: dict[str, dict[str, list[Run]]] = {}
        for (env_id, label), futures in started.items():
            results.setdefault(env_id, {})[label] = runs = [future.result() for future in futures]
            scores, minutes = [each.score for each in runs], median(each.curve.seconds[-1] for each in runs) / 60
            each_seed = "; ".join(map(brief, scores))
            print(
                f"| {env_id} | {label} | {runs[0].steps:,} | {brief(median(scores))} | {each_seed} | {minutes:.1f} |",
                flush=True,
            )
        return results


def random_episodes(env_id: str, n_episodes: int) -> Iterator[tuple[float, dict[str, Any]]]:
    """The return and the last ``info`` of each episode of random actions."""
    env = gym.wrappers.RecordEpisodeStatistics(gym.make(env_id))
    env.action_space.seed(1)
    for seed in range(n_episodes):
        env.reset(seed=seed)
        while not any((step := env.step(env.action_space.sample()))[2:4]):
            pass
        yield float(step[4]["episode"]["r"]), step[4]
