"""Learning results, through the command line and the shipped configs, on seeds that they were not tuned on."""

import argparse
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from pathlib import Path
from statistics import fmean, median
from tempfile import TemporaryDirectory

from curves import Panel, draw
from from_demonstrations import gail_beside_cloning
from lab import Lab, random_episodes

CHEETAH = "HalfCheetah-v5"
SWINGUP, RUNNING = "dm_control/cartpole-swingup-v0", "dm_control/cheetah-run-v0"
N_POINTS = 5


def dual_ppo(env_id: str, lab: Lab) -> None:
    lab.report({(env_id, "DualPPO"): lab.start("dual_ppo", env_id)})


def ppo_beside_stock(env_id: str, steps: int, lab: Lab) -> None:
    """The median and the range over five seeds, of the training return in each fifth of the run and of the final score."""
    window = steps // N_POINTS
    print(f"\n| {env_id} | " + " | ".join(f"to {window * (point + 1):,}" for point in range(N_POINTS)) + " | Score |")
    print("| --- " * (N_POINTS + 2) + "|")
    for label, options in (("stock", ["--stock"]), ("ours", [])):
        curves = []
        for result in map(Future.result, lab.start("ppo", env_id, "-n", steps, *options, seeds=(1, 2, 3, 4, 5))):
            fifths = [result.curve.values[(result.curve.steps - 1) // window == point] for point in range(N_POINTS)]
            curves.append([*map(fmean, fifths), result.score])
        cells = (f"{median(seeds):.0f} ({min(seeds):.0f} to {max(seeds):.0f})" for seeds in zip(*curves, strict=True))
        print(f"| {label} | {' | '.join(cells)} |", flush=True)


def acktr_beside_a2c(lab: Lab) -> None:
    n_episodes, started = {"CartPole-v1": 20, "Pendulum-v1": 100, CHEETAH: 20, "Hopper-v5": 20}, {}
    for env_id, n in n_episodes.items():
        started[env_id, "ACKTR"] = lab.start("acktr", env_id, n_episodes=n)
        seeds = (1, 2, 3) if env_id in ("CartPole-v1", CHEETAH) else (1,)  # The slower baselines get one.
        started[env_id, "A2C"] = lab.start("a2c", env_id, seeds=seeds, n_episodes=n)
    results = lab.report({**started, ("Acrobot-v1", "ACKTR"): lab.start("acktr", "Acrobot-v1", seeds=(4, 5, 6))})
    draw([Panel(env_id, results[env_id]) for env_id in n_episodes], lab.pictures / "acktr.png")


def gac_beside_sac(lab: Lab) -> None:
    started = {
        (CHEETAH, "SB3's SAC"): lab.start("sac", CHEETAH, seeds=(1,)),
        (CHEETAH, "GAC"): lab.start("gac", CHEETAH),
        ("Pendulum-v1", "GAC"): lab.start("gac", "Pendulum-v1", n_episodes=100),
    }
    runs = dict(reversed(lab.report(started)[CHEETAH].items()))
    draw([Panel(CHEETAH, runs, axis) for axis in ("step", "seconds")], lab.pictures / "gac.png")


def gac_kernels(lab: Lab) -> None:
    """Each kernel with its default band. This chose the default kernel, and so it runs on a tuning seed."""
    own_band = ("alpha_min:None", "alpha_max:None")
    started = {
        (env_id, kernel): lab.start("gac", env_id, "-n", steps, "-params", f"kernel:{kernel}", *own_band, seeds=(100,))
        for env_id, steps in {"Pendulum-v1": 6000, CHEETAH: 30_000}.items()
        for kernel in ("energy", "gaussian", "mean_action")
    }
    lab.report(started)


def gac_on_muscles(lab: Lab) -> None:
    """Needs the extras `myo` and `l2m`."""
    from sb3_ext import GAC, evaluate

    class RandomPolicy(GAC):
        def predict(self, observation, *_, **__):
            return [self.action_space.sample() for _ in observation], None

    early = "-params", "learning_starts:500", "random_steps:500"
    budgets = {"myoLegWalk-v0": (("-n", 200_000), 20), "L2M2019-v0": (("-n", 2000, *early), 5)}  # Options, and episodes.
    lab.report({(env, "GAC"): lab.start("gac", env, *how, seeds=(1,), n_episodes=n) for env, (how, n) in budgets.items()})
    for env_id, (_, n) in budgets.items():
        score = evaluate(RandomPolicy("MlpPolicy", env_id, buffer_size=1), env_id, n_episodes=n, seed=1).mean_reward
        print(f"| {env_id} | Random actions | | {score:,.0f} | | |")


def options_on_fetch(lab: Lab) -> None:
    start, rotated = partial(lab.start, "option_a3c", seeds=(4, 5, 6), n_episodes=200), "FetchPickAndPlaceRotated-v0"
    started = {
        "Stock": start("FetchPickAndPlace-v4"),
        "Stock, sparse reward": start("FetchPickAndPlace-v4", "-params", "controller_reward:sparse"),
        "Rotated block": start(rotated),
        "Rotated block, yaw control off": start(rotated, "-params", "env_kwargs:dict(yaw_control=False)", seeds=(4,)),
    }
    print("\n| Task | Episodes | Success of each seed | Longest run, in minutes |\n" + "| --- " * 4 + "|")
    for label, futures in started.items():
        runs = [future.result() for future in futures]
        successes, seconds = "; ".join(f"{each.success_rate:.1%}" for each in runs), max(r.curve.seconds[-1] for r in runs)
        print(f"| {label} | {len(runs[0].curve.values)} | {successes} | {seconds / 60:.1f} |", flush=True)


def random_success(env_id: str, n_episodes: int) -> float:
    return fmean(info["is_success"] for _, info in random_episodes(env_id, n_episodes))


def scratch_assist(lab: Lab) -> None:
    forms = {"": ("dual_ppo", (1, 2, 3)), "Static": ("ppo", (1, 2, 3)), "TwoRobots": ("dual_ppo", (1,))}
    started = {
        (env_id := f"sb3_ext/ScratchAssist{form}-v0"): lab.start(algo, env_id, seeds=seeds, n_episodes=100)
        for form, (algo, seeds) in forms.items()
    }
    print("\n| Env | Success of each seed | Mean force | Peak force | Minutes | Random success |\n" + "| --- " * 6 + "|")
    for env_id, futures in started.items():
        runs = [future.result() for future in futures]
        forces = (median(each.episode_stats[f"{kind}_force_on_human"] for each in runs) for kind in ("mean", "peak"))
        cells = ["; ".join(f"{each.success_rate:.0%}" for each in runs), *(f"{force:.1f} N" for force in forces)]
        cells += [f"{max(each.curve.seconds[-1] for each in runs) / 60:.1f}", f"{random_success(env_id, 100):.0%}"]
        print(f"| {env_id} | {' | '.join(cells)} |", flush=True)


def kinds_of_team(lab: Lab) -> None:
    kinds = {
        "Independent": ("central_critic:false",),
        "Central critic": ("central_critic:true",),
        "HAPPO": ("central_critic:true", "sequential_updates:true"),
    }
    budgets = {"mpe2/simple_speaker_listener_v4": ((), 200), "mamujoco/HalfCheetah-2x3": (("-n", 300_000), 20)}
    started = {
        (env_id, kind): lab.start("dual_ppo", env_id, *budget, "-params", *params, n_episodes=n_episodes)
        for env_id, (budget, n_episodes) in budgets.items()
        for kind, params in kinds.items()
    }
    lab.report(started)


def with_memory(lab: Lab) -> None:
    cartpole, maze = "sb3_ext/CartPoleNoVel-v1", "MiniGrid-MemoryS7-v0"
    started = {
        (cartpole, "GRU"): lab.start("ppo", cartpole),
        (cartpole, "GRU in bf16"): lab.start("ppo", cartpole, "-params", "precision:bf16", seeds=(1,)),
        (cartpole, "No memory"): lab.start("ppo", cartpole, "-params", "policy:MlpPolicy", seeds=(1,)),
        (maze, "GRU"): lab.start("ppo", maze, seeds=(4, 5, 6), n_episodes=200),
        (maze, "No memory"): lab.start("ppo", maze, "-params", "policy:MultiInputPolicy", seeds=(4,), n_episodes=200),
    }
    for label, runs in lab.report(started)[maze].items():
        print(f"Success of {label} on {maze}: {'; '.join(f'{each.success_rate:.0%}' for each in runs)}")


def dqn_and_ddpg(lab: Lab) -> None:
    started = {(env_id, "DQN"): lab.start("dqn", env_id) for env_id in ("CartPole-v1", "Acrobot-v1", "MountainCar-v0")}
    started["Pendulum-v1", "DDPG"] = lab.start("ddpg", "Pendulum-v1", n_episodes=100)
    started[SWINGUP, "DDPG"] = lab.start("ddpg", SWINGUP)
    started[RUNNING, "DDPG"] = lab.start("ddpg", RUNNING, seeds=(1,))
    lab.report(started)


def sac_td3_and_tqc(lab: Lab) -> None:
    lab.report(
        {("Pendulum-v1", name.upper()): lab.start(name, "Pendulum-v1", n_episodes=100) for name in ("sac", "td3", "tqc")}
    )


TASKS = {
    "cheetah": partial(dual_ppo, CHEETAH),
    "mamujoco": partial(dual_ppo, "mamujoco/HalfCheetah-2x3"),
    "scratch": scratch_assist,
    "teams": kinds_of_team,
    "memory": with_memory,
    "gail": gail_beside_cloning,
    "dqn": dqn_and_ddpg,
    "sac": sac_td3_and_tqc,
    "cartpole": partial(ppo_beside_stock, "CartPole-v1", 61_440),
    "pendulum": partial(ppo_beside_stock, "Pendulum-v1", 102_400),
    "acktr": acktr_beside_a2c,
    "gac": gac_beside_sac,
    "kernels": gac_kernels,
    "fetch": options_on_fetch,
    "muscles": gac_on_muscles,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=[name for name in TASKS if name != "muscles"])
    parser.add_argument("--jobs", type=int, default=2)
    parser.add_argument("--keep", type=Path, help="a folder that keeps the runs; those already there are not trained again")
    parser.add_argument("--pictures", type=Path, default=Path(__file__).parents[1] / "docs/images")
    args = parser.parse_args()
    with TemporaryDirectory() as scratch, ThreadPoolExecutor(args.jobs) as pool:
        for task in args.tasks:
            TASKS[task](Lab(args.keep or Path(scratch), pool, args.pictures))


if __name__ == "__main__":
    main()
