"""Train an agent, or resume interrupted runs.

Each run gets a new folder, logs/<algo>/<env>_<n>. Hyperparameters come from
the algorithm's shipped config, unless -conf or -params changes them. With
several values for --algo, --env or --seed, every combination is a run. Ctrl-C
saves a checkpoint, from which --resume continues exactly.

examples:
  sb3-ext train --algo ppo --env CartPole-v1
  sb3-ext train --algo sac --env Pendulum-v1 -n 2e4 -params gamma:0.98
  sb3-ext train --algo ppo a2c --env CartPole-v1 --seed 1 2 3 --n-jobs 2
  sb3-ext train --resume logs/ppo/CartPole-v1_1
"""

import argparse

from sb3_ext.cli.train_arguments import add_arguments, each_run
from sb3_ext.cli.train_one import train_one
from sb3_ext.core.errors import InputError
from sb3_ext.distributed.ranks import is_launched

__all__ = ["add_arguments", "run"]


def run(args: argparse.Namespace) -> int:
    """Train a single run in this process, or several runs in a pool of jobs."""
    if args.resume is None and args.env is None:
        raise InputError("Pass --env to start a run, or --resume RUN to continue one.")
    from sb3_ext.zoo.run_search import is_above_runs

    runs = each_run(args)
    resumes_several = args.resume is not None and is_above_runs(args.resume)
    if len(runs) == 1 and not resumes_several:
        return train_one(runs[0])
    if is_launched():
        raise InputError("Under torchrun the ranks train one run together. Pass one --algo, --env and --seed, or one run.")
    from sb3_ext.cli.train_several import resume_several, start_several

    return start_several(args, runs) if args.resume is None else resume_several(args)
