"""Other people's algorithms, from their registration to every command."""

import subprocess
import sys
import zipfile
from importlib import import_module
from pathlib import Path

import pytest
import stable_baselines3 as sb3
from stable_baselines3.common.utils import LinearSchedule

import sb3_ext
from sb3_ext import load, register_algorithm
from sb3_ext.cli import main
from sb3_ext.core import registry
from sb3_ext.core.built_in import BUILT_IN
from sb3_ext.core.entry import class_from
from sb3_ext.core.signatures import arguments_of
from sb3_ext.persistence.model_file import ModelFile
from tests.helpers import assert_same, start_command, weights
from tests.test_cli import in_empty_folder  # noqa: F401

MODULE = "tests.outside_algorithm"
RUN = f"--algo cooling_ppo --env CartPole-v1 --gym-packages {MODULE} --seed 0 --verbose 0"


def forget_outside_entries(monkeypatch):
    monkeypatch.setattr(registry, "_entries", dict(BUILT_IN))
    monkeypatch.delitem(sys.modules, MODULE, raising=False)


@pytest.fixture(autouse=True)
def only_built_in_entries(monkeypatch):
    import_module(MODULE)  # So that later tests get back this module together with its entry.
    forget_outside_entries(monkeypatch)


@pytest.fixture
def cooling_ppo(only_built_in_entries):
    return import_module(MODULE).CoolingPPO


def in_new_process(command):
    process = start_command(*command.split())
    process.join()
    assert process.exitcode == 0


def install_entry_point(monkeypatch, line):
    folder = Path("site/plugin-1.0.dist-info")
    folder.mkdir(parents=True)
    (folder / "METADATA").write_text("Metadata-Version: 2.1\nName: plugin\nVersion: 1.0\n")
    (folder / "entry_points.txt").write_text(f"[sb3_ext.algorithms]\n{line}\n")
    monkeypatch.syspath_prepend(folder.parent.absolute())


@pytest.mark.parametrize("entry", BUILT_IN.values(), ids=BUILT_IN)
def test_a_built_in_entry_names_only_what_its_class_has(entry):
    cls = registry.algorithm_class(entry.name)
    assert registry.entry_of(cls) is entry
    assert {*entry.ranges, *entry.schedules} <= arguments_of(cls).keys()
    assert set(entry.adjustable) - {"noise_std"} <= arguments_of(cls).keys()
    assert all(class_from(source).__name__ == alias for alias, source in entry.aliases.items())


def test_registering_and_help_import_no_torch():
    code = "import sys, sb3_ext.cli; sb3_ext.register_algorithm; sb3_ext.cli.arguments.algorithm_names()"
    subprocess.run([sys.executable, "-c", f"{code}; assert 'torch' not in sys.modules"], check=True)


def test_a_run_trains_resumes_exactly_and_is_scored_in_new_processes():
    in_new_process(f"train {RUN} --save-freq 32 --eval-freq -1")
    run = Path("logs/cooling_ppo/CartPole-v1_1")
    (run / "CartPole-v1.zip").rename("unbroken.zip")
    (run / "rl_model_64_steps.zip").unlink()
    in_new_process(f"train --resume {run}")
    in_new_process(f"eval {run} --episodes 1")
    assert main(["eval", "unbroken.zip", "--episodes", "1", "--gym-packages", MODULE]) == 0
    resumed = load(run / "CartPole-v1.zip")
    assert type(resumed) is import_module(MODULE).CoolingPPO
    assert_same(weights(resumed), weights(load("unbroken.zip")))


def test_tune_searches_the_registered_space_in_its_workers():
    sizes = "--n-trials 2 --n-finalists 1 --n-final-seeds 1 --eval-episodes 1 --n-evaluations 1 --no-optim-plots"
    assert main(f"tune {RUN} {sizes}".split()) == 0
    (report,) = Path("logs/cooling_ppo").glob("*.csv")
    assert "temperature" in report.read_text()
    assert "gamma" not in report.read_text()


def test_check_reads_the_entrys_ranges_and_schedules(capsys):
    path = Path("cooling_ppo.yml")
    path.write_text("good:\n  temperature: lin_0.5\n  note: text\nbad:\n  temperature: 2\n  patience: 0\n")
    assert main(["check", str(path), "--gym-packages", MODULE]) == 2
    assert capsys.readouterr().err.splitlines() == [
        "sb3-ext: error: cooling_ppo.yml:5: temperature must be between 0 and 1, not 2.",
        "sb3-ext: error: cooling_ppo.yml:6: patience must be at least 1, not 0.",
    ]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"temperature": 2}, "temperature must be between 0 and 1, not 2"),
        ({"temperature": LinearSchedule(2, 0, 1)}, "temperature must be between 0 and 1"),
        ({"temperature": float("nan")}, "temperature must be"),
        ({"patience": 1.5}, "patience must be a whole number from 1, not 1.5"),
    ],
)
def test_a_constructor_checks_the_ranges_of_its_nearest_entry(cooling_ppo, arguments, message):
    for cls in (cooling_ppo, type("Unregistered", (cooling_ppo,), {})):
        with pytest.raises(ValueError, match=message):
            cls("MlpPolicy", "CartPole-v1", **arguments)


def test_an_argument_that_is_stored_late_is_checked_before_training():
    class Late(sb3_ext.A2C):
        def __init__(self, *args, share=0.5, **kwargs):
            super().__init__(*args, **kwargs)
            self.share = share

    register_algorithm("late", Late, ranges={"share": (0, 1)})
    with pytest.raises(ValueError, match="share must be between 0 and 1, not 2"):
        Late("MlpPolicy", "CartPole-v1", share=2).learn(5)


def test_a_drop_in_takes_what_sb3_takes_although_a_config_would_not():
    assert sb3_ext.PPO("MlpPolicy", "CartPole-v1", gamma=1.01).gamma == 1.01


def test_an_action_space_outside_the_entry_is_refused(cooling_ppo):
    with pytest.raises(ValueError, match="CoolingPPO needs Discrete actions, but the env has Box"):
        cooling_ppo("MlpPolicy", "Pendulum-v1")


def test_a_file_holds_aliases_and_schedules_as_plain_data(cooling_ppo):
    features = import_module(MODULE).CoolingFeatures
    policy_kwargs = {"features_extractor_class": features}
    model = cooling_ppo("MlpPolicy", "CartPole-v1", temperature=LinearSchedule(0.5, 0, 1), policy_kwargs=policy_kwargs)
    model.save("model")
    assert ModelFile.read("model").manifest["schedules"]["temperature"]["start"] == 0.5
    assert MODULE.encode() not in zipfile.ZipFile("model.zip").read("data")
    assert type(load("model").policy.features_extractor) is features


def test_a_file_whose_algorithm_is_not_registered_is_refused_with_the_cure(cooling_ppo, monkeypatch, capsys):
    cooling_ppo("MlpPolicy", "CartPole-v1").save("model")
    forget_outside_entries(monkeypatch)
    with pytest.raises(ValueError, match=f"'cooling_ppo', which is not registered. Import {MODULE} first"):
        load("model")
    assert main(["eval", "model.zip"]) == 2
    assert f"--gym-packages {MODULE}" in capsys.readouterr().err
    assert MODULE not in sys.modules


def test_an_entry_point_is_listed_at_once_and_imported_on_demand(monkeypatch):
    install_entry_point(monkeypatch, f"cooling_ppo = {MODULE}")
    assert "cooling_ppo" in registry.algorithm_names()
    assert MODULE not in sys.modules
    assert main(["train", "--algo", "cooling_ppo", "--env", "CartPole-v1", "--eval-freq", "-1", "--verbose", "0"]) == 0
    forget_outside_entries(monkeypatch)
    assert type(load("logs/cooling_ppo/CartPole-v1_1/CartPole-v1.zip")).__name__ == "CoolingPPO"


@pytest.mark.parametrize(("module", "message"), [("json", "does not register it"), ("no_such_module", "cannot be imported")])
def test_a_broken_entry_point_is_named(module, message, monkeypatch, capsys):
    install_entry_point(monkeypatch, f"broken = {module}")
    assert main(["train", "--algo", "broken", "--env", "CartPole-v1"]) == 2
    assert f"'broken' in {module}, which {message}" in capsys.readouterr().err


class Mine(sb3_ext.A2C):
    pass


@pytest.mark.parametrize(
    ("name", "cls", "more", "message"),
    [
        ("ppo", Mine, {}, "'ppo' is taken by PPO in sb3_ext. Choose another"),
        ("other_ppo", sb3_ext.PPO, {}, "PPO is registered as 'ppo' already"),
        ("My PPO", Mine, {}, "lower-case letters"),
        ("mine", dict, {}, "subclass of SB3's BaseAlgorithm"),
        ("mine", Mine, {"ranges": {"gama": (0, 1)}}, "no argument 'gama'. Did you mean 'gamma'"),
        ("mine", Mine, {"ranges": {"gamma": 1}}, r"must be \(lowest, highest\)"),
        ("mine", Mine, {"ranges": {"gamma": (1, 0)}}, "is empty"),
    ],
)
def test_a_bad_registration_is_refused(name, cls, more, message):
    with pytest.raises((ValueError, TypeError), match=message):
        register_algorithm(name, cls, **more)
    assert registry.registered_entries() == list(BUILT_IN.values())


def test_a_module_that_is_imported_again_replaces_its_own_entry(cooling_ppo):
    del sys.modules[MODULE]
    assert import_module(MODULE).CoolingPPO is registry.algorithm_class("cooling_ppo")


def test_a_subclass_of_sb3s_own_class_trains_from_a_file_and_inherits_its_search_space():
    Path("own.yml").write_text("default:\n  n_timesteps: 10\n")
    cls = type("Plain", (sb3.A2C,), {})
    register_algorithm("plain", cls, config="own.yml")
    assert registry.entry_named("plain").search_space == BUILT_IN["a2c"].search_space
    assert main(["train", "--algo", "plain", "--env", "CartPole-v1", "--eval-freq", "-1", "--verbose", "0"]) == 0
    assert type(load("logs/plain/CartPole-v1_1/CartPole-v1.zip")) is cls


@pytest.mark.parametrize("name", ["sac", "td3", "tqc"])
def test_a_name_that_we_share_with_sb3_means_ours_unless_stock_is_asked_for(name):
    words = f"train --algo {name} --env Pendulum-v1 -n 2 --eval-freq -1 --verbose 0 -params buffer_size:10".split()
    assert main(words) == 0
    assert main([*words, "--stock"]) == 0
    ours = getattr(sb3_ext, name.upper())
    assert type(load(f"logs/{name}/Pendulum-v1_1/Pendulum-v1.zip")) is ours
    assert type(load(f"logs/{name}/Pendulum-v1_2/Pendulum-v1.zip")) is ours.__bases__[0]


def test_the_noise_of_a_config_takes_a_range_though_it_is_no_argument(capsys):
    quiet = type("Quiet", (sb3_ext.TD3,), {})
    register_algorithm("quiet", quiet, ranges={"noise_std": (0, 1)})
    quiet("MlpPolicy", "Pendulum-v1", buffer_size=10)
    Path("quiet.yml").write_text("default:\n  noise_type: normal\n  noise_std: 2\n")
    assert main(["check", "quiet.yml", "--algo", "quiet"]) == 2
    assert "noise_std must be between 0 and 1, not 2" in capsys.readouterr().err
