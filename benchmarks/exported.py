"""One step of an exported policy beside stock SB3's predict, on one thread. The two take turns."""

import argparse
import timeit
from pathlib import Path
from statistics import median, quantiles
from tempfile import TemporaryDirectory

import onnxruntime
import stable_baselines3 as sb3
import torch as th

from sb3_ext import export, make_vec_env

N_CALLS = 300
MODELS = {
    "PPO, 64-64": (sb3.PPO, {}),
    "SAC, 96-96-96": (sb3.SAC, {"policy_kwargs": {"net_arch": [96, 96, 96]}, "buffer_size": 1}),
    "SAC, 256-256": (sb3.SAC, {"buffer_size": 1}),
}


def table_row(name: str, path: Path, n_rounds: int) -> str:
    algorithm, settings = MODELS[name]
    env = make_vec_env("HalfCheetah-v5", normalize=True)
    model = algorithm("MlpPolicy", env, seed=0, device="cpu", **settings)
    export(model, path)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(path, options)
    obs = env.reset()
    raw_obs = env.get_original_obs()
    # SB3 gets observations that are normalised already, and the exported policy does that too.
    steps = (lambda: model.predict(obs, deterministic=True), lambda: session.run(None, {"obs": raw_obs}))
    rounds = [[timeit.timeit(step, number=N_CALLS) / N_CALLS * 1e6 for step in steps] for _ in range(n_rounds)]
    low, middle, high = quantiles([stock / exported for stock, exported in rounds])
    stock, exported = (median(times) for times in zip(*rounds, strict=True))
    speed_up = f"{middle:.1f} ({low:.1f} to {high:.1f})"
    return f"| {name} | {stock:.0f} | {exported:.0f} | {speed_up} | {path.stat().st_size / 1000:.0f} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=15)
    args = parser.parse_args()
    th.set_num_threads(1)
    print("| Actor on HalfCheetah | SB3's µs | Exported µs | Speed-up (quartiles) | kB |\n| --- | --- | --- | --- | --- |")
    with TemporaryDirectory() as folder:
        for name in MODELS:
            print(table_row(name, Path(folder, "policy.onnx"), args.rounds), flush=True)


if __name__ == "__main__":
    main()
