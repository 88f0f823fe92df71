"""Demonstrations in every format, bad ones, and how a model sees them."""

import json
import pickle
import tracemalloc
import warnings
import zipfile
from pathlib import Path
from types import SimpleNamespace

import gymnasium as gym
import minari
import numpy as np
import pyarrow as pa
import pytest
import torch as th
from gymnasium import spaces
from minari.data_collector import EpisodeBuffer
from minari.dataset.minari_storage import MinariStorage
from stable_baselines3.common.vec_env import VecCheckNan, VecEnvWrapper, VecFrameStack, VecNormalize, VecTransposeImage

from sb3_ext import GAIL, PPO, Demonstrations, evaluate, make_vec_env, record
from sb3_ext.cli import main
from sb3_ext.imitation.demonstrations.episodes import Episode
from sb3_ext.imitation.demonstrations.expert import Expert
from sb3_ext.imitation.demonstrations.npz import FORMAT_VERSION
from sb3_ext.spaces.batches import map_entries, rows_of
from tests.envs import NoiseEnv, box
from tests.helpers import assert_same

FIXTURES = Path(__file__).parent / "fixtures"
IMAGE = spaces.Box(0, 255, (8, 8, 1), np.uint8)


def episodes(lengths=(3, 5, 2), dtype=np.float32):
    rng = np.random.default_rng(0)
    return [
        Episode(rng.normal(size=(n + 1, 4)).astype(dtype), rng.uniform(-1, 1, (n, 2)).astype(dtype), n < 5, rng.normal(size=n))
        for n in lengths
    ]


def with_dicts(plain):
    return [each._replace(obs={"../a b": each.obs, "z": np.arange(len(each.obs))}, rews=None) for each in plain]


def write_legacy(path, given, **changes):
    joined = {field: np.concatenate([getattr(each, field) for each in given]) for field in ("obs", "acts", "rews")}
    starts = np.cumsum([len(each.acts) for each in given])[:-1]
    infos = np.array([Bomb()] * len(joined["acts"]))
    np.savez(path, **{**joined, "infos": infos, "terminal": [each.terminal for each in given], "indices": starts, **changes})
    return path


def write_arrow(folder, given):
    columns = {field: [getattr(each, field) for each in given] for field in Episode._fields}
    columns |= {field: [[row.tolist() for row in rows] for rows in columns[field]] for field in ("obs", "acts", "rews")}
    table = pa.table({**columns, "infos": [['{"py/reduce": []}']] * len(given)})
    folder.mkdir()
    with pa.ipc.new_stream(folder / "data-0.arrow", table.schema) as writer:
        writer.write_table(table, max_chunksize=2)
    (folder / "state.json").write_text(json.dumps({"_data_files": [{"filename": "data-0.arrow"}]}))
    return folder


def write_minari(folder, given, data_format="hdf5"):
    folder.mkdir(parents=True)
    storage = MinariStorage.new(folder / "data", box(4, bound=9), box(2), data_format=data_format)
    last = [np.arange(len(each.acts)) == len(each.acts) - 1 for each in given]
    storage.update_episodes(
        EpisodeBuffer(None, None, None, each.obs, each.acts, each.rews, end & each.terminal, end & (not each.terminal))
        for each, end in zip(given, last, strict=True)
    )
    storage.update_metadata({"dataset_id": "own/noise-v0", "minari_version": minari.__version__})
    return folder


def write_padded(path, given, **changes):
    def padded(rows):
        return th.nn.utils.rnn.pad_sequence([th.tensor(each) for each in rows], batch_first=True)

    data = {"states": padded(each.obs[:-1] for each in given), "actions": padded(each.acts for each in given)}
    data |= {"rewards": padded(each.rews for each in given), "lengths": th.tensor([len(each.acts) for each in given])}
    th.save(data | changes, path)
    return path


def write_ours(path, given):
    Demonstrations(given).save(path)
    return path


class Bomb:
    def __reduce__(self):
        return pytest.fail, ("A demonstration file was unpickled.",)


SOURCES = {
    "ours": lambda folder, given: write_ours(folder / "no suffix", given),
    "legacy": lambda folder, given: write_legacy(folder / "old.npz", given),
    "arrow": lambda folder, given: write_arrow(folder / "arrow", given),
    "minari": lambda folder, given: write_minari(folder / "minari", given),
    "minari in arrow": lambda folder, given: write_minari(folder / "minari", given, "arrow") / "data",
    "minari's object": lambda folder, given: minari.MinariDataset(write_minari(folder / "minari", given) / "data"),
    "objects": lambda _, given: (SimpleNamespace(**each._asdict()) for each in given),
    "dicts of lists": lambda _, given: [{**each._asdict(), "obs": each.obs.tolist()} for each in given],
}


@pytest.mark.parametrize("kind", SOURCES)
@pytest.mark.parametrize("lengths", [(3, 5, 2), (1,)])
def test_each_source_gives_the_episodes(kind, lengths, tmp_path):
    given = episodes(lengths)
    assert_same(list(Demonstrations(SOURCES[kind](tmp_path, given))), given)


def test_a_local_minari_dataset_is_found_by_its_id(tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    metadata = write_minari(tmp_path / "own/noise-v0", episodes()) / "data/metadata.json"
    assert_same(list(Demonstrations("own/noise-v0")), episodes())
    with pytest.raises(FileNotFoundError, match="no demonstrations at own/other-v0"):
        Demonstrations("own/other-v0")
    metadata.write_text(metadata.read_text().replace("action_space", "unknown"))
    with pytest.raises(ValueError, match="would import and build the env"):
        Demonstrations("own/noise-v0")


def test_a_padded_file_loses_its_padding_and_a_short_episode_counts_as_terminated(tmp_path):
    expected = [each._replace(obs=np.concatenate([each.obs[:-1], each.obs[-2:-1]])) for each in episodes()]
    assert_same(list(Demonstrations(write_padded(tmp_path / "trajs.pt", episodes()))), expected)
    with pytest.raises(ValueError, match=r"Episode 1 .* lengths says 6"):
        Demonstrations(write_padded(tmp_path / "trajs.pt", episodes(), lengths=th.tensor([3, 6, 2])))


def test_keys_stay_text_and_the_file_has_no_pickle(tmp_path):
    given = with_dicts(episodes())
    assert_same(list(Demonstrations(path := write_ours(tmp_path / "demos.npz", given))), given)
    assert not any("/" in name for name in zipfile.ZipFile(path).namelist())
    assert all(not array.dtype.hasobject for array in np.load(path, allow_pickle=False).values())


@pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))
def test_every_format_ever_released_opens(version):
    loaded = Demonstrations(FIXTURES / f"demonstrations-{version}.npz")
    assert [(each.obs["z"].tolist(), each.acts.shape, each.terminal) for each in loaded[1:]] == [
        ([0, 1, 2, 3, 4, 5], (5, 2), False),
        ([0, 1, 2], (2, 2), True),
    ]


def test_a_list_of_files_is_merged(tmp_path):
    path = write_ours(tmp_path / "first.npz", episodes())
    assert_same(list(Demonstrations([path, Demonstrations(path), *episodes()])), episodes() * 3)


def test_a_wrapper_that_demonstrations_cannot_pass_is_named():
    class Unknown(VecEnvWrapper):
        reset = step_wait = None

    inside = VecCheckNan(VecNormalize(Unknown(make_vec_env(NoiseEnv))))
    with pytest.warns(UserWarning, match="cannot pass through Unknown") as caught:
        Expert(Demonstrations(episodes()), Unknown(inside))
    assert len(caught) == 1


def test_a_newer_format_asks_for_an_upgrade(tmp_path):
    with pytest.raises(ValueError, match="Upgrade sb3_ext"):
        Demonstrations(write_legacy(tmp_path / "new.npz", episodes(), sb3_ext_format=FORMAT_VERSION + 1))


def test_nothing_is_unpickled(tmp_path):
    (tmp_path / "old.pkl").write_bytes(pickle.dumps([Bomb()], 2))
    in_npz = write_legacy(tmp_path / "obs.npz", episodes(), obs=np.array([Bomb()]))
    for path in (tmp_path / "old.pkl", in_npz, write_padded(tmp_path / "trajs.pt", episodes(), states=Bomb())):
        with pytest.raises(ValueError, match="pickled objects, which are never read"):
            Demonstrations(path)


@pytest.mark.parametrize("kind", ["ours", "arrow", "minari", "padded"])
def test_a_file_that_was_cut_anywhere_is_refused(kind, tmp_path):
    source = write_padded(tmp_path / "trajs.pt", episodes()) if kind == "padded" else SOURCES[kind](tmp_path, episodes())
    file = source if source.is_file() else next(each for each in source.rglob("*") if each.suffix in (".arrow", ".hdf5"))
    content = file.read_bytes()
    for length in range(0, len(content) - 8, 8 * (len(content) // 800 + 1) if kind != "arrow" else 8):
        file.write_bytes(content[:length])
        with pytest.raises(ValueError, match="damaged"):
            Demonstrations(source)


def spoilt(**changes):
    first, second, third = episodes()
    return [first, second._replace(**{field: change(getattr(second, field)) for field, change in changes.items()}), third]


def set_at(step, value):
    return lambda rows: np.where(np.arange(len(rows))[:, None] == step, value, rows.astype(float))


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ([], "hold no episode"),
        (episodes((3, 0)), "Episode 1 .* acts is empty"),
        (spoilt(obs=lambda obs: obs[:-1]), "Episode 1 .* obs has 5 rows, but 5 steps need 6"),
        (spoilt(rews=lambda rews: rews[:-1]), r"Episode 1 .* rews has the shape \(4,\)"),
        (spoilt(obs=lambda obs: [*obs[:-1], obs[-1, :2]]), "Episode 1 .* obs is ragged"),
        (spoilt(acts=lambda acts: acts[:, :1]), r"Episode 1 .* acts has rows of shape \(1,\), but in episode 0"),
        (spoilt(obs=lambda obs: {"a": obs}), "Episode 1 .* obs is missing"),
        (spoilt(obs=set_at(4, np.nan)), "Episode 1 .* obs is not finite in float32 at step 4"),
        (spoilt(acts=set_at(2, -np.inf)), "Episode 1 .* acts is not finite in float32 at step 2"),
        (spoilt(obs=set_at(0, 1e300)), "Episode 1 .* obs is not finite in float32 at step 0"),
        (spoilt(acts=lambda acts: acts.astype(str)), "Episode 1 .* acts holds <U"),
        (spoilt(terminal=lambda _: [False] * 5), "Episode 1 .* terminal must be one"),
        (spoilt(terminal=lambda _: None), "Episode 1 .* terminal is missing"),
    ],
)
def test_a_bad_episode_is_named_with_its_field(given, message):
    with pytest.raises(ValueError, match=message):
        Demonstrations(given)


def test_faults_in_files_are_named_alike(tmp_path):
    with pytest.raises(ValueError, match=r"Episode 1 .* obs is ragged"):
        Demonstrations(write_arrow(tmp_path / "arrow", spoilt(obs=lambda obs: [*obs[:-2], obs[-1, :2], np.zeros(6)])))
    with pytest.raises(ValueError, match=r"Episode 2 .* obs has 2 rows"):
        Demonstrations(write_legacy(tmp_path / "old.npz", episodes(), obs=np.zeros((12, 4))))
    PPO("MlpPolicy", NoiseEnv()).save(tmp_path / "model")
    with pytest.raises(ValueError, match="holds a model"):
        Demonstrations(tmp_path / "model.zip")


@pytest.mark.parametrize(
    ("env", "given", "message"),
    [
        (NoiseEnv(box(3)), episodes(), r"obs has rows of shape \(4,\), but the env has Box"),
        (NoiseEnv(action_space=spaces.MultiDiscrete([2, 2], start=[1, 1])), episodes(), "acts lies outside"),
        (NoiseEnv(), with_dicts(episodes()), "obs has the keys"),
        (NoiseEnv(action_space=spaces.Discrete(2)), episodes(), r"acts has rows of shape \(2,\)"),
        (NoiseEnv(action_space=spaces.MultiBinary(2)), episodes(), "Episode 0 .* acts lies outside MultiBinary"),
        (
            NoiseEnv(action_space=spaces.Discrete(4)),
            [each._replace(acts=np.arange(len(each.acts))) for each in episodes()],
            r"Episode 1 .* acts lies outside Discrete\(4\) at step 4",
        ),
    ],
)
def test_demonstrations_of_other_spaces_are_refused_at_once(env, given, message):
    with pytest.raises(ValueError, match=message):
        GAIL("MlpPolicy", env, given)


def test_float64_and_discrete_actions_in_rows_of_floats_train():
    given = [each._replace(acts=np.ones((len(each.acts), 1))) for each in episodes(dtype=np.float64)]
    model = GAIL("MlpPolicy", NoiseEnv(action_space=spaces.Discrete(2)), given, n_steps=64, warmup_epochs=1).learn(64)
    assert model.demonstrations[0].obs.dtype == np.float64
    assert np.isfinite(model.rollout_buffer.rewards).all()


STACKS = {
    "normalised": (box(4), lambda env: VecNormalize(env, clip_obs=1.0)),
    "stacked after normalising": (box(4), lambda env: VecFrameStack(VecNormalize(env), 3)),
    "normalised after stacking": (box(4), lambda env: VecNormalize(VecFrameStack(env, 3))),
    "image": (IMAGE, lambda env: VecTransposeImage(VecFrameStack(env, 2))),
    "dict": (
        spaces.Dict(image=IMAGE, vector=box(2)),
        lambda env: VecTransposeImage(VecFrameStack(VecNormalize(env, norm_obs_keys=["vector"]), 2)),
    ),
}


@pytest.mark.parametrize("kind", STACKS)
def test_recorded_episodes_are_raw_and_reach_a_model_just_as_its_own_do(kind):
    space, wrap = STACKS[kind]
    env, seen = wrap(make_vec_env(lambda: NoiseEnv(space))), []
    model = PPO("MultiInputGruPolicy" if kind == "dict" else "MlpPolicy", env, n_steps=64, n_epochs=1, seed=0).learn(64)
    predict = model.predict
    model.predict = lambda obs, *rest: seen.append(map_entries(np.copy, obs)) or predict(obs, *rest)
    demonstrations = record(model, env, 4, seed=0)
    assert all(space.contains(rows_of(each.obs, row)) for each in demonstrations for row in (0, -1))
    assert len(seen) == demonstrations.n_steps
    expert = Expert(demonstrations, env)
    for step, obs in enumerate(seen):
        assert_same(expert.observations(np.array([step])), obs)


def test_frames_that_another_library_stacked_are_not_stacked_again():
    stacked = [each._replace(obs=np.tile(each.obs, 2)) for each in episodes()]
    expert = Expert(Demonstrations(stacked), VecFrameStack(make_vec_env(NoiseEnv), 2))
    assert_same(expert.observations(np.arange(3)), stacked[0].obs[:-1])


def test_recording_gives_the_episodes_of_evaluate_and_tells_terminations_from_time_limits():
    model, env = PPO("MlpPolicy", "CartPole-v1", seed=0), lambda: gym.make("CartPole-v1", max_episode_steps=18)
    demonstrations = record(model, env, 13, seed=1, deterministic=False)
    lengths = evaluate(model, env, 13, seed=1, deterministic=False).episode_lengths
    assert sorted(each.rews.sum() for each in demonstrations) == sorted(lengths)
    fallen = [abs(each.obs[-1, 2]) > np.radians(12) for each in demonstrations]
    assert [each.terminal for each in demonstrations] == fallen
    assert 0 < sum(fallen) < 13


@pytest.mark.parametrize("seed", range(5))
def test_subsampling_keeps_evenly_spaced_steps_of_whole_episodes(seed):
    lengths = np.array([100, 45, 7, 20, 63])
    expert = Expert(Demonstrations(episodes(lengths)), make_vec_env(NoiseEnv))
    steps, _ = expert.subsample(4, 20, np.random.default_rng(seed))
    chosen = np.unique(expert.episodes_at(steps))
    assert len(chosen) == 4
    for number in chosen:
        times = expert.times_at(steps[expert.episodes_at(steps) == number])
        assert times[0] < 20
        assert times.tolist() == [times[0] + 20 * index for index in range(max(lengths[number] // 20, 1))]


@pytest.mark.parametrize("length", [20, 1000])
def test_loading_takes_little_more_than_twice_the_raw_bytes(length, tmp_path):
    given = [Episode(np.zeros((length + 1, 4), np.float32), np.zeros(length, int), False)] * (100_000 // length)
    path = write_ours(tmp_path / "demos.npz", given)
    tracemalloc.start()
    assert Demonstrations(path).n_steps == 100_000
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2.5 * len(given) * (given[0].obs.nbytes + given[0].acts.nbytes)


def test_the_command_records_a_run_and_gail_trains_on_the_file(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    small = ["--env", "Pendulum-v1", "-n", "64", "--eval-freq", "-1", "-params", "n_envs:1", "n_steps:64"]
    assert main(["train", *small]) == 0
    command = ["record", "logs/ppo/Pendulum-v1_1", "--episodes", "2", "-o", "my demos/expert.npz"]
    assert [main(command), main(command), main([*command, "--overwrite"])] == [0, 2, 0]
    np.testing.assert_allclose(np.hypot(*Demonstrations("my demos/expert.npz")[1].obs.T[:2]), 1, rtol=1e-5)
    capsys.readouterr()
    for given, message in {"n_epochs:1": "GAIL needs demonstrations", "demonstrations:none.npz": "no demonstrations"}.items():
        assert main(["train", "--algo", "gail", *small, given]) == 2
        assert message in capsys.readouterr().err
    assert not any(Path("logs/gail").iterdir())
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        assert main(["train", "--algo", "gail", *small, "demonstrations:my demos/expert.npz"]) == 0
    Path("my demos/expert.npz").unlink()
    assert main(["eval", "logs/gail/Pendulum-v1_1", "--episodes", "1"]) == 0
