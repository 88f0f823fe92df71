"""Nothing that a release offered goes away. Additions pass."""

from importlib.util import find_spec

import pytest

from sb3_ext import make_vec_env
from tests.release import RELEASES, api, commands, outputs, read_yaml
from tests.release.comparison import losses


def each_release(cases_of):
    """Parameters for the cases that ``cases_of`` finds in each release's folder."""
    return [pytest.param(release, case, id=f"{release.name}-{case}") for release in RELEASES for case in cases_of(release)]


def assert_nothing_lost(pinned, current):
    lost = list(losses(pinned, current))
    assert not lost, "\n".join(lost)


@pytest.fixture(params=RELEASES, ids=lambda release: release.name)
def pins(request):
    return lambda name: read_yaml(request.param / name)


def test_the_first_release_is_pinned():
    assert "release-0.3.0" in [release.name for release in RELEASES]


def test_names_keep_their_arguments_defaults_and_methods(pins):
    assert_nothing_lost(pins("names.yml"), api.describe_names(api.all_members))


def test_objects_keep_their_attributes(pins):
    pinned = pins("attributes.yml")
    examples = api.example_objects()
    current = {label: [name for name in names if hasattr(examples[label], name)] for label, names in pinned.items()}
    assert_nothing_lost(pinned, current)


def test_commands_keep_their_flags_defaults_and_choices(pins):
    assert_nothing_lost(pins("commands.yml"), commands.describe_commands())


def test_the_package_keeps_its_configs_sections_and_extras(pins):
    assert_nothing_lost(pins("package.yml"), commands.describe_package())


def test_shipped_variants_are_found_by_their_bare_names(pins, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    algorithms = {path.stem for release in RELEASES for path in release.glob("configs/*.yml")}
    variants = [name for name in pins("package.yml")["configs"] if name.removesuffix(".yml") not in algorithms]
    assert variants
    for name in variants:
        commands.run("check", name, "--algo", name.rpartition("_")[0])


@pytest.mark.parametrize(
    ("release", "algo"), each_release(lambda path: sorted(each.stem for each in path.glob("configs/*.yml")))
)
def test_an_algorithm_keeps_its_name_and_its_config_keys(release, algo):
    printed, _ = commands.run("check", release / "configs" / f"{algo}.yml", "--algo", algo)
    assert "valid" in printed


@pytest.mark.parametrize(("release", "algo"), each_release(lambda path: (path / "configs/stock.txt").read_text().split()))
def test_an_algorithm_keeps_its_stock_form(release, algo, tmp_path):
    (tmp_path / "config.yml").write_text("n_timesteps: 100\n")
    printed, _ = commands.run("check", tmp_path / "config.yml", "--algo", algo, "--stock")
    assert "valid" in printed


@pytest.mark.parametrize(("release", "env_id"), each_release(lambda path: read_yaml(path / "envs.yml")["built"]))
def test_an_env_id_builds_the_same_kind_of_env(release, env_id):
    assert_nothing_lost(read_yaml(release / "envs.yml")["built"][env_id], api.describe_env(env_id))


@pytest.mark.parametrize(("release", "env_id"), each_release(lambda path: read_yaml(path / "envs.yml")["without simulator"]))
def test_an_env_id_without_its_simulator_is_still_known(release, env_id):
    simulator = api.ABSENT_SIMULATORS[env_id]
    if find_spec(simulator) is not None:
        pytest.skip(f"{simulator} is installed.")
    with pytest.raises(ImportError, match=simulator):  # An unknown id raises Gymnasium's error instead.
        make_vec_env(env_id)


@pytest.mark.parametrize(("release", "name"), each_release(lambda path: read_yaml(path / "log_keys.yml")))
def test_a_run_keeps_its_log_keys(release, name, tmp_path):
    assert_nothing_lost(read_yaml(release / "log_keys.yml")[name], outputs.log_keys(name, tmp_path))


def test_json_output_keeps_its_keys(pins, tmp_path):
    assert_nothing_lost(pins("json.yml"), outputs.describe_json(tmp_path))


def test_a_run_folder_keeps_its_files_and_their_keys(pins, tmp_path):
    assert_nothing_lost(pins("run_files.yml"), outputs.describe_run_files(tmp_path))


def test_a_study_keeps_its_files_and_columns(pins, tmp_path):
    assert_nothing_lost(pins("study_files.yml"), outputs.describe_study_files(tmp_path))
