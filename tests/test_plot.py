"""`sb3-ext plot`, on runs whose returns are known and on real ones."""

import csv
import zipfile
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.monitor import load_results
from stable_baselines3.common.vec_env import DummyVecEnv, VecMonitor

from sb3_ext.cli import main
from sb3_ext.zoo.analysis import drawing
from sb3_ext.zoo.analysis.curves import Curve, RunLogs, training_curve
from sb3_ext.zoo.run_folder import RunFolder, RunSettings
from tests.envs import TwoRobots
from tests.test_cli import in_empty_folder, train  # noqa: F401
from tests.test_limits import refusal

gym.register("test/SucceedingRobots-v0", lambda: TwoRobots(4, TwoRobots().info | {"is_success": True}))


@pytest.fixture
def figures(monkeypatch):
    """The figures that are drawn, in place of their files."""
    drawn = []
    monkeypatch.setattr(drawing, "save_figure", lambda figure, *_: drawn.append(figure))
    return drawn


def rows_of(path):
    return list(csv.DictReader(Path(path).read_text(encoding="utf-8").splitlines()))


def plot(*words):
    """The rows of the main table."""
    assert main(["plot", *map(str, words), "--table", "table.csv"]) == 0
    return rows_of("table.csv")


def write_monitors(folder, offset=0, n_episodes=200, env="Env-v0", pace=100):
    """Two envs, in which the episode that ends at step s returns `s + offset`, after `s / pace` seconds."""
    Path(folder).mkdir(parents=True, exist_ok=True)
    rows = "".join(f"{20 * k + offset},10,{20 * k / pace}\n" for k in range(1, n_episodes + 1))
    for rank in range(2):  # A kill has cut the last row short.
        Path(folder, f"{rank}.monitor.csv").write_text(f'#{{"t_start": 0, "env_id": "{env}"}}\nr,l,t\n{rows}12.')


def write_run(offset, n_episodes=200, algo="ppo", env="Env-v0", label=None, is_finished=True, pace=100, **config):
    folder = RunFolder.create(Path("logs"), RunSettings(algo, env, offset, label=label), {"n_timesteps": 1, **config}, "")
    write_monitors(folder.path, offset, n_episodes, env, pace)
    if is_finished:
        zipfile.ZipFile(folder.model, "w").close()
    return folder.path


def test_seeds_are_grouped_by_config_and_scored_on_their_last_tenth(capsys):
    for offset in (0, 10, 20, 1000):
        write_run(offset, gamma=0.9)
    write_run(5, gamma="$[bold]^")
    write_run(0, n_episodes=0, algo="a2c")
    Path("notes").mkdir()
    assert main(["plot", "logs", "logs/ppo/Env-v0_1", "notes", "-o", "out/curves.svg", "-x", "time"]) == 0
    output = capsys.readouterr()
    rows = [line.split() for line in output.out.splitlines() if "Env-v0" in line]
    assert rows[0][:6] == ["Env-v0", "ppo", "gamma:0.9", "4", "4,000", "3,825"]
    assert rows[1] == ["Env-v0", "ppo", "gamma:$[bold]^", "1", "4,000", "3,815", "0.67"]
    assert "a2c/Env-v0_1 has no episode" in output.err
    assert "notes holds no run" in output.err
    assert "<svg" in Path("out/curves.svg").read_text()


def test_a_short_run_is_named_and_cuts_no_other(capsys, figures):
    write_run(0)
    write_run(10, n_episodes=199, is_finished=False)
    write_run(9000, n_episodes=3, is_finished=False)
    (row,) = plot("logs", "-o", "x.png")
    assert (row["runs"], row["steps"], float(row["IQM"])) == ("2", "3990", (3810 + 3800) / 2)
    nearly, short = capsys.readouterr().err.splitlines()
    assert "Env-v0_2 (interrupted) has 3,980 steps. It counts" in nearly
    assert "Env-v0_3 (interrupted) has 60 steps where another has 4,000" in short
    assert [line.get_xdata()[-1] for line in figures[0].axes[0].lines] == [4000, 60]


def test_a_run_that_finished_early_keeps_its_last_value(capsys, figures):
    write_run(0)
    write_run(1000, n_episodes=100)
    assert plot("logs", "-o", "x.png", "--smooth", 0)[0]["runs"] == "2"
    assert "Env-v0_2 (finished) has 2,000 steps" in capsys.readouterr().err
    assert figures[0].axes[0].lines[0].get_xydata()[-1].tolist() == [4000, (4000 + 3000) / 2]


@pytest.mark.parametrize(("pace", "unit", "seconds"), [(100, "seconds", 1), (10, "minutes", 60), (0.1, "hours", 3600)])
def test_the_time_axis_is_the_median_runs_in_a_unit_that_fits(pace, unit, seconds, figures):
    for seed, speed in enumerate((0.5, 1, 4)):
        write_run(seed, pace=pace * speed)
    plot("logs", "-o", "x.png", "-x", "time")
    (axes,) = figures[0].axes
    times, values = axes.lines[0].get_xydata().T
    assert unit in axes.get_xlabel()
    assert times[-1] == pytest.approx(4000 / pace / seconds)
    np.testing.assert_allclose(values[:-1], times[:-1] * seconds * pace + 1)


@pytest.mark.parametrize("share", [0, 0.1, 1])
def test_smoothing_is_the_mean_of_each_window(share):
    rng = np.random.default_rng(0)
    steps = np.sort(rng.integers(1000, size=80)).astype(float)
    values = np.append(1e30, rng.normal(size=79))  # A running sum would lose all later values to the first.
    windows = [np.abs(steps - centre) <= share * np.ptp(steps) / 2 for centre in np.unique(steps)]
    smoothed = Curve(steps, steps / 7, values).smoothed(share)
    np.testing.assert_allclose(smoothed.values, [values[window].mean() for window in windows])
    np.testing.assert_allclose(smoothed.steps, [steps[window].mean() for window in windows])


def test_a_variant_has_one_colour_and_is_compared_over_all_envs(figures):
    for env, labels in {"A-v0": ["_x $^$", "y"], "B-v0": ["z", "y", "_x $^$"]}.items():
        for label in labels:
            for seed in (0, 2):
                write_run(seed + (label == "y") * (1 if env == "A-v0" else 10), env=env, label=label)
    rows = plot("logs", "-o", "x.png", "--log-y")
    (legend,) = figures[0].legends
    named = {text.get_text(): line.get_color() for text, line in zip(legend.get_texts(), legend.get_lines(), strict=True)}
    assert len(set(named.values())) == 3
    drawn = [line.get_color() for axes in figures[0].axes for line in axes.lines]
    assert drawn == [named[f"{row['variant']} (n = 2)"] for row in rows]
    assert not any(text.get_parse_math() for text in [*legend.get_texts(), figures[0].axes[0].title])
    assert all(text.get_parse_math() for text in figures[0].axes[0].get_yticklabels())  # They are powers of ten.
    first = rows_of("table-improvement.csv")[0]
    assert (first["variant"], first["outscores"], first["envs"], float(first["probability"])) == ("y", "_x $^$", "2", 0.875)


def test_labels_rename_runs_and_never_pool_different_configs(capsys):
    runs = [write_run(0, gamma=0.9), write_run(1, gamma=0.9), write_run(2, gamma=0.8), write_run(3, algo="a2c", gamma=0.9)]
    rows = plot(*runs, "--labels", "ours", "ours", "ours", "theirs")
    assert {row["variant"]: row["runs"] for row in rows} == {"ours gamma:0.9": "2", "ours gamma:0.8": "1", "theirs": "1"}
    write_run(0, algo="sac", gamma=0.7, policy_kwargs={"net_arch": [256] * 20})
    assert [row["variant"] for row in plot("logs/a2c", "logs/sac", "--labels", "x", "x")] == ["x algo:a2c", "x algo:sac"]
    assert "one label for each path" in refusal("plot logs --labels a b", capsys)


def test_the_folders_of_scripts_are_seeds_only_where_their_names_say_so():
    for folder in ("sbx/Env-v0/seed_1", "sbx/Env-v0/seed_2", "td3_seed1", "td3_seed2", "batch_64", "batch_128", "old/sbx/3"):
        write_monitors(Path("logs", folder))
    write_monitors("logs/no_id", env="None")
    rows = plot("logs")
    assert {row["env"] for row in rows} == {"Env-v0"}
    expected = {"sbx in:logs": "2", "sbx in:logs/old": "1", "td3": "2", "batch_64": "1", "batch_128": "1", "no_id": "1"}
    assert {row["variant"]: row["runs"] for row in rows} == expected
    assert [(row["variant"], row["runs"]) for row in plot("logs", "--labels", "all")] == [("all", "8")]


@pytest.mark.parametrize("has_one_file", [False, True])
def test_the_files_of_sb3s_monitors_are_read_as_sb3_reads_them(has_one_file):
    Path("script").mkdir()
    if has_one_file:
        env = VecMonitor(DummyVecEnv([lambda: gym.make("CartPole-v1")] * 2), "script")
    else:
        env = make_vec_env("CartPole-v1", 2, monitor_dir="script")
    env.seed(0)
    env.reset()
    dones = [env.step(np.zeros(2, int))[2] for _ in range(100)]
    env.close()
    curve = training_curve(Path("script"))
    results = load_results("script")
    assert sorted(curve.values) == sorted(results["r"])
    # One file does not say which env played an episode, so its steps are the summed lengths, as in SB3's plots.
    np.testing.assert_array_equal(curve.steps, results["l"].cumsum() if has_one_file else 2 * (np.nonzero(dones)[0] + 1))
    assert [row["variant"] for row in plot("script")] == ["script"]


CLEAN = '#{"t_start": 1.5, "env_id": "Env-v0"}\nr,l,t,is_success\n-1.5,10,4.0,False\n2,20,5.0,True\n'


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r\r\n"),  # SB3's on Windows, before 2.0.
        CLEAN.rstrip(),
        CLEAN.replace(",", ", ") + ",,,\n",
        '"#{""t_start"": 1.5"," ""env_id"": ""Env-v0""}",,\n' + CLEAN.partition("\n")[2].replace("True", "TRUE"),
        CLEAN.replace("5.0", "1.0"),  # A script that was started again, and appends.
    ],
)
def test_a_monitor_file_may_be_saved_in_other_ways(text):
    Path("monitor.csv").write_bytes(text.encode())
    assert np.array(training_curve(Path())).tolist() == [[10, 30], [4, 5], [-1.5, 2]]
    assert RunLogs(Path()).episodes("is_success").values.tolist() == [0, 1]
    assert [(row["env"], float(row["IQM"])) for row in plot(".", "-y", "success")] == [("Env-v0", 1)]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CLEAN.replace("2,20", "two,20"), "line 4 has 'two' for r"),
        (CLEAN.replace("2,20", "#NUM!,20"), "line 4 has '#NUM!' for r"),
        (CLEAN.replace("2,20", "nan,20"), "line 4 has 'nan' for r"),
        (CLEAN.replace("-1.5,", "-1,5,"), "line 3 has 5 cells where the header has 4"),
        (CLEAN.replace(",", ";"), "with commas between"),
        (CLEAN.replace(",", ";").replace(".", ","), "with commas between"),
        (f"My runs\n{CLEAN}", "its header is 'My runs'"),
    ],
)
def test_a_bad_row_is_named_by_its_line(text, message, capsys):
    Path("monitor.csv").write_text(text)
    assert message in refusal("plot .", capsys)


def test_logged_values_are_timed_by_the_loggers_clock_and_skip_their_gaps():
    write_monitors(".", pace=1)
    rows = [f"{'' if k % 2 else 'nan' if k == 4 else k},{k // 2},{10**6 + 100 * k}\n" for k in range(10)]
    Path("progress.csv").write_text("train/loss,time/time_elapsed,time/total_timesteps\n" + "".join(rows))
    curve = RunLogs(Path()).logged("train/loss")
    assert (curve.values.tolist(), curve.seconds.tolist()) == ([0, 2, 6, 8], [0, 1, 3, 4])


def test_a_script_that_calls_learn_in_a_loop_is_timed_by_its_monitor():
    write_monitors(".", pace=100)
    rows = [f"{k},{k % 5},{100 * k}\n" for k in range(1, 20)]
    Path("progress.csv").write_text("train/loss,time/time_elapsed,time/total_timesteps\n" + "".join(rows))
    assert RunLogs(Path()).logged("train/loss").seconds.tolist() == pytest.approx(range(1, 20))


def test_runs_that_restarted_their_schedules_are_no_seeds_of_those_that_went_on():
    for seed, restarts in enumerate((False, True, True)):
        settings = RunSettings("ppo", "Env-v0", seed, trained_agent="model.zip", restart_schedules=restarts)
        write_monitors(RunFolder.create(Path("logs"), settings, {"n_timesteps": 1}, "").path)
    expected = [("ppo (continued)", "1"), ("ppo (continued) schedules:restarted", "2")]
    assert [(row["variant"], row["runs"]) for row in plot("logs")] == expected


def test_real_runs_are_plotted_from_their_evaluations():
    runs = [train(f"--env CartPole-v1 -n 256 --eval-freq 128 --seed {seed} -params n_envs:1 n_steps:64") for seed in (0, 1)]
    (row,) = plot(*runs, "--evaluations", "-o", "curves.png")
    assert float(row["IQM"]) == pytest.approx(np.mean([np.load(run / "evaluations.npz")["results"][-1] for run in runs]))
    assert Path("curves.png").read_bytes().startswith(b"\x89PNG")
    train(f"--env CartPole-v1 -n 256 -i {runs[0]}/CartPole-v1.zip -params n_envs:1 n_steps:64")
    assert [(row["variant"], row["runs"]) for row in plot("logs")] == [("ppo", "2"), ("ppo (continued)", "1")]


def test_each_agent_and_each_logged_key_of_a_real_team_can_be_shown(capsys):
    run = train("--algo dual_ppo --env test/SucceedingRobots-v0 -n 128 --eval-freq 64 -params n_envs:1 n_steps:64")
    logged = rows_of(run / "progress.csv")
    for flags, key in {
        "--agent robot2": "rollout/robot2/ep_rew_mean",
        "--agent robot1 --evaluations": "eval/robot1/mean_reward",
        "--agent robot2 -y train/value_loss": "train/robot2/value_loss",
        "-y train/value_loss -o loss.pdf": "train/value_loss",
        "-y success": "rollout/success_rate",
        "-y success --evaluations": "eval/success_rate",
        "-y length": "rollout/ep_len_mean",
    }.items():
        last = [row[key] for row in logged if row[key]][-1]
        assert float(plot(run, *flags.split())[0]["IQM"]) == pytest.approx(float(last)), flags
    assert main(["eval", str(run), "--episodes", "2", "--table", "scores.csv"]) == 0
    returns = {row["quantity"]: float(row["median"]) for row in rows_of("scores-details.csv")}
    (summary,) = rows_of("scores.csv")
    assert returns["return of robot1"] + returns["return of robot2"] / 100 == pytest.approx(float(summary["median"]), abs=1e-4)
    assert summary["success"] == "1.0"
    assert b"/Type3" not in Path("loss.pdf").read_bytes()
    for flags, message in {
        "--agent human": "Choose from: robot1, robot2.",
        "-y train/valu_loss": "Did you mean 'train/value_loss'? Choose from: return, success, length, eval/",
        "-y success --agent robot1": "--agent goes with",
        "-y train/value_loss --evaluations": "--evaluations goes with",
        "--log-y -o x.png": "has no positive value",
        "--table out.xlsx": "End the name with .csv, .md, .tex",
    }.items():
        assert message in refusal(f"plot {run} {flags}", capsys)
