"""Starting and questioning ``worker.py``."""

import json
import os
import subprocess
import sys
from pathlib import Path
from typing import Self

STOCK = "stable_baselines3.PPO"
ONE_THREAD = dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"), "1")


class Trainer:
    """A model in its own process, which sleeps between requests."""

    def __init__(
        self,
        name: str,
        env_id: str,
        n_envs: int,
        python: str = sys.executable,
        options: dict | None = None,
        **environment: str,
    ) -> None:
        if name.startswith("rltools."):  # Pip puts MKL into the environment's lib. Without it RLtools is ten times slower.
            libraries = Path(python).absolute().parents[1] / "lib"
            environment |= {"LD_LIBRARY_PATH": str(libraries), "RL_TOOLS_FORCE_MKL": "1"}
        self._process = subprocess.Popen(
            [python, str(Path(__file__).with_name("worker.py")), name, env_id, str(n_envs), json.dumps(options or {})],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            env={**os.environ, **ONE_THREAD, "TQDM_DISABLE": "1", **environment},
        )

    def train(self, steps: int) -> dict[str, float]:
        """Train further, and return the ``result``."""
        self.start(steps)
        return self.result()

    def start(self, steps: int) -> None:
        print(steps, file=self._process.stdin, flush=True)

    def result(self) -> dict[str, float]:
        """Wait for the steps, the seconds, the CPU seconds, the seconds in ``env.step`` and the peak memory."""
        return json.loads(self._process.stdout.readline())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._process.communicate()
