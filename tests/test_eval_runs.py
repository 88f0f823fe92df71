"""`sb3-ext eval` on several runs and over a sweep: each figure is the one that the run's own `eval` gives."""

import csv
import json
import shutil
from pathlib import Path
from statistics import median

import pytest

from sb3_ext import load
from sb3_ext.cli import main
from tests.test_cli import in_empty_folder  # noqa: F401
from tests.test_limits import refusal

SHORT = "--episodes 3 --max-episode-steps 10"


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("trained")
    for label, seeds in {"fast": (3, 1, 2), "slow": (1, 2)}.items():
        for seed in seeds:
            flags = f"--env Pendulum-v1 -n 64 --seed {seed} --label {label} --verbose 0 --eval-freq -1 --env-workers 1"
            config = f"-params n_envs:1 n_steps:64 learning_rate:{0.03 if label == 'fast' else 1e-4}"
            assert main(["train", "-f", str(folder), *f"{flags} {config} --env-kwargs max_episode_steps:16".split()]) == 0
    return folder


@pytest.fixture
def runs(trained):
    shutil.copytree(trained, "logs")
    return sorted(Path("logs/ppo").iterdir())


def evaluated(arguments, capsys):
    capsys.readouterr()
    assert main(["eval", *f"{arguments} {SHORT} --json".split()]) == 0
    output = capsys.readouterr()
    return json.loads(output.out), output.err


def test_each_run_scores_as_it_does_alone_and_each_variant_is_summed_up(runs, capsys):
    results, _ = evaluated("logs --table out.csv", capsys)
    alone = {str(run): evaluated(run, capsys)[0] for run in runs}
    for row in results["runs"]:
        assert row.items() >= alone[row["folder"]].items()
        last_episode = Path(row["folder"], "0.monitor.csv").read_text().splitlines()[-1]
        assert row["minutes"] == pytest.approx(float(last_episode.split(",")[2]) / 60)
    fast, slow = results["variants"]
    expected = [alone[str(runs[index])]["mean_reward"] for index in (1, 2, 0)]
    assert (fast["variant"], fast["seeds"], fast["scores"], fast["median"]) == ("fast", [1, 2, 3], expected, median(expected))
    (improvement,) = results["improvements"]
    wins = sum(x > y for x in fast["scores"] for y in slow["scores"]) / 6
    assert improvement["probability"] == pytest.approx(max(wins, 1 - wins))
    rows = list(csv.DictReader(Path("out.csv").read_text().splitlines()))
    assert [(row["variant"], float(row["median"]), row["steps"]) for row in rows] == [
        (each["variant"], each["median"], "64") for each in (fast, slow)
    ]
    assert len(Path("out-runs.csv").read_text().splitlines()) == 1 + len(runs)


def test_the_form_of_the_json_follows_the_arguments(runs, capsys):
    alone, _ = evaluated(runs[0], capsys)
    assert evaluated(f"{runs[0]} --table out.md", capsys)[0] == alone
    assert "| Pendulum-v1 | fast | 1 |" in Path("out.md").read_text()
    for run in runs[1:]:
        shutil.rmtree(run)
    assert evaluated("logs", capsys)[0]["variants"][0]["scores"] == [alone["mean_reward"]]


def test_a_sweep_plays_each_combination_as_env_kwargs_would(runs, capsys):
    results, _ = evaluated(f"{runs[0]} --sweep g -2 1e1 --sweep max_episode_steps 3 5", capsys)
    settings = [row["sweep"] for row in results["runs"]]
    assert settings == [{"g": g, "max_episode_steps": n} for g in (-2, 10) for n in (3, 5)]
    for row in results["runs"]:
        pairs = " ".join(f"{key}:{value}" for key, value in row["sweep"].items())
        assert row["mean_reward"] == evaluated(f"{runs[0]} --env-kwargs {pairs}", capsys)[0]["mean_reward"]
    assert len({row["mean_reward"] for row in results["runs"]}) == 4


def test_runs_that_are_unfinished_or_cannot_play_are_named_and_stop_no_other(runs, capsys):
    (runs[0] / "Pendulum-v1.zip").unlink()
    for model in runs[1].glob("*.zip"):
        model.unlink()
    Path("notes").mkdir()
    results, warnings = evaluated("logs notes", capsys)
    assert [(row["seed"], row["state"], row["counts"]) for row in results["runs"][:2]] == [
        (2, "finished", True),
        (3, "interrupted", False),
    ]
    assert results["variants"][0]["seeds"] == [2]
    for named in (f"{runs[0]} (interrupted) counts in no", f"{runs[1]} has no model yet", "notes holds no run"):
        assert named in warnings
    assert evaluated("logs --load-checkpoint 64", capsys)[0]["variants"][0]["seeds"] == [2, 3]


def test_a_run_that_has_diverged_stops_no_other(runs, capsys):
    model = load(runs[0] / "Pendulum-v1.zip")
    model.policy.action_net.bias.data.fill_(float("nan"))
    model.save(runs[0] / "Pendulum-v1.zip")
    results, warnings = evaluated("logs", capsys)
    assert [each["seeds"] for each in results["variants"]] == [[1, 2], [1, 2]]
    assert f"{runs[0]} is left out" in warnings


def test_zips_are_seeds_of_one_variant_if_they_share_a_label(runs, capsys):
    zips = [shutil.copy(run / "Pendulum-v1.zip", f"{index}.zip") for index, run in enumerate(runs[:2])]
    assert main(["eval", *zips, *SHORT.split(), "--labels", "[b]mine", "[b]mine"]) == 0
    rows = [line.split()[:3] for line in capsys.readouterr().out.splitlines() if "Pendulum" in line]
    assert rows == [["Pendulum-v1", "[b]mine", last] for last in ("2", *zips)]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--sweep g:8,10", "as in --sweep g 8 10 12"),
        ("--sweep g 8 8.0", "repeats the value 8.0"),
        ("--sweep mass 1 2", "unexpected keyword argument 'mass'"),
        ("--table out.txt", "End the name with .csv"),
    ],
)
def test_a_mistake_that_concerns_all_runs_gets_one_line(flags, message, runs, capsys):
    assert message in refusal(f"eval logs {flags}", capsys)
