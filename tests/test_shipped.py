"""Every shipped config and every block of code in the manual runs, for a few steps. It takes minutes: `make shipped`."""

import re
import shlex
from functools import partialmethod
from glob import glob
from pathlib import Path

import pytest
from stable_baselines3.common.base_class import BaseAlgorithm

import sb3_ext.engine
import sb3_ext.envs
import sb3_ext.optim
from sb3_ext import PPO, record
from sb3_ext.cli import main
from sb3_ext.core.built_in import BUILT_IN
from sb3_ext.zoo.building import config_for
from sb3_ext.zoo.run_folder import RunSettings
from sb3_ext.zoo.training import unsaved_model
from sb3_ext.zoo.yaml_file import dump_yaml, plain, read_mapping
from tests.helpers import OnStep, start_command
from tests.ranks import on_ranks
from tests.simulators import skip_if_unavailable

ROOT = Path(__file__).parents[1]
CONFIGS = sorted((ROOT / "zoo_configs").glob("*.yml"))
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
# They cannot be installed beside the rest. Stand-ins and `make muscles` cover them.
ABSENT = re.compile("assistive_gym|ObstacleTower|myoLegWalk|L2M2019")
EXAMPLE_ENVS = {"atari": "ALE/Breakout-v5", "stock_hindsight": "FetchReach-v4"}
SHORT_STUDY = "-n 200 --n-trials 2 --n-finalists 1 --n-final-seeds 1 --eval-episodes 1"


def sections():
    for path in CONFIGS:
        algo = path.stem if path.stem in BUILT_IN else path.stem.rpartition("_")[0]
        default = "CartPole-v1" if algo in ("dqn", "qrdqn", "option_a3c") else "Pendulum-v1"
        for name in read_mapping(path):
            yield pytest.param(
                algo,
                path,
                name,
                (EXAMPLE_ENVS | {"default": default, "stock": default}).get(name, name),
                id=f"{path.stem}-{name}",
            )


@pytest.mark.parametrize("path", CONFIGS, ids=lambda path: path.stem)
def test_each_section_says_whether_it_was_tuned_and_measured(path):
    lines, sections = path.read_text().splitlines(), read_mapping(path)
    for name in sections:
        above = "\n".join(lines[: sections.lines[name] - 1]).rpartition("\n\n")[2]
        assert re.search(r"^# (Tuned|Not tuned|Published)(, and measured|, and not measured)\b", above, re.M), name


@pytest.mark.shipped
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("algo", "path", "name", "env_id"), list(sections()))
def test_each_section_builds_and_takes_a_few_steps(algo, path, name, env_id, tmp_path):
    skip_if_unavailable(env_id)
    if ABSENT.search(name):
        pytest.skip("Its simulator is not installed.")
    settings = RunSettings(algo, env_id, 0)
    (own := tmp_path / "section.yml").write_bytes(dump_yaml(plain(read_mapping(path)[name])))
    overrides = {"demonstrations": random_demonstrations(env_id, tmp_path)} if algo == "gail" else {}
    with unsaved_model(settings, config_for(settings, own, overrides)) as (model, callbacks):
        model.learn(1, [*callbacks, OnStep(lambda callback: callback.n_calls < 3)])
        assert model.num_timesteps > 0


def random_demonstrations(env_id, folder):
    record(PPO("MlpPolicy", env_id), env_id, 1).save(folder / "expert.npz")
    return str(folder / "expert.npz")


def blocks_of(page):
    """A block after `<!-- not run: why -->` needs what a test cannot have."""
    found = re.findall(r"(<!-- not run: .+ -->\n+)?```(python|sh|yaml)\n((?s:.*?))```", page.read_text())
    return [(language, code) for excuse, language, code in found if not excuse]


def briefly(model, setup, total_timesteps, *args, **kwargs):
    return setup(model, min(total_timesteps, 200), *args, **kwargs)


def shorten_training(patch):
    patch.setattr(BaseAlgorithm, "_setup_learn", partialmethod(briefly, BaseAlgorithm._setup_learn))


def run_on_rank(rank, what):
    shorten_training(pytest.MonkeyPatch())
    return exec(what, {}) if isinstance(what, str) else main(what)


def run_command(line, folder):
    program, *words = shlex.split(line, comments=True)
    if program == "torchrun" and not ABSENT.search(line):
        assert on_ranks(2, folder, run_on_rank, words[words.index("sb3_ext") + 1 :]).checked() == [0, 0]
    elif words[0] == "zoo":  # Importing RL Zoo changes Gymnasium for good.
        (process := start_command(*words, "-n", 200)).join()
        assert process.exitcode == 0, line
    elif program == "sb3-ext" and not ABSENT.search(line):
        quick = SHORT_STUDY.split() * (words[0] == "tune")
        if words[0] == "train" and "--env" in words and "HalfCheetah" in line:  # So that episodes end, and films are short.
            quick = ["--env-kwargs", "max_episode_steps:20"]
        if words[0] == "train" and "ScratchAssistPeople" in line:  # So that a short run has checkpoints from all its stages.
            quick = ["--save-freq", "20", "--eval-freq", "-1", "-params", "n_envs:1", "n_steps:20", "batch_size:20"]
        if words[0] == "crossplay":
            quick = ["--episodes", "2"]
        words = [path for word in words for path in (sorted(glob(word)) if "*" in word else [word])]
        assert main([*words, *quick]) == 0, line
    else:
        assert program in ("pip", "make", "torchrun", "sb3-ext"), line  # scripts/check_installs.py and CI run the first two.


@pytest.mark.shipped
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("page", list(filter(blocks_of, PAGES)), ids=lambda page: page.stem)
def test_each_block_of_a_page_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shorten_training(monkeypatch)
    names = {}
    for language, code in blocks_of(page):
        if language == "yaml":
            Path("block.yml").write_text(code)
            assert main(["check", "block.yml", "--algo", "dual_ppo"]) == 0
        elif language == "sh":
            for line in code.splitlines():
                run_command(line, tmp_path)
        elif "serve_envs" in code:
            on_ranks(2, tmp_path, run_on_rank, code).checked()
        else:
            exec(code, names)


def test_the_api_page_lists_the_public_surface():
    public = {
        f"{module.__name__}.{name}"
        for module in (sb3_ext, sb3_ext.envs, sb3_ext.optim, sb3_ext.engine)
        for name in module.__all__
    }
    assert set(re.findall(r"::: (\S+)", (ROOT / "docs/api.md").read_text())) == public - {"sb3_ext.envs.make_vec_env"}
