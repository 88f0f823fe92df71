"""The public manipulation skills, on the real simulators."""

import numpy as np
import pytest
import torch as th
from gymnasium import spaces

from sb3_ext import Option, OptionA3C, PickAndPlaceSkills, PushSkills, export, load
from sb3_ext.algorithms.options.sets import stored_options
from sb3_ext.algorithms.options.skills.fetch import FetchSkills
from sb3_ext.envs.catalog import env_constructor
from tests.envs import NoiseEnv, box
from tests.helpers import assert_same
from tests.simulators import skip_if_unavailable
from tests.test_cli import in_empty_folder, train  # noqa: F401
from tests.test_export import assert_plays_alike

PUSH, PANDA = "FetchPush-v4", "PandaPickAndPlace-v3"
ON_FETCH = PickAndPlaceSkills(gripper=0, block=3, fingers=[9, 10])
ON_PANDA = PickAndPlaceSkills(gripper=0, block=7, fingers=[6], block_width=0.04)
PUSHING = PushSkills(gripper=0, block=3)


def scene(size=25, goal=3):
    return spaces.Dict({"observation": box(size), "desired_goal": box(goal)})


@pytest.mark.parametrize(
    ("env_id", "skills", "order"),
    [
        ("FetchPickAndPlace-v4", ON_FETCH, ["approach", "grasp", "retract"]),
        (PANDA, ON_PANDA, ["approach", "grasp", "retract"]),
        (PUSH, PUSHING, ["line_up", "push"]),
    ],
)
def test_the_teachers_solve_the_task_in_their_natural_order(env_id, skills, order):
    skip_if_unavailable(env_id)
    env = env_constructor(env_id)()
    options = skills.options(env.observation_space, env.action_space)
    for seed in range(3):
        obs, _ = env.reset(seed=seed)
        assert np.linalg.norm(obs["achieved_goal"] - obs["desired_goal"]) > 0.05
        place, n_steps, is_over = 0, 0, False
        while not is_over:
            if place < len(order) - 1 and options[order[place]].has_ended(obs, n_steps):
                place, n_steps = place + 1, 0
            obs, _, terminated, truncated, info = env.step(options[order[place]].policy(obs).clip(-1, 1))
            n_steps += 1
            is_over = terminated or truncated
        assert info["is_success"]
    env.close()


def test_fetchs_own_set_is_the_public_one_on_its_layout():
    obs, _ = env_constructor("FetchPickAndPlace-v4")().reset(seed=0)
    np.testing.assert_allclose(ON_FETCH.features(obs), FetchSkills().features(obs), atol=1e-12)


@pytest.mark.parametrize("skills", [ON_PANDA, PUSHING], ids=["pick_and_place", "push"])
def test_a_batch_of_tensors_equals_single_observations_and_the_tables_place_does_not_matter(skills):
    rng = np.random.default_rng(0)
    batch = {"observation": rng.normal(0, 0.015, (200, 25)), "desired_goal": rng.normal(0, 0.015, (200, 3))}
    batch["observation"][:, 0] -= rng.choice([0, 0.06], 200)
    tensors = {key: th.as_tensor(each) for key, each in batch.items()}
    singles = [{key: each[row].copy() for key, each in batch.items()} for row in range(200)]
    options = skills.options(scene(), box(4)).values()
    assert_same(skills.aims_reached(tensors).numpy(), [[option.is_done(obs) for option in options] for obs in singles])
    for obs in singles:
        shift = rng.normal(size=3)
        obs["desired_goal"] += shift
        for place in (skills.gripper, skills.block):
            obs["observation"][place : place + 3] += shift
    np.testing.assert_allclose(skills.features(tensors), [skills.features(obs) for obs in singles], atol=1e-5)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_config_names_skills_whose_model_loads_safely_and_exports():
    options = "options:dict(skills='push',gripper=0,block=3)"
    run = train(f"--algo option_a3c --env {PUSH} -n 150 --eval-freq -1 -params cloning_steps:100 {options}")
    model = load(run / PUSH, safe=True)
    assert model.policy.names == ["line_up", "push"]
    export(model, "policy.onnx")
    assert_plays_alike(model, env_constructor(PUSH), n_episodes=1)


def test_panda_gets_its_skills_by_default_and_they_mix_with_other_options(tmp_path):
    skip_if_unavailable(PANDA)
    model = OptionA3C("MlpPolicy", PANDA)
    assert model.options == OptionA3C("MlpPolicy", model.env, options=ON_PANDA).options
    options = {**ON_PANDA.options(model.observation_space, model.action_space), "wait": Option(lambda obs: np.zeros(4))}
    mixed = OptionA3C("MlpPolicy", model.env, options=options, features=ON_PANDA.features, cloning_steps=20).learn(40)
    mixed.save(tmp_path / "mixed.zip")
    obs = model.env.reset()
    assert_same(*(each.predict(obs, deterministic=True)[0] for each in (mixed, load(tmp_path / "mixed.zip"))))
    model.env.close()


def test_discrete_actions_stay_their_own_options_on_an_env_that_has_skills():
    assert stored_options(None, PUSH, spaces.Discrete(4)) == "primitive"


@pytest.mark.parametrize(
    ("options", "observations", "actions", "message"),
    [
        ({"skills": "pushh", "gripper": 0, "block": 3}, scene(), box(4), "no skills called 'pushh'.*push"),
        ({"skills": "push", "gripper": 0}, scene(), box(4), "take gripper, block.*missing.*'block'"),
        ({"skills": "push", "gripper": -1, "block": 3}, scene(), box(4), "gripper must be a whole number from 0"),
        ({"skills": "push", "gripper": 0, "block": 3, "step_size": 0}, scene(), box(4), "step_size must be a positive"),
        ({"skills": "pick_and_place", "gripper": 0, "block": 3, "fingers": 9}, scene(), box(4), "fingers must list"),
        (ON_FETCH, scene(10), box(4), "up to index 10"),
        (PUSHING, scene(goal=2), box(4), "a position 'desired_goal'"),
        (PUSHING, box(25), box(4), "reads a Dict"),
        (ON_FETCH, scene(), box(3), "gives 4 actions from -1 to 1"),
        (PUSHING, scene(), box(4, bound=2), "gives 3 or 4 actions from -1 to 1"),
    ],
)
def test_what_does_not_fit_is_refused_by_name(options, observations, actions, message):
    with pytest.raises(ValueError, match=message):
        OptionA3C("MlpPolicy", NoiseEnv(observations, actions), options=options)
