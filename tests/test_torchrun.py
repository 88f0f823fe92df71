"""`sb3-ext train` on several ranks: under the real torchrun, on loopback and between two network namespaces."""

import os
import secrets
import shutil
import subprocess
import sys
from contextlib import ExitStack, redirect_stderr
from io import StringIO
from pathlib import Path

import pytest

from sb3_ext import load
from sb3_ext.cli import main
from tests.helpers import assert_same, log_rows, weights
from tests.ranks import free_port, on_ranks

TRAIN = [
    "train",
    "--env",
    "Pendulum-v1",
    "--seed",
    "0",
    "-n",
    "1024",
    "--save-freq",
    "256",
    "--eval-freq",
    "512",
    "--eval-episodes",
    "1",
    "--verbose",
    "0",
]
PARAMS = ["-params", "n_envs:2", "n_steps:32", "normalize:true", "env_kwargs:dict(max_episode_steps=20)"]
RUN = Path("logs/ppo/Pendulum-v1_1")


def command_on_rank(rank, *commands):
    results = []
    for command in commands:
        with redirect_stderr(StringIO()) as errors:
            results.append((main([word.replace("RANK", str(rank)) for word in command]), errors.getvalue()))
    return results


def outcome(run):
    episodes = [log_rows(path) for path in sorted(run.glob("*.monitor.csv"))]
    return weights(load(run / "Pendulum-v1")), episodes, log_rows(run / "progress.csv")


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    folder = tmp_path_factory.mktemp("unbroken")
    assert on_ranks(2, folder, command_on_rank, TRAIN + PARAMS).checked() == [[(0, "")]] * 2
    return folder / RUN


def torchrun(folder, options, arguments, interface="lo", prefix=()):
    command = [*prefix, sys.executable, "-m", "torch.distributed.run", *options.split(), "-m", "sb3_ext", *arguments]
    variables = {"GLOO_SOCKET_IFNAME": interface, "SB3_EXT_RANK_TIMEOUT": "120", "PYTHONPATH": str(Path(__file__).parents[1])}
    return subprocess.Popen(
        command, cwd=folder, env=os.environ | variables, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    )


def output_of(process):
    try:
        output = process.communicate(timeout=300)[0]
    finally:
        process.terminate()
    assert process.returncode == 0, output
    return output


def test_one_folder_holds_the_totals_of_all_ranks(unbroken):
    _, episodes, rows = outcome(unbroken)
    assert list(unbroken.parent.iterdir()) == [unbroken]
    assert sum(map(len, episodes)) == 4 * (256 // 20)
    assert [row["time/total_timesteps"] for row in rows if row["eval/mean_reward"]] == ["512", "1024"]
    assert sorted(int(path.name.split("_")[2]) for path in unbroken.glob("rl_model_*.zip")) == [256, 512, 768, 1024]


def test_torchrun_restarts_a_run_whose_rank_was_killed_and_it_ends_as_an_unbroken_one(unbroken, tmp_path):
    options = f"--nproc-per-node 2 --max-restarts 1 --master-addr 127.0.0.1 --local-addr 127.0.0.1 --master-port {free_port()}"
    output = output_of(torchrun(tmp_path, options, [*TRAIN, *PARAMS, "callback:tests.helpers.KillRankOnce"]))
    assert (output.count("Training PPO on Pendulum-v1 with seed 0 on 2 ranks"), output.count("Resuming")) == (1, 1)
    assert "sb3-ext: warning" not in output
    assert [path.name for path in (tmp_path / RUN).parent.iterdir()] == [RUN.name]
    assert_same(outcome(tmp_path / RUN), outcome(unbroken))


@pytest.fixture
def hosts():
    """Two new network namespaces, joined by one cable and by nothing else."""
    names = [f"sb3-ext-{secrets.token_hex(4)}" for _ in range(2)]

    def ip(*words):
        subprocess.run(["ip", *words], check=True, capture_output=True, text=True)

    with ExitStack() as stack:
        try:
            for name in names:
                ip("netns", "add", name)
                stack.callback(ip, "netns", "delete", name)
            ip("-n", names[0], "link", "add", "cable", "type", "veth", "peer", "name", "cable", "netns", names[1])
        except (OSError, subprocess.CalledProcessError) as error:
            pytest.skip(f"Network namespaces are not allowed here: {getattr(error, 'stderr', error)}")
        for number, name in enumerate(names, 1):
            ip("-n", name, "address", "add", f"10.0.0.{number}/24", "dev", "cable")
            for interface in ("lo", "cable"):
                ip("-n", name, "link", "set", interface, "up")
        yield names


def test_two_hosts_that_share_no_files_train_what_one_host_does(unbroken, hosts, tmp_path):
    processes = []
    for rank, name in enumerate(hosts):
        (tmp_path / name).mkdir()
        options = f"--nnodes 2 --node-rank {rank} --master-addr 10.0.0.1 --master-port 29500 --local-addr 10.0.0.{rank + 1}"
        processes.append(torchrun(tmp_path / name, options, TRAIN + PARAMS, "cable", ["ip", "netns", "exec", name]))
    with ExitStack() as stack:
        for process in processes:
            stack.callback(process.terminate)
        outputs = [*map(output_of, processes)]
    assert ["Saved" in each for each in outputs] == [True, False]
    assert not any((tmp_path / hosts[1]).iterdir())
    assert_same(outcome(tmp_path / hosts[0] / RUN), outcome(unbroken))


def test_resume_works_by_hand_too_on_as_many_ranks_or_on_one(unbroken, tmp_path, capsys):
    for name in ("two", "one"):
        run = shutil.copytree(unbroken, tmp_path / name)
        for path in (run / "Pendulum-v1.zip", *run.glob("*_768_*"), *run.glob("*_1024_*")):
            path.unlink()
    command = ["train", "--resume", "two", "--verbose", "0"]
    assert on_ranks(2, tmp_path, command_on_rank, command, command).checked() == [[(0, "")] * 2] * 2
    assert_same(outcome(tmp_path / "two"), outcome(unbroken))
    assert main(["train", "--resume", str(tmp_path / "one")]) == 0
    assert "written by 2 rank(s), and now there are 1" in capsys.readouterr().err


def test_mistakes_give_every_rank_one_line_and_no_folder(tmp_path):
    mistakes = {
        "train --env Pendulum-v1 -params gamma:0.RANK1": "gamma is 0.01 on rank 0 and 0.11 on rank 1",
        "train --env Pendulum-v1 --seed RANK": "--seed is 0 on rank 0 and 1 on rank 1",
        "train --env Pendulum-v1 --algo gac": "GAC cannot train data-parallel. Pass --vec-env remote",
        "train --env Pendulum-v1 --stock": "SB3's PPO cannot train data-parallel",
        "train --env Pendulum-vRANK": "v0 for `Pendulum` is deprecated",
        "train --env Pendulum-v1 --env-kwargs gravity:1": "gravity",
        "train --resume nowhere": "nowhere is not a run folder",
    }
    for results in on_ranks(2, tmp_path, command_on_rank, *map(str.split, mistakes)).checked():
        for (status, errors), message in zip(results, mistakes.values(), strict=True):
            assert (status, errors.count("sb3-ext: error: ")) == (2, 1), errors
            assert message in errors
    assert not list(tmp_path.glob("logs/*/*"))


def test_with_remote_envs_any_algorithm_trains_what_it_does_alone(tmp_path):
    command = [
        "train",
        "--algo",
        "sac",
        "--env",
        "Pendulum-v1",
        "--seed",
        "0",
        "-n",
        "60",
        "--eval-episodes",
        "1",
        "-params",
        "n_envs:2",
        "learning_starts:40",
    ]
    command += ["buffer_size:100", "batch_size:8", "env_kwargs:dict(max_episode_steps=20)"]
    assert on_ranks(3, tmp_path, command_on_rank, [*command, "--vec-env", "remote"]).checked() == [[(0, "")], None, None]
    assert main([*command, "-f", str(tmp_path / "alone")]) == 0
    assert_same(*(weights(load(tmp_path / name / "sac/Pendulum-v1_1/Pendulum-v1")) for name in ("logs", "alone")))
    assert main(["eval", str(tmp_path / "logs/sac/Pendulum-v1_1"), "--episodes", "1"]) == 0
