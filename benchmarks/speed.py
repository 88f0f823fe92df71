"""Whole-training steps per second beside stock SB3's: default settings, one thread.

The trainers take turns, so that they meet the same noise. A speed-up is the median over rounds of the ratio within a
round. A first turn, which compiles and warms up, is left out; ``footprint.py`` reports compiling.
"""

import argparse
import sys
from contextlib import ExitStack
from statistics import median, quantiles
from typing import Any, NamedTuple

from trainer import STOCK, Trainer
from worker import ROLLOUT


class Entrant(NamedTuple):
    """A trainer, its steps in each turn, and its arguments. Faster ones run longer, so that noise weighs alike on all."""

    name: str
    steps: int
    options: dict[str, Any] | None = None
    note: str = ""


def on_policy(*names: str) -> list[Entrant]:
    return [Entrant(name, ROLLOUT * (1 if name.startswith(("stable", "sbx", "imitation")) else 4)) for name in names]


def acktr(steps: int) -> list[Entrant]:
    """A turn is a multiple of ten updates, and so holds its share of decompositions."""
    return [Entrant("stable_baselines3.A2C", steps, {"n_steps": 20}), Entrant("sb3_ext.ACKTR", steps)]


PUBLISHED_ESTIMATOR = {
    "kernel": "mean_action",
    "n_action_samples": 100,
    "n_critic_samples": 100,
    "latent_dim": 36,
    "policy_kwargs": {"net_arch": {"pi": [436, 300], "qf": [406, 300]}},
}
# Their first turn takes them past learning_starts, after which each step has one update.
OFF_POLICY = [
    Entrant("stable_baselines3.SAC", 120),
    Entrant("sb3_ext.GAC", 480),
    Entrant("sbx.SAC", 240),
    Entrant("sb3_ext.GAC", 10, {**PUBLISHED_ESTIMATOR, "learning_starts": 5}, "with the published estimator"),
]
TEAM_OPTIONS = {
    "central_critic": True,
    "sequential_updates": True,
    "time_feature": True,
    "n_rollouts": 16,
    "frozen": ["agent_1"],
    "shared_weights": {"legs": ["agent_0", "agent_1"]},
}


def teams(*options: str) -> list[Entrant]:
    """Plain DualPPO, then with each option alone, then as HAPPO."""
    each = [{name: TEAM_OPTIONS[name]} for name in options] + [{"central_critic": True, "sequential_updates": True}]
    return [Entrant("sb3_ext.DualPPO+ours", 2 * ROLLOUT, own, " and ".join(own)) for own in ({}, *each)]


def recurrent(n_steps: int, batch_size: int) -> list[Entrant]:
    """One memory of 64 units for the actor and the critic, in each."""
    shared = {"n_steps": n_steps, "batch_size": batch_size}
    stock = {
        "policy": "MlpLstmPolicy",
        "policy_kwargs": {"lstm_hidden_size": 64, "shared_lstm": True, "enable_critic_lstm": False},
    }
    ours = (Entrant("sb3_ext.PPO", ROLLOUT, {**shared, "policy": name}, name) for name in ("MlpLstmPolicy", "MlpGruPolicy"))
    return [Entrant("sb3_contrib.RecurrentPPO", ROLLOUT // 2, shared | stock), *ours]


def at_defaults(name: str, stock_package: str, steps: int, net_arch: list[int]) -> list[Entrant]:
    """An off-policy algorithm of stock's, ours and SBX's. SBX is given ``net_arch``, which is the others' default."""
    return [
        Entrant(f"{stock_package}.{name}", steps),
        Entrant(f"sb3_ext.{name}", 2 * steps),
        Entrant(f"sb3_ext.{name}", 4 * steps, {"precision": "bf16"}, "in bf16"),
        Entrant(f"sbx.{name}", 2 * steps, {"policy_kwargs": {"net_arch": net_arch}}),
    ]


def vectorized(batch_size: int, n_epochs: int) -> list[Entrant]:
    """PPO on 1,024 envs, with rollouts of 8 steps. Torch gains most from large minibatches."""
    options = {"n_steps": 8, "batch_size": batch_size, "n_epochs": n_epochs}
    note = f"with {n_epochs} epochs of minibatches of {batch_size:,}"
    rollout = 8 * 1024
    return [Entrant(f"{STOCK}+vector", rollout, options, note), Entrant("sb3_ext.PPO+vector", 4 * rollout, options, note)]


# RLtools' defaults.
SMALL_SAC = {"policy_kwargs": {"net_arch": [64, 64]}, "batch_size": 100, "learning_rate": 1e-3}
ELU_AND_SDE = {"policy_kwargs": {"activation_fn": "ELU", "optimizer_class": "AdamW"}, "use_sde": True, "sde_sample_freq": 4}
EVERY_DQN_OPTION = dict.fromkeys(("double_q", "dueling", "prioritized_replay", "param_noise"), True)
ON_PIXELS = {"n_steps": 64, "batch_size": 256, "n_epochs": 4}
OUR_PPO = (STOCK, "sb3_ext.PPO", "sb3_ext.PPO+ours")
# An env, its numbers of copies, and the entrants, of which the first is the baseline.
GROUPS = {
    "cheetah": ("HalfCheetah-v5", (1, 8), on_policy(*OUR_PPO, "sb3_ext.DualPPO+ours", "sbx.PPO", "simulator")),
    "cartpole": ("CartPole-v1", (1, 8), on_policy(*OUR_PPO, "sbx.PPO")),
    "vector": ("CartPole-v1", (1024,), vectorized(64, 10)),  # SB3's defaults.
    "vector_256": ("CartPole-v1", (1024,), vectorized(256, 4)),
    "vector_4096": ("CartPole-v1", (1024,), vectorized(4096, 4)),
    "a2c": ("CartPole-v1", (1, 8), on_policy("stable_baselines3.A2C", "sb3_ext.A2C")),
    "acktr": ("CartPole-v1", (8,), [*acktr(16_000), Entrant("sb3_ext.ACKTR+ours", 16_000)]),
    "pong": ("PongNoFrameskip-v4", (16,), acktr(3200)),
    "speaker": ("mpe2/simple_speaker_listener_v4", (8,), teams("central_critic")),
    "mamujoco": ("mamujoco/HalfCheetah-2x3", (8,), teams(*TEAM_OPTIONS)),
    "scratch": ("sb3_ext/ScratchAssist-v0", (1,), on_policy("sb3_ext.DualPPO+ours", "simulator")),
    "memory": ("sb3_ext/CartPoleNoVel-v1", (8,), recurrent(32, 256)),
    "long_memory": ("sb3_ext/CartPoleNoVel-v1", (8,), recurrent(128, 128)),
    "pixels": (
        "PongNoFrameskip-v4",
        (8,),
        [
            Entrant(STOCK, 512, ON_PIXELS),
            *(Entrant("sb3_ext.PPO", 512, {**ON_PIXELS, "precision": p}, p) for p in ("float32", "bf16")),
        ],
    ),
    "gail": ("HalfCheetah-v5", (1, 8), on_policy("imitation.GAIL", "sb3_ext.GAIL", "sb3_ext.GAIL+ours")),
    "gail_cartpole": ("CartPole-v1", (1, 8), on_policy("imitation.GAIL", "sb3_ext.GAIL", "sb3_ext.GAIL+ours")),
    "dqn": (
        "CartPole-v1",
        (1,),
        [
            Entrant("stable_baselines3.DQN", 2000),
            *(Entrant(name, 8000) for name in ("sb3_ext.DQN", "sb3_ext.DQN+ours")),
            *(Entrant(name, 6000, EVERY_DQN_OPTION, "with every option") for name in ("sb3_ext.DQN", "sb3_ext.DQN+ours")),
        ],
    ),
    "ddpg": ("HalfCheetah-v5", (1,), [Entrant("stable_baselines3.DDPG", 120), Entrant("sb3_ext.DDPG", 200)]),
    "gac": ("HalfCheetah-v5", (1,), OFF_POLICY),
    "small_sac": (
        "Pendulum-v1",
        (1,),
        [
            Entrant("stable_baselines3.SAC", 200, SMALL_SAC),
            *(Entrant(name, 2000, SMALL_SAC) for name in ("sb3_ext.SAC", "sb3_ext.SAC+ours")),
            Entrant("sbx.SAC", 600, SMALL_SAC),
            Entrant("rltools.SAC", 2000),
        ],
    ),
    "sac": ("HalfCheetah-v5", (1,), at_defaults("SAC", "stable_baselines3", 120, [256, 256])),
    "td3": ("HalfCheetah-v5", (1,), at_defaults("TD3", "stable_baselines3", 120, [400, 300])),
    "tqc": ("HalfCheetah-v5", (1,), at_defaults("TQC", "sb3_contrib", 120, [256, 256])),
    "sde": ("Pendulum-v1", (1,), [entrant._replace(options=ELU_AND_SDE) for entrant in on_policy(*OUR_PPO)]),
}


def on_both_devices(name: str, steps: int, options: dict[str, Any], precisions: tuple[str, ...] = ()) -> list[Entrant]:
    """SB3's algorithm on the GPU, then ours on the GPU, in each of ``precisions`` there, and on one core."""
    on_gpu = {**options, "device": "cuda"}
    return [
        Entrant(f"stable_baselines3.{name}", steps, on_gpu, "on the GPU"),
        Entrant(f"sb3_ext.{name}", steps, on_gpu, "on the GPU"),
        *(Entrant(f"sb3_ext.{name}", steps, {**on_gpu, "precision": each}, f"on the GPU in {each}") for each in precisions),
        Entrant(f"sb3_ext.{name}", steps, options, "on one core"),
    ]


# These run only when they are named.
GPU_GROUPS = {
    "gpu_cheetah": ("HalfCheetah-v5", (8,), on_both_devices("PPO", ROLLOUT, {})),
    "gpu_pixels": ("PongNoFrameskip-v4", (8,), on_both_devices("PPO", 512, ON_PIXELS, ("bf16",))),
    "gpu_small_sac": ("Pendulum-v1", (1,), on_both_devices("SAC", 120, SMALL_SAC)),
    "gpu_sac": ("HalfCheetah-v5", (1,), on_both_devices("SAC", 120, {})),
    "gpu_td3": ("HalfCheetah-v5", (1,), on_both_devices("TD3", 120, {})),
}


def compare(env_id: str, n_envs: int, entrants: list[Entrant], rounds: int, pythons: dict[str, str | None]) -> None:
    """``pythons`` has the interpreter of each package that needs its own. One without is left out."""
    with ExitStack() as stack:
        trainers, steps = {}, {}
        for entrant in entrants:
            python = pythons.get(entrant.name.partition(".")[0], sys.executable)
            if python is not None:
                label = f"{entrant.name} {entrant.note}".strip()
                trainers[label] = stack.enter_context(Trainer(entrant.name, env_id, n_envs, python, entrant.options))
                steps[label] = entrant.steps
                trainers[label].train(entrant.steps)
        history = [{name: trainer.train(steps[name]) for name, trainer in trainers.items()} for _ in range(rounds)]
    names = list(trainers)
    speeds = {name: [turn[name]["steps"] / turn[name]["seconds"] for turn in history] for name in names}
    for name in names:
        low, middle, high = quantiles([own / stock for own, stock in zip(speeds[name], speeds[names[0]], strict=True)])
        env_share = median(turn[name]["env_seconds"] / turn[name]["seconds"] for turn in history)
        print(
            f"| {env_id} | {n_envs} | {name} | {median(speeds[name]):,.0f} | {middle:.3g} ({low:.3g} to {high:.3g}) "
            f"| {env_share:.0%} | {history[-1][name]['peak_mb']:.0f} |",
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--groups", nargs="+", choices=GROUPS | GPU_GROUPS, default=list(GROUPS))
    parser.add_argument("--n-envs", nargs="+", type=int, help="default: each group's own")
    parser.add_argument("--rounds", type=int, default=11)
    parser.add_argument("--sbx-python", help="a Python that has sbx-rl; without it SBX is left out")
    parser.add_argument(
        "--rltools-python", help="a Python that has rltools, mkl and mkl-include; without it RLtools is left out"
    )
    args = parser.parse_args()
    if args.rounds < 2:
        parser.error("Quartiles need at least two rounds.")
    print("`+ours` runs on sb3_ext.make_vec_env, `+vector` on the id's vector env, and the rest on SB3's env stack.\n")
    print("| Env | Envs | Trainer | Steps/s | Speed-up (quartiles) | In env.step | Peak MB |\n" + "| --- " * 7 + "|")
    for group in args.groups:
        env_id, own_n_envs, entrants = (GROUPS | GPU_GROUPS)[group]
        for n_envs in args.n_envs or own_n_envs:
            compare(env_id, n_envs, entrants, args.rounds, {"sbx": args.sbx_python, "rltools": args.rltools_python})


if __name__ == "__main__":
    main()
