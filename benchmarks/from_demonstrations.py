"""GAIL and behaviour cloning, as a share of the way from random actions to a PPO expert."""

from pathlib import Path
from statistics import fmean, median

import torch as th
from lab import Lab, random_episodes
from runs import sb3_ext

from sb3_ext import clone_behaviour, evaluate
from sb3_ext.cli.tables import brief
from sb3_ext.zoo.building import config_for
from sb3_ext.zoo.config import shipped_config
from sb3_ext.zoo.run_folder import RunSettings
from sb3_ext.zoo.training import unsaved_model

N_EPISODES = {"CartPole-v1": 20, "Pendulum-v1": 100, "HalfCheetah-v5": 20}
EVAL_SEED = 1_000_000  # That of `sb3-ext eval`.


def cloned_score(env_id: str, file: Path, seed: int) -> float:
    """Of the network that GAIL's config builds."""
    settings = RunSettings("gail", env_id, seed)
    with unsaved_model(settings, config_for(settings, shipped_config("gail"), {"demonstrations": str(file)})) as (model, _):
        clone_behaviour(model, file)
        return evaluate(model, env_id, N_EPISODES[env_id], seed=EVAL_SEED).mean_reward


def gail_beside_cloning(lab: Lab) -> None:
    th.set_num_threads(1)
    experts = {env_id: lab.start("ppo", env_id, seeds=(1,), n_episodes=n)[0] for env_id, n in N_EPISODES.items()}
    files, started = {env_id: lab.root / f"{env_id}.npz" for env_id in N_EPISODES}, {}
    for env_id, file in files.items():
        sb3_ext("record", experts[env_id].result().folder, "--episodes", 10, "-o", file, "--overwrite")
        started[env_id] = lab.start("gail", env_id, "-params", f"demonstrations:{file}", n_episodes=N_EPISODES[env_id])
    print("\n| Env | Random | Expert | Imitator | Median share | Each seed's score |\n" + "| --- " * 6 + "|")
    for env_id, futures in started.items():
        runs, expert = [future.result() for future in futures], experts[env_id].result().score
        random = fmean(score for score, _ in random_episodes(env_id, N_EPISODES[env_id]))
        scores = {
            f"`GAIL`, {runs[0].steps:,} steps": [each.score for each in runs],
            "Cloning": [cloned_score(env_id, files[env_id], seed) for seed in (1, 2, 3)],
        }
        for label, each in scores.items():
            share, each_seed = (median(each) - random) / (expert - random), "; ".join(map(brief, each))
            print(f"| {env_id} | {brief(random)} | {brief(expert)} | {label} | {share:.2f} | {each_seed} |", flush=True)
