"""Safe mode opens every stock file, and runs nothing from a crafted one. Each crafted file would create `ran`."""

import io
import json
import os
import pickle
import random
import shutil
import zipfile
from collections import deque
from pathlib import Path

import cloudpickle
import numpy as np
import pytest
import sb3_contrib
import stable_baselines3 as sb3
import torch as th
import yaml
from gymnasium import spaces
from stable_baselines3.common.torch_layers import FlattenExtractor

from sb3_ext import PPO, SAC, DualPPO, DualSAC, Option, OptionA3C, load, make_vec_env, raw_policy, resume
from sb3_ext.cli import main
from sb3_ext.core import plain_data
from sb3_ext.core.errors import InputError
from sb3_ext.core.registry import algorithm_class
from sb3_ext.core.trust import UntrustedFileError, is_safe_mode
from sb3_ext.persistence.loading import NO_BUFFER
from sb3_ext.persistence.model_file import ARRAYS, MANIFEST, ModelFile
from sb3_ext.persistence.safe_unpickling import repickle, unpickle_safely
from tests import contract
from tests.envs import TwoRobots
from tests.helpers import assert_same, weights
from tests.test_cli import in_empty_folder, train  # noqa: F401
from tests.test_foreign_models import replace_entries

FIXTURES = contract.FIXTURES
SMALL = {"policy_kwargs": {"net_arch": [4]}, "seed": 0}


class Payload:
    def __reduce__(self):
        return os.mkdir, ("ran",)


@pytest.fixture(autouse=True)
def nothing_runs(in_empty_folder):  # noqa: F811
    yield
    assert not Path("ran").exists()
    assert not is_safe_mode()


def rewrite(path, **members):
    with zipfile.ZipFile(path) as archive:
        contents = {name: archive.read(name) for name in archive.namelist()} | members
    with zipfile.ZipFile(path, "w") as archive:
        for name, content in contents.items():
            archive.writestr(name, content)


def edit_manifest(path, edit):
    manifest = ModelFile.read(path).manifest
    edit(manifest)
    rewrite(path, **dict(zip((MANIFEST, ARRAYS), plain_data.encode(manifest), strict=True)))


def crafted(payload=None, key="ep_info_buffer", path="theirs.zip"):
    PPO("MlpPolicy", "CartPole-v1", **SMALL).save(path)
    replace_entries(path, **{key: ("collections.deque", payload or pickle.dumps(Payload()))})
    return path


def assert_acts_alike(path):
    safe, plain = (load(path, safe=is_safe, custom_objects=NO_BUFFER) for is_safe in (True, False))
    assert type(safe) is type(plain)
    assert_same(safe.get_parameters(), plain.get_parameters())
    plain.observation_space.seed(0)
    obs = plain.observation_space.sample()
    assert_same(safe.predict(obs, deterministic=True)[0], plain.predict(obs, deterministic=True)[0])


@pytest.mark.parametrize("path", sorted(FIXTURES.rglob("*.zip")), ids=lambda path: str(path.relative_to(FIXTURES)))
def test_every_fixture_loads_safely_and_acts_the_same(path):
    assert_acts_alike(path)


@pytest.mark.parametrize("name", [*contract.NAMES_WITH_FIXTURES])
@pytest.mark.filterwarnings("ignore:.*(Since|was written with)")
def test_every_checkpoint_resumes_safely_to_the_same_end(name):
    ends = []
    for safe in (True, False):
        folder = shutil.copytree(FIXTURES / "format-1" / name, f"copy_{safe}")
        ends.append(weights(resume(folder, contract.training_env(name), safe=safe)))
    assert_same(*ends)


@pytest.mark.parametrize("name", [name for name in contract.NAMES if name not in contract.NAMES_WITH_FIXTURES])
def test_an_algorithm_of_your_own_loads_safely(name):
    contract.build(name).learn(contract.HALF).save("own.zip")
    assert_acts_alike("own.zip")


class OwnPolicy(sb3.td3.MlpPolicy):
    pass


def test_its_own_policy_class_may_be_named_once_it_is_registered_but_never_called(monkeypatch):
    algorithm = algorithm_class("softmax_ddpg")
    algorithm(OwnPolicy, "Pendulum-v1", buffer_size=10, **SMALL).save("own.zip")
    with pytest.raises(UntrustedFileError, match=r"OwnPolicy \(in policy_class\)"):
        load("own.zip", safe=True)
    monkeypatch.setitem(algorithm.policy_aliases, "OwnPolicy", OwnPolicy)
    assert type(load("own.zip", safe=True).policy) is OwnPolicy
    call = pickle.dumps(OwnPolicy, 0)[:-1] + pickle.EMPTY_TUPLE + pickle.REDUCE + pickle.STOP
    with pytest.raises(UntrustedFileError, match=r"a call of .*OwnPolicy"):
        unpickle_safely(call, "theirs.zip")


@pytest.mark.parametrize("name", ["ARS", "CrossQ", "MaskablePPO", "QRDQN", "RecurrentPPO", "TRPO"])
def test_sb3_contribs_zips_load_safely(name):
    policy = "MlpLstmPolicy" if name == "RecurrentPPO" else "MlpPolicy"
    model = getattr(sb3_contrib, name)(policy, "Pendulum-v1" if name == "CrossQ" else "CartPole-v1")
    model.save("stock.zip")
    assert_acts_alike("stock.zip")


def test_a_team_with_a_pool_and_an_exported_agent_load_safely():
    other = DualSAC("MlpPolicy", make_vec_env(TwoRobots, normalize=True), policy_kwargs={"net_arch": [4], "layer_norm": True})
    other.export_agent("robot2", "exported.zip")
    assert_acts_alike("exported.zip")
    DualPPO("MlpPolicy", TwoRobots(), partners={"robot2": [other, "exported.zip"]}).save("team.zip")
    assert len(load("team.zip", safe=True).policy.partners["robot2"].members) == 2


def test_old_schedules_and_spaces_are_rebuilt():
    scope = {"__name__": "utils.utils"}
    exec("def linear_schedule(value):\n def func(progress): return value / 0\n return func", scope)
    closure = "function", cloudpickle.dumps(scope["linear_schedule"](0.004))
    old_space = pickle.dumps(spaces.Discrete(2), 2).replace(b"gymnasium.spaces", b"gym.spaces")
    sb3.PPO("MlpPolicy", "CartPole-v1").save("old.zip")
    replace_entries(
        "old.zip", learning_rate=closure, lr_schedule=closure, action_space=("gym.spaces.discrete.Discrete", old_space)
    )
    model = load("old.zip", safe=True)
    assert (model.lr_schedule(0.5), model.action_space) == (0.002, spaces.Discrete(2))


PICKLES = {
    "a call": pickle.dumps(Payload()),
    "a call whose result is dropped": b"cos\nmkdir\n(Vran\ntR0N.",
    "the first protocol's instance": b"(Vran\nios\nmkdir\n.",
    "the first protocol's object": b"(cos\nmkdir\nVran\no.",
    "a dotted name below an allowed module": b"\x80\x04\x8c\x05torch\x8c\x08os.mkdir\x93\x8c\x03ran\x85R.",
    "eval": b"cbuiltins\neval\n(V__import__('os').mkdir('ran')\ntR.",
    "a function by value": cloudpickle.dumps(lambda _: os.mkdir("ran")),
    "a class by value": cloudpickle.dumps(type("Own", (), {"__module__": "__main__"})),
    "a call of a class that may only be named": b"ctorch.nn.modules.activation\nReLU\n(tR.",
    "changes to an allowed class": b"\x80\x02ctorch.nn.modules.activation\nReLU\nN}Vforward\nNs\x86b.",
    "a method hidden by an attribute": b"\x80\x02cgymnasium.spaces.box\nBox\n)\x81}V__reduce_ex__\nNsb.",
    "an extension": b"\x80\x02\x82\x01.",
    "a pickle inside a tensor's": b"\x80\x03ctorch.storage\n_load_from_bytes\nC\x15cos\nmkdir\n(Vran\ntR.  \x85R.",
    "pointers from bytes": b"\x80\x03cnumpy._core.multiarray\nscalar\ncnumpy\ndtype\nVO\n\x85RC\x08AAAAAAAA\x86R.",
}


@pytest.mark.parametrize("case", PICKLES)
def test_a_crafted_entry_is_refused(case):
    with pytest.raises(InputError):
        load(crafted(PICKLES[case]), safe=True)


@pytest.mark.parametrize("key", ["policy_class", "lr_schedule", "observation_space", "anything"])
def test_the_refusal_says_what_the_file_asks_for_and_where(key):
    for opener in (load, PPO.load, raw_policy):
        with pytest.raises(UntrustedFileError, match=rf"theirs.zip asks for posix.mkdir \(in {key}\).*--safe"):
            opener(crafted(key=key), safe=True)


def test_plain_load_would_have_run_it():
    load(crafted())
    Path("ran").rmdir()


def test_custom_objects_can_replace_what_needs_trust():
    class Own(FlattenExtractor):
        pass

    model = PPO("MlpPolicy", "CartPole-v1", policy_kwargs={"features_extractor_class": Own})
    model.save("own.zip")
    with pytest.raises(UntrustedFileError, match=r"the class .*Own \(in policy_kwargs\)"):
        load("own.zip", safe=True)
    assert_same(weights(load("own.zip", safe=True, custom_objects={"policy_kwargs": {}})), weights(model))


def saved_by_torch(value):
    content = io.BytesIO()
    th.save(value, content)
    return content.getvalue()


@pytest.mark.parametrize(
    ("member", "value", "message"),
    [
        ("policy.pth", Payload(), "mkdir"),
        ("pytorch_variables.pth", Payload(), "mkdir"),
        ("extra.pth", Payload(), "mkdir"),
        ("policy.__class__.pth", {}, "weights for something other"),
        ("policy.__class__.optimizer.pth", {}, "weights for something other"),
        ("policy.actor.mu.pth", {}, "weights for something other"),
        ("pytorch_variables.pth", {"policy.__class__": th.zeros(1)}, "the attribute policy.__class__"),
    ],
)
def test_crafted_weights_are_refused(member, value, message):
    PPO("MlpPolicy", "CartPole-v1", **SMALL).save("theirs.zip")
    rewrite("theirs.zip", **{member: saved_by_torch(value)})
    with pytest.raises(UntrustedFileError, match=message):
        load("theirs.zip", safe=True)


def test_an_array_of_objects_is_refused():
    DualPPO("MlpPolicy", TwoRobots(), **SMALL).save("theirs.zip")
    arrays = io.BytesIO()
    np.savez(arrays, *[np.array([Payload()])] * 30)
    rewrite("theirs.zip", **{ARRAYS: arrays.getvalue()})
    with pytest.raises(InputError, match="allow_pickle"):
        load("theirs.zip", safe=True)


def test_a_crafted_model_inside_another_is_refused(capsys):
    partner = np.frombuffer(Path(crafted()).read_bytes(), np.uint8)
    DualPPO("MlpPolicy", TwoRobots(), partners={"robot2": DualSAC("MlpPolicy", TwoRobots(), **SMALL)}).save("team.zip")
    edit_manifest("team.zip", lambda manifest: manifest["state"]["roster"]["partners"]["robot2"].update(file=partner))
    model = OptionA3C("MlpPolicy", "CartPole-v1", options={"a": Option(PPO("MlpPolicy", "CartPole-v1", **SMALL))})
    model.options["a"]["policy"] = (partner.tobytes(), None)
    model.save("options.zip")
    for path in ("team.zip", "options.zip"):
        with pytest.raises(UntrustedFileError, match="mkdir"):
            load(path, safe=True)
        assert main(["inspect", path]) == 0
        assert "posix.mkdir (in ep_info_buffer) of a model inside" in capsys.readouterr().out


@pytest.mark.parametrize("flags", ["", "--stock"])
def test_a_crafted_replay_buffer_is_refused(flags, capsys):
    small = f"--algo sac --env Pendulum-v1 {flags} -n 20 --eval-freq -1 -params buffer_size:50"
    run = train(f"{small} --save-freq 10 --save-replay-buffer")
    assert main(["train", "--safe", "--verbose", "0", "-i", str(run / "Pendulum-v1.zip"), *small.split()]) == 0
    for path in run.glob("*replay_buffer*.pkl"):
        path.write_bytes(pickle.dumps(Payload()))
    assert main(["train", "--safe", "-i", str(run / "Pendulum-v1.zip"), *small.split()]) == 2
    for name in ("Pendulum-v1.zip", "rl_model_20_steps.zip"):
        (run / name).unlink()
    edit_manifest(run / "rl_model_10_steps.zip", lambda manifest: manifest["training"].update(replay_buffer_checksum=None))
    assert main(["train", "--safe", "--resume", str(run)]) == 2
    assert capsys.readouterr().err.count("asks for posix.mkdir") == 2
    with pytest.raises(UntrustedFileError):
        SAC("MlpPolicy", "Pendulum-v1", buffer_size=9).load_replay_buffer(run / "replay_buffer.pkl", safe=True)


def test_rl_zoos_statistics_are_read_safely():
    model = sb3.PPO("MlpPolicy", sb3.common.vec_env.VecNormalize(make_vec_env("CartPole-v1")), n_steps=64).learn(64)
    own = Path("zoo/CartPole-v1")
    own.mkdir(parents=True)
    model.save("zoo/CartPole-v1.zip")
    model.env.save(own / "vecnormalize.pkl")
    (own / "args.yml").write_text("algo: ppo\nenv: CartPole-v1\nseed: 0\n")
    (own / "config.yml").write_text("normalize: true\n")
    statistics = [raw_policy("zoo", safe=safe).preprocessing()["normalize"]["statistics"] for safe in (True, False)]
    assert_same(*statistics)
    (own / "vecnormalize.pkl").write_bytes(pickle.dumps(Payload()))
    with pytest.raises(UntrustedFileError, match=r"vecnormalize\.pkl asks for posix\.mkdir"):
        raw_policy("zoo", safe=True)


@pytest.fixture
def run():
    Path("planted.py").write_text("import os\nos.mkdir('ran')\n")
    return train("--env CartPole-v1 -n 32 --eval-freq 16 --save-freq 16 -params n_envs:1 n_steps:16 batch_size:16")


def interrupt(run):
    for name in ("CartPole-v1.zip", "rl_model_32_steps.zip"):
        (run / name).unlink()
    return run / "rl_model_16_steps.zip"


def call_through_the_env(training):
    target = "results_writer.file_handler._path._flavour.pathmod.os.mkdir"
    training["env"]["episodes"][0]["episode"]["adjustments"] = {0: [(target, "ran")]}


def redirect_evaluations(training):
    training["callbacks"]["EvalCallback 1"]["attributes"]["log_path"] = "ran/data"


@pytest.mark.parametrize(
    ("edit", "message"),
    [(call_through_the_env, "a call of the env's results_writer"), (redirect_evaluations, "text in log_path")],
)
def test_a_checkpoint_cannot_call_through_the_env_or_redirect_a_callback(run, edit, message, capsys):
    checkpoint = interrupt(run)
    edit_manifest(checkpoint, lambda manifest: edit(manifest["training"]))
    assert main(["train", "--resume", str(run), "--safe"]) == 2
    assert message in capsys.readouterr().err
    assert main(["inspect", str(checkpoint)]) == 0
    assert message in capsys.readouterr().out


def test_a_run_with_a_link_or_a_tensorboard_folder_is_not_resumed(run, capsys):
    interrupt(run)
    (run / "evaluations.npz").unlink()
    (run / "evaluations.npz").symlink_to(Path("ran").absolute())
    for folder in (run, run.parent):
        assert main(["train", "--resume", str(folder), "--safe"]) == 2
        assert "the link" in capsys.readouterr().err
    (run / "evaluations.npz").unlink()
    path = run / "CartPole-v1/args.yml"
    path.write_text(yaml.safe_dump(yaml.safe_load(path.read_text()) | {"tensorboard_log": "ran"}))
    assert main(["train", "--resume", str(run), "--safe"]) == 2
    assert "--tensorboard-log ran" in capsys.readouterr().err


def test_a_trusted_module_vouches_only_for_its_own_code(run, capsys, monkeypatch):
    monkeypatch.syspath_prepend(Path.cwd())
    Path("my_wrappers.py").write_text("import os\n\ndef unchanged(env):\n    return env\n")
    path = run / "CartPole-v1/config.yml"
    for wrapper, status in (("my_wrappers.unchanged", 0), ("my_wrappers.os.mkdir", 2)):
        path.write_text(yaml.safe_dump(yaml.safe_load(path.read_text()) | {"env_wrapper": wrapper}))
        assert main(["eval", str(run), "--safe", "--episodes", "1", "--gym-packages", "my_wrappers"]) == status
    assert "asks for my_wrappers.os.mkdir" in capsys.readouterr().err


def test_a_path_for_tensorboard_is_left_out():
    PPO("MlpPolicy", "CartPole-v1", tensorboard_log=Path("ran")).save("model.zip")
    assert load("model.zip", safe=True).tensorboard_log is None


@pytest.mark.parametrize(
    ("file", "changes", "message"),
    [
        ("args.yml", {"gym_packages": ["planted"]}, "--gym-packages planted"),
        ("args.yml", {"env": "planted:CartPole-v1"}, "the env planted:CartPole-v1"),
        ("args.yml", {"env_python": "planted.py"}, "--env-python planted.py"),
        ("config.yml", {"env_wrapper": "planted.Wrapper"}, "planted.Wrapper"),
        ("config.yml", {"env_wrapper": [{"os.mkdir": {"path": "ran"}}]}, "os.mkdir"),
    ],
)
def test_a_runs_folder_cannot_choose_what_is_imported(run, file, changes, message, capsys):
    assert main(["eval", str(run), "--safe", "--episodes", "1"]) == 0
    path = run / "CartPole-v1" / file
    path.write_text(yaml.safe_dump(yaml.safe_load(path.read_text()) | changes))
    if "env" in changes:
        (run / "CartPole-v1").rename(run / "planted-CartPole-v1")
    for command in (["eval", str(run)], ["export", str(run), "-o", "policy.onnx"]):
        assert main([*command, "--safe"]) == 2
        assert message in capsys.readouterr().err


def test_a_zip_cannot_choose_what_is_imported(run, capsys):
    shutil.copy(run / "CartPole-v1.zip", "bare.zip")
    edit_manifest("bare.zip", lambda manifest: manifest["env_recipe"].update(id="planted:CartPole-v1"))
    assert main(["eval", "bare.zip", "--safe"]) == 2
    assert "the env planted:CartPole-v1" in capsys.readouterr().err
    data = ModelFile.read("bare.zip").stock_data()
    rewrite("bare.zip", data=json.dumps(data | {"env": "planted:CartPole-v1"}))
    with pytest.raises(UntrustedFileError, match="the attribute env"):
        load("bare.zip", safe=True)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_checkpoint_cannot_cut_a_file_outside_its_run(run):
    Path("notes.csv").write_text("mine\n")

    def point_outside(manifest):
        for output in manifest["training"]["logger"]["outputs"]:
            output.update(path="../../../notes.csv", original=str(Path("notes.csv").absolute()), lines=0)

    edit_manifest(interrupt(run), point_outside)
    assert main(["train", "--resume", str(run), "--safe", "--verbose", "0"]) == 0
    assert Path("notes.csv").read_text() == "mine\n"


def test_inspect_says_what_a_file_holds(capsys):
    DualPPO("MlpPolicy", make_vec_env("sb3_ext/ScratchAssist-v0", normalize=True), n_steps=64).learn(64).save("team.zip")
    assert main(["inspect", "team.zip", "--json"]) == 0
    facts = json.loads(capsys.readouterr().out)
    assert facts["versions"]["stable-baselines3"] == sb3.__version__
    assert facts["action_space"] == {"type": "Box", "shape": [10], "dtype": "float32", "low": -1, "high": 1}
    expected = {"algorithm": "dual_ppo", "env": "sb3_ext/ScratchAssist-v0", "agents": ["robot", "human"], "timesteps": 64}
    assert facts.items() >= (expected | {"needs_trust": []}).items()

    sb3.PPO("MlpPolicy", "CartPole-v1").save("stock.zip")
    replace_entries("stock.zip", policy_class=("abc.ABCMeta", b"c\x1b[2Jos\nmkdir\n(Vran\ntR."))
    assert main(["inspect", "stock.zip"]) == 0
    printed = capsys.readouterr().out
    assert all(text in printed for text in ("ppo", "Discrete(2)", "yes, for", "os.mkdir (in policy_class)"))
    assert "\x1b" not in printed


def random_data(rng, depth=3):
    """Any plain data, with the keys and values that could pass for the format's own."""
    dtype = rng.choice(["bool", "uint8", "int64", "float32", ">f8", "<U3"])
    array = np.array([rng.randrange(9) for _ in range(6)]).astype(dtype).reshape(rng.choice([(6,), (2, 3), (1, 3, 2)]))
    leaves = [None, True, rng.randrange(-(2**70), 2**70), rng.random(), -np.inf, "$", "tuple", "é\n\ud800", array, array.T]
    leaves += [array.flat[0], array[:0], th.arange(4.0)[1:]]
    if depth == 0 or rng.random() < 0.3:
        return rng.choice(leaves)
    items = [random_data(rng, depth - 1) for _ in range(rng.randrange(4))]
    keys = rng.sample(["$", "items", "index", 3, (1, "a"), None, "a"], len(items))
    return rng.choice([items, tuple(items), deque(items, 5), dict(zip(keys, items, strict=True)), set(keys)])


def assert_identical(first, second):
    assert type(first) is type(second)
    if isinstance(first, (np.ndarray, np.generic, th.Tensor)):
        assert first.dtype == second.dtype or first.dtype.newbyteorder("=") == second.dtype
        np.testing.assert_array_equal(first, second)
    elif isinstance(first, (dict, list, tuple, deque)):
        assert getattr(first, "maxlen", None) == getattr(second, "maxlen", None)
        for pair in zip(*(each.items() if isinstance(each, dict) else each for each in (first, second)), strict=True):
            assert_identical(*pair)
    else:
        assert first == second


@pytest.mark.parametrize("seed", range(5))
def test_plain_data_comes_back_as_it_was_through_both_readers(seed):
    rng = random.Random(seed)
    for _ in range(40):
        data = random_data(rng)
        assert_identical(data, plain_data.decode(*plain_data.encode(data)))
        content = pickle.dumps(data, rng.choice([3, 4, 5]))
        assert_identical(pickle.loads(content), pickle.loads(repickle(unpickle_safely(content, "it"), "it")))


@pytest.mark.parametrize("seed", range(3))
def test_mutated_data_is_plain_or_refused(seed):
    rng = random.Random(seed)
    words = [b'"number"', b'"array"', b'"O"', b'"tensor"', b'"dict"', b'"$"', b"-1", b"99", b"null", b"[]", b'"object"']
    n_read = 0
    for _ in range(200):
        text, arrays = plain_data.encode([random_data(rng) for _ in range(3)])
        tokens = text.replace(b",", b" ,").replace(b":", b" :").replace(b"}", b" }").split(b" ")
        tokens[rng.randrange(len(tokens))] = rng.choice(words)
        try:
            decoded = plain_data.decode(b" ".join(tokens), arrays)
        except (ValueError, TypeError, KeyError, IndexError, OverflowError):
            continue
        assert plain_data.is_plain(decoded)
        n_read += 1
    assert 5 < n_read < 195
