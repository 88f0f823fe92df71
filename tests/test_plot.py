"""`sb3-ext plot`: its statistics against SciPy's, and its curves against runs whose returns are known."""

from pathlib import Path

import numpy as np
import pytest
from scipy import stats

from sb3_ext.cli import main
from sb3_ext.zoo.curves import read_groups
from sb3_ext.zoo.intervals import bootstrap_interval, interquartile_mean
from sb3_ext.zoo.run_folder import RunFolder, RunSettings
from tests.test_cli import in_empty_folder, train  # noqa: F401


@pytest.mark.parametrize("n_runs", [1, 3, 4, 7, 10])
def test_the_interquartile_mean_is_scipys_trimmed_mean(n_runs):
    values = np.random.default_rng(n_runs).normal(size=(n_runs, 5))
    np.testing.assert_allclose(interquartile_mean(values), stats.trim_mean(values, 0.25))


def test_the_interval_is_scipys_percentile_bootstrap():
    values = np.random.default_rng(0).exponential(size=20)
    expected = stats.bootstrap((values,), lambda x, axis: stats.trim_mean(x, 0.25, axis), method="percentile", rng=1)
    np.testing.assert_allclose(bootstrap_interval(values), expected.confidence_interval, atol=0.3 * expected.standard_error)


def write_run(offset, n_episodes=200, algo="ppo", **config):
    """Two envs, in which the episode that ends at step s returns `s + offset`, after `s / 100` seconds."""
    folder = RunFolder.create(Path("logs"), RunSettings(algo, "Env-v0", offset), {"n_timesteps": 1, **config}, "")
    rows = "".join(f"{20 * k + offset},10,{k / 5}\n" for k in range(1, n_episodes + 1))
    for rank in range(2):
        (folder.path / f"{rank}.monitor.csv").write_text(f"#{{}}\nr,l,t\n{rows}12.")  # A kill has cut the last row short.


def test_seeds_are_grouped_and_scored_up_to_where_all_of_them_got(capsys):
    for offset, n_episodes in ((0, 200), (10, 200), (20, 400), (1000, 200)):
        write_run(offset, n_episodes, gamma=0.9)
    write_run(5, gamma="$[bold]^")
    write_run(0, n_episodes=0, algo="a2c")
    assert main(["plot", "logs", "logs/ppo/Env-v0_1", "-o", "out/curves.svg", "-x", "time"]) == 0
    output = capsys.readouterr()
    rows = [line.split() for line in output.out.splitlines() if "Env-v0" in line]
    assert rows[0][:6] == ["Env-v0", "ppo", "gamma:0.9", "4", "4,000", "3,815"]
    assert rows[1] == ["Env-v0", "ppo", "gamma:$[bold]^", "1", "4,000", "3,805"]
    assert "a2c/Env-v0_1 has no episode" in output.err
    assert "<svg" in Path("out/curves.svg").read_text()
    curve = read_groups([Path("logs/ppo")], of_evaluations=False)[0].curves[2]
    np.testing.assert_allclose(curve.at("steps", np.linspace(0, 4000, 11))[1:-1], np.arange(400, 4000, 400) + 20)
    np.testing.assert_allclose(curve.at("seconds", np.linspace(0, 40, 11))[1:-1], np.arange(400, 4000, 400) + 20)


def test_real_runs_are_plotted_from_their_evaluations(capsys):
    runs = [train(f"--env CartPole-v1 -n 256 --eval-freq 128 --seed {seed} -params n_envs:1 n_steps:64") for seed in (0, 1)]
    assert main(["plot", *map(str, runs), "--evaluations", "-o", "curves.png"]) == 0
    expected = np.mean([np.load(run / "evaluations.npz")["results"][-1] for run in runs])
    assert f" {expected:.4g} " in capsys.readouterr().out
    assert Path("curves.png").read_bytes().startswith(b"\x89PNG")
    train(f"--env CartPole-v1 -n 256 -i {runs[0]}/CartPole-v1.zip -params n_envs:1 n_steps:64")
    assert [(group.label, len(group.curves)) for group in read_groups([Path("logs")], False)] == [
        ("ppo", 2),
        ("ppo (continued)", 1),
    ]
