"""Configs are data: read as people write them, checked early, and never run."""

import ast
import re

import numpy as np
import pytest
import torch as th
from stable_baselines3 import TD3, HerReplayBuffer

from sb3_ext import PPO, AgentSpec, DualPPO
from sb3_ext.cli import main
from sb3_ext.core.built_in import BUILT_IN
from sb3_ext.core.errors import InputError
from sb3_ext.core.registry import algorithm_class
from sb3_ext.zoo.config import parse_assignments, read_config, shipped_config
from sb3_ext.zoo.schema import Import
from sb3_ext.zoo.values import ALLOWED_NAMES, parse_value, spell_value
from sb3_ext.zoo.yaml_file import dump_yaml, parse_yaml, read_mapping

CLEAN = """\
# Réglages
default: &base
  n_timesteps: 100000
  learning_rate: 0.0003
  normalize_advantage: false
Pendulum-v1:
  <<: *base
  gamma: 0.9
"""


@pytest.fixture
def read(tmp_path):
    def read(content, algorithm=PPO, env_id="Pendulum-v1", **overrides):
        path = tmp_path / "config.yml"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return read_config(path, algorithm, env_id, overrides)

    return read


def section(*lines):
    return "default:\n  n_timesteps: 10\n" + "".join(f"  {line}\n" for line in lines)


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN.replace("\n", "\r\n"),
        *(CLEAN.replace("100000", spelling) for spelling in ("1e5", "!!float 1e5", "100_000", "'1e5'", "1.0e+5")),
        *(CLEAN.replace("0.0003", spelling) for spelling in ("3e-4", "'3e-4'", ".0003  # small")),
        *(CLEAN.replace("false", spelling) for spelling in ("False", "'False'", "no")),
    ],
)
def test_every_spelling_gives_the_clean_files_values(read, content):
    expected = {"n_timesteps": 100_000, "learning_rate": 3e-4, "normalize_advantage": False, "gamma": 0.9}
    assert repr(read(content).values) == repr(expected)


def test_the_section_is_the_envs_or_atari_or_default(read):
    content = CLEAN + "atari:\n  n_timesteps: 5\n"
    assert "gamma" not in read(content, env_id="CartPole-v1").values
    assert read(content, env_id="ALE/Pong-v5").values == {"n_timesteps": 5}


def test_the_zoos_keys_become_python_values(read):
    lines = (
        "learning_rate: lin_1e-3",
        "policy_kwargs: \"dict(net_arch=dict(pi=[8], qf=[]), activation_fn=nn.ReLU, optimizer_kwargs={'eps': -1e-5})\"",
        "normalize: \"{'norm_obs': True, 'norm_reward': False}\"",
        'train_freq: [1, "episode"]',
        "replay_buffer_class: HerReplayBuffer",
        "noise_type: ornstein-uhlenbeck",
        "noise_std: 1e-1",
        "env_wrapper: [never.Imported, {never.Either: {size: 3}}]",
    )
    values = read(section(*lines), TD3).values
    assert [values["learning_rate"](progress) for progress in (1, 0.5, -0.01)] == [1e-3, 5e-4, 0]
    assert values["policy_kwargs"] == {
        "net_arch": {"pi": [8], "qf": []},
        "activation_fn": th.nn.ReLU,
        "optimizer_kwargs": {"eps": -1e-5},
    }
    assert values["normalize"] == {"norm_obs": True, "norm_reward": False}
    assert (values["train_freq"], values["replay_buffer_class"], values["noise_std"]) == ((1, "episode"), HerReplayBuffer, 0.1)
    assert values["env_wrapper"] == [Import("never.Imported"), Import("never.Either", {"size": 3})]


def test_agents_are_read_and_an_unquoted_slice_is_no_number(read):
    lines = (
        "agents:",
        "  policy:",
        "    obs: 3:6",
        "    action: [0]",
        "agent_kwargs:",
        "  policy: {learning_rate: lin_0.1, policy_kwargs: {activation_fn: nn.ELU}}",
    )
    values = read(section(*lines), DualPPO).values
    assert values["agents"] == {"policy": AgentSpec("3:6", [0])}
    assert values["agent_kwargs"]["policy"]["learning_rate"](0.5) == 0.05
    assert values["agent_kwargs"]["policy"]["policy_kwargs"] == {"activation_fn": th.nn.ELU}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (section("learning_rat: 1"), ":3: PPO has no setting 'learning_rat'. Did you mean 'learning_rate'?"),
        (section("normalise: true"), "Did you mean 'normalize'?"),
        (section("agents: {}"), "PPO has no setting 'agents'"),
        (section("policy: MlpPolcy"), ":3: policy 'MlpPolcy' is unknown. Did you mean 'MlpPolicy'?"),
        (section("policy_kwargs: {net_ark: []}"), ":3: policy_kwargs has no setting 'net_ark'. Did you mean 'net_arch'?"),
        (section("ent_coef: .nan"), "ent_coef must be a number"),
        (
            section("search_space:", "  gamma: [0.9]", "  gama: [0.9]"),
            ":5: search_space cannot vary 'gama'. Did you mean 'gamma'?",
        ),
        (section("search_space: {n_timesteps: [1]}"), "cannot vary 'n_timesteps'"),
        (section("search_space: {gamma: {low: 0, high: 2}}"), "gamma must be between 0 and 1, not 2."),
        (section("search_space: {gamma: {low: 1, high: 0}}"), "low at most high"),
        (section("search_space: {gamma: {low: 0, high: 1, log: true}}"), "true with low above 0"),
        (section("search_space: {gamma: 0.9}"), "needs a list of choices"),
        (section("search_space: {policy_kwargs.net_ark: [[8]]}"), "Did you mean 'net_arch'?"),
        (section("search_space: [gamma]"), ":3: search_space needs indented"),
        (section("gamma: 99"), ":3: gamma must be between 0 and 1, not 99."),
        (section("gamma: .nan"), "gamma must be between 0 and 1"),
        (section("n_steps: 1.5"), "n_steps must be a whole number"),
        (section("n_steps: true"), "n_steps must be a whole number"),
        (section("learning_rate: cos_0.001"), "a schedule such as lin_0.001, not 'cos_0.001'"),
        (section("backend: fast"), "must be 'auto', or 'tuned', or 'torch'"),
        (section("gamma: 0.9", "gamma: 0.8"), ":4: 'gamma' repeats line 3"),
        (section("policy_kwargs: dict(activation_fn=nn.Relu)"), "Did you mean 'nn.ReLU'?"),
        (section("policy_kwargs: dict(net_arch=[64)"), "cannot be parsed"),
        (section("env_wrapper: TimeLimit"), "must list dotted paths"),
        (section("gamma: !!python/object/apply:os.getcwd []"), ":3: is not valid YAML"),
        ("default:\n\tgamma: 1\n", ":2: is not valid YAML"),
        ("pendulum-v1:\n  n_timesteps: 1\n" + section(), ":1: the section 'pendulum-v1' differs from 'Pendulum-v1' in case"),
        ("Pendulum-v0:\n  n_timesteps: 1\n", "no section for 'Pendulum-v1', and no 'default'"),
        ("default:\n  gamma: 1\n", "has no n_timesteps. Add it, or pass -n."),
        ("default:\n", "needs indented `key: value` lines"),
        ("", "is empty"),
        (CLEAN.encode("latin-1"), ":1: is not UTF-8 text"),
        ("a: &a [*a]\n", "expands to more than"),
        pytest.param("a: " + "[" * 900_000, "expands to more than", id="deep"),
        pytest.param("a: &a " + "x" * 10_000 + "\nb: [" + "*a," * 200 + "]", "expands to more than", id="long"),
        pytest.param("#" * 1_000_001, "is larger than", id="large"),
        ("a0: &a0 [1]\n" + "".join(f"a{i + 1}: &a{i + 1} [{f'*a{i},' * 9}]\n" for i in range(9)), "expands to more than"),
    ],
)
def test_a_mistake_gives_one_line_with_its_place(read, content, message):
    with pytest.raises(InputError, match=rf"^\S*config\.yml(?=.*{re.escape(message)}).*$"):
        read(content)


@pytest.mark.parametrize("key", ["policy_kwargs", "normalize"])
@pytest.mark.parametrize(
    "code",
    [
        "dict(a=open('ran', 'w'))",
        "dict(a=[open('ran', 'w') for _ in 'x'])",
        "dict(**{'a': open('ran', 'w')})",
        "{open('ran', 'w'): 1}",
        "dict(a=nn.ReLU.__init__.__globals__)",
        "dict(a=nn.ReLU())",
        "dict(a=lambda: 1)",
        "dict(a=9**9**9)",
    ],
)
def test_code_in_a_value_is_refused_and_never_run(read, key, code, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(InputError, match=r"never run|not allowed"):
        read(section(f'{key}: "{code}"'))
    with pytest.raises(InputError, match=r"never run|not allowed"):
        read(section(), **parse_assignments([f"{key}:{code}"]))
    assert not (tmp_path / "ran").exists()


def test_command_line_values_may_be_python_yaml_or_bare_words():
    pairs = [
        "a:true",
        "b:lin_0.001",
        "c:1e5",
        "d:'x'",
        "e:dict(n=[1])",
        "f:dict(g=nn.ReLU)",
        "h:{x: {obs: '0:3'}}",
        "i:None",
        "j:3:6",
    ]
    values = [True, "lin_0.001", 1e5, "x", {"n": [1]}, "dict(g=nn.ReLU)", {"x": {"obs": "0:3"}}, None, "3:6"]
    assert list(parse_assignments(pairs).values()) == values
    with pytest.raises(InputError, match="key:value"):
        parse_assignments(["gamma=0.9"])


def random_value(rng, depth=0):
    leaves = [
        None,
        True,
        int(rng.integers(-99, 99)),
        float(rng.normal() * 10.0 ** rng.integers(-9, 9)),
        "1e5",
        "3:6",
        "no",
        "é'\"",
    ]
    if depth == 3 or rng.random() < 0.3:
        return leaves[rng.integers(len(leaves))]
    items = [random_value(rng, depth + 1) for _ in range(rng.integers(4))]
    return items if rng.random() < 0.5 else {f"k{index}": item for index, item in enumerate(items)}


def test_any_plain_value_survives_being_written_and_read():
    rng = np.random.default_rng(0)
    for value in (random_value(rng) for _ in range(300)):
        assert parse_value(repr(value)) == value
        assert parse_yaml(dump_yaml({"key": value}).decode(), "test") == {"key": value}


def test_any_parsed_value_can_be_spelled_again():
    rng = np.random.default_rng(1)
    for value in (random_value(rng) for _ in range(300)):
        value = {"plain": value, "class": list(ALLOWED_NAMES.values())[rng.integers(len(ALLOWED_NAMES))], "tuple": (value,)}
        assert parse_value(spell_value(value)) == value
    assert parse_value(spell_value([float("-inf"), ()])) == [float("-inf"), ()]


@pytest.mark.filterwarnings("ignore:invalid escape")
def test_mangled_text_gives_pythons_value_or_a_value_error():
    rng, n_parsed = np.random.default_rng(2), 0
    pieces = [*"()[]{},:='\"-+*._ \\\0#", "dict", "nn.ReLU", "lambda", "1e5", "print", "__import__", "é"]
    for _ in range(3000):
        text = repr(random_value(rng, depth=1))
        start = rng.integers(len(text) + 1)
        text = text[:start] + pieces[rng.integers(len(pieces))] + text[start + rng.integers(3) :]
        try:
            value = parse_value(text)
        except ValueError:
            continue
        n_parsed += 1
        if "dict(" not in text and "nn.ReLU" not in text:
            assert value == ast.literal_eval(text.strip())
    assert n_parsed > 100


def test_a_section_for_another_version_of_the_env_is_pointed_out(read):
    with pytest.warns(UserWarning, match="has a section for Pendulum-v0 but none for Pendulum-v1, so 'default' is used"):
        read("Pendulum-v0:\n  n_timesteps: 1\n" + section())


def test_check_lists_each_mistake_once_and_imports_nothing(tmp_path, capsys):
    path = tmp_path / "ppo.yml"
    path.write_text("base: &base\n  env_wrapper: never.Imported\nA-v0:\n  <<: *base\n  n_timesteps: 1e5\n")
    assert main(["check", str(path)]) == 0
    path.write_text("A-v0: &a\n  gamma: 2\nB-v0:\n  <<: *a\n  n_step: 1\nC-v0: 3\n")
    assert main(["check", str(path), "--algo", "a2c"]) == 2
    assert [line.partition("ppo.yml:")[2] for line in capsys.readouterr().err.splitlines()] == [
        "2: gamma must be between 0 and 1, not 2.",
        "5: A2C has no setting 'n_step'. Did you mean 'n_steps'?",
        "6: the section 'C-v0' needs indented `key: value` lines.",
    ]


@pytest.mark.parametrize("task", ["Reach", "Push", "Slide", "PickAndPlace"])
def test_each_fetch_task_has_a_config_with_hindsight(task):
    values = read_config(shipped_config("tqc"), algorithm_class("tqc"), f"Fetch{task}-v4").values
    assert values["replay_buffer_class"] is HerReplayBuffer


def test_the_config_that_rl_zoo_saves_with_a_run_is_read(read):
    content = "!!python/object/apply:collections.OrderedDict\n- - - gamma\n    - 0.9\n  - - n_timesteps\n    - 100000.0\n"
    assert read(content).values == {"gamma": 0.9, "n_timesteps": 100_000}


@pytest.mark.parametrize("algo", BUILT_IN)
def test_every_shipped_section_is_valid(algo):
    assert "default" in read_mapping(shipped_config(algo))
    for path in (shipped_config(algo), *shipped_config(algo).parent.glob(f"{algo}_[epr]*.yml")):
        for name in read_mapping(path):
            assert read_config(path, algorithm_class(algo), name).values["n_timesteps"] > 0
