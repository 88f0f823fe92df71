"""What random actions score."""

import argparse
from statistics import fmean

import gymnasium as gym

from sb3_ext.envs.catalog import env_constructor


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("envs", nargs="+")
    parser.add_argument("--episodes", type=int, default=20)
    args = parser.parse_args()
    for env_id in args.envs:
        env = gym.wrappers.RecordEpisodeStatistics(env_constructor(env_id)())
        env.action_space.seed(1)
        last_infos = []
        for seed in range(args.episodes):
            env.reset(seed=seed)
            terminated = truncated = False
            while not (terminated or truncated):
                _, _, terminated, truncated, info = env.step(env.action_space.sample())
            last_infos.append(info)
        successes = [info["is_success"] for info in last_infos if "is_success" in info]
        success = f", and succeed in {fmean(successes):.0%}" if successes else ""
        print(f"Random actions on {env_id} score {fmean(info['episode']['r'] for info in last_infos):,.1f}{success}")


if __name__ == "__main__":
    main()
