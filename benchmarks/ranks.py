"""What more ranks give on this machine, and what a message between them takes. All of it stays on loopback.

Each job is one `torchrun`. Jobs take turns, and a speed-up is the median over rounds of the ratio within a round. Ranks that
train apart exchange nothing, so their speed is all that the machine's cores allow.
"""

import argparse
import json
import os
import resource
import socket
import subprocess
import sys
import time
from collections.abc import Callable
from statistics import median
from typing import Any

import gymnasium as gym
from trainer import ONE_THREAD

WAIT_SECONDS = 0.04
# The env, the steps of one rank in a turn, and PPO's arguments. Each rank has 8 envs.
DATA_PARALLEL: dict[str, tuple[str, int, dict[str, Any]]] = {
    "simulator": ("FetchPickAndPlace-v4", 4096, {"policy": "MultiInputPolicy", "n_steps": 256, "batch_size": 256}),
    "cnn": ("PongNoFrameskip-v4", 1024, {"policy": "CnnPolicy", "n_steps": 64, "batch_size": 256, "n_epochs": 4}),
    "mlp": ("CartPole-v1", 16_384, {"policy": "MlpPolicy", "n_steps": 256}),
}
MESSAGE_FLOATS = (10, 10_000, 100_000, 1_700_000)
N_MESSAGES = 1000


class Waiting(gym.Wrapper):
    """Stands for a slow simulator on a core of its own."""

    def step(self, action: Any) -> Any:
        time.sleep(WAIT_SECONDS)
        return self.env.step(action)


def steps_per_second(model: Any, steps: int, warm_up: int) -> dict[str, float]:
    model.learn(warm_up)
    start, before = time.perf_counter(), model.num_timesteps
    model.learn(steps, reset_num_timesteps=False)
    speed = (model.num_timesteps - before) / (time.perf_counter() - start)
    return {"speed": speed, "peak_mb": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024}


def data_parallel(case: str, is_apart: bool) -> dict[str, float]:
    from worker import build_env

    from sb3_ext import PPO
    from sb3_ext.distributed.ranks import joined_ranks

    (env_id, steps, kwargs), size = DATA_PARALLEL[case], int(os.environ["WORLD_SIZE"])
    model = PPO(env=build_env(env_id, 8, case != "cnn", False), seed=0, device="cpu", distributed=not is_apart, **kwargs)
    if not is_apart:
        return steps_per_second(model, steps * size, warm_up=1)
    ranks: Any = joined_ranks()
    model.learn(1)
    ranks.gather("ready")
    results = ranks.gather(steps_per_second(model, steps, warm_up=0))
    return {**results[0], "speed": sum(each["speed"] for each in results)}


def observers() -> dict[str, float]:
    from sb3_ext import GAC, make_vec_env
    from sb3_ext.envs import RemoteVecEnv, serve_envs

    serve_envs()
    n_envs = int(os.environ["WORLD_SIZE"]) - 1
    env = make_vec_env("Pendulum-v1", n_envs, wrapper_class=Waiting, vec_env_cls=RemoteVecEnv)
    return steps_per_second(GAC("MlpPolicy", env, learning_starts=10, seed=0), 150 * n_envs, warm_up=20 * n_envs)


def messages() -> dict[str, float]:
    import torch as th

    from sb3_ext.distributed.ranks import joined_ranks

    ranks: Any = joined_ranks()

    def milliseconds(call: Callable[[], object]) -> float:
        """The mean, since a run pays for the few slow messages too."""
        call()
        start = time.perf_counter()
        for _ in range(N_MESSAGES):
            call()
        return 1000 * (time.perf_counter() - start) / N_MESSAGES

    sums = {f"A sum of {n:,} floats": milliseconds(lambda t=th.zeros(n): ranks.all_reduce(t)) for n in MESSAGE_FLOATS}  # noqa: B008
    return {**sums, "A small report from each rank to all": milliseconds(lambda: ranks.gather([0.0] * 100))}


def launch(job: str, size: int, *flags: str) -> dict[str, float]:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    options = f"--nproc-per-node {size} --master-addr 127.0.0.1 --local-addr 127.0.0.1 --master-port {port}"
    command = [sys.executable, "-m", "torch.distributed.run", *options.split(), __file__, "--rank-of", job, *flags]
    variables = {**os.environ, **ONE_THREAD, "GLOO_SOCKET_IFNAME": "lo"}
    return json.loads(subprocess.run(command, env=variables, stdout=subprocess.PIPE, check=True).stdout.splitlines()[-1])


def compare(job: str, n_ranks: int, n_rounds: int) -> None:
    forms = {"1 rank": (1,), f"{n_ranks} ranks": (n_ranks,), f"{n_ranks} ranks, apart": (n_ranks, "--apart")}
    if job == "observers":
        forms = {"1 observer": (2,), "4 observers": (5,)}
    rounds = [[launch(job, *arguments) for arguments in forms.values()] for _ in range(n_rounds)]
    for index, name in enumerate(forms):
        ratios = sorted(each[index]["speed"] / each[0]["speed"] for each in rounds)
        speed, memory = median(each[index]["speed"] for each in rounds), rounds[-1][index]["peak_mb"]
        speed_up = f"{median(ratios):.2f} ({ratios[0]:.2f} to {ratios[-1]:.2f})"
        print(f"| {job} | {name} | {speed:,.0f} | {speed_up} | {memory:.0f} |", flush=True)


def main() -> None:
    jobs = [*DATA_PARALLEL, "observers", "messages"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", nargs="+", choices=jobs, default=jobs)
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--rank-of", help=argparse.SUPPRESS)
    parser.add_argument("--apart", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if job := args.rank_of:
        result = data_parallel(job, args.apart) if job in DATA_PARALLEL else observers() if job == "observers" else messages()
        if os.environ["RANK"] == "0":
            print(json.dumps(result))
        return
    print("| Job | Ranks | Steps/s | Speed-up (range) | Peak MB of rank 0 |\n" + "| --- " * 5 + "|")
    for job in (job for job in args.jobs if job != "messages"):
        compare(job, args.ranks, args.rounds)
    if "messages" in args.jobs:
        print("\n| Between two ranks | Milliseconds |\n| --- | --- |")
        for name, value in launch("messages", 2).items():
            print(f"| {name} | {value:.2f} |")


if __name__ == "__main__":
    main()
