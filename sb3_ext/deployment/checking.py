"""Observations to try an exported policy on, and the comparison with ``raw_policy`` in ONNX Runtime."""

from copy import deepcopy
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.vec_env import VecEnv, VecEnvWrapper
from stable_baselines3.common.vec_env.base_vec_env import VecEnvObs, VecEnvStepReturn

from sb3_ext.core.errors import InputError
from sb3_ext.deployment.conversion import STATE, Inputs, input_name
from sb3_ext.envs.vec.preprocessing import observation_moments
from sb3_ext.evaluation.raw_policy import RawPolicy
from sb3_ext.evaluation.scoring import evaluate
from sb3_ext.spaces.batches import entries_of, from_entries, map_entries, rows_of
from sb3_ext.spaces.masks import MASK_KEY, MaskLayout

_N_EPISODES = 3
_LONGEST_EPISODE = 60
_N_DRAWS = 50
_TOLERANCE = 1e-4
"""Absolute for actions up to 1, and relative above. The runtimes sum in different orders, and recurrence compounds that."""


class _Recorder(VecEnvWrapper):
    """Keeps the first env's observations."""

    def __init__(self, env: VecEnv) -> None:
        super().__init__(env)
        self.observations: list[Any] = []

    def _keep(self, obs: Any) -> None:
        self.observations.append(map_entries(np.array, rows_of(obs, 0)))

    def reset(self) -> VecEnvObs:
        obs = self.venv.reset()
        self._keep(obs)
        return obs

    def step_wait(self) -> VecEnvStepReturn:
        step = self.venv.step_wait()
        self._keep(step[0])
        return step


def _stacked(rows: list[Any]) -> Any:
    if isinstance(rows[0], dict):
        return {key: np.stack([row[key] for row in rows]) for key in rows[0]}
    return np.stack(rows)


def played_observations(raw: RawPolicy, env: VecEnv) -> Any:
    """The policy's raw observations, in order, from the first steps of a few episodes that its model plays in ``env``."""
    recorder = _Recorder(env)
    evaluate(raw.model, raw.with_preprocessing(recorder), _N_EPISODES, seed=0, max_episode_steps=_LONGEST_EPISODE)
    joint = _stacked(recorder.observations)
    return joint if raw.agent is None else raw.part.take(joint)


def drawn_observations(raw: RawPolicy) -> Any:
    """Random observations, for when there is no env. Normalised entries follow the training statistics, others their space."""
    generator = np.random.default_rng(0)
    step = raw.preprocessing().get("normalize", {})
    moments = observation_moments(step["statistics"]) if step.get("norm_obs") else {}
    entries = {}
    for key, space in entries_of(raw.joint_space).items():
        statistics = moments.get("obs" if key is None else key)
        if statistics is not None and statistics["mean"].shape == space.shape:
            draws = generator.normal(statistics["mean"], np.sqrt(statistics["var"]), (_N_DRAWS, *space.shape))
        elif isinstance(space, spaces.Box) and space.dtype.kind == "f":
            draws = generator.normal(size=(_N_DRAWS, *space.shape)).clip(space.low, space.high)
        else:
            copy = deepcopy(space)
            copy.seed(0)
            draws = np.stack([copy.sample() for _ in range(_N_DRAWS)])
        entries[key] = draws.astype(space.dtype)
    joint = from_entries(entries)
    return joint if raw.agent is None else raw.part.take(joint)


def trial_inputs(raw: RawPolicy, observations: Any, obeys_masks: bool) -> Inputs:
    """``observations`` as inputs of the graph. A mask that is missing or allows nothing is replaced by a random one."""
    given = entries_of(observations)
    inputs = {key: np.array(given[key], space.dtype) for key, space in entries_of(raw.array_space).items()}
    if obeys_masks:
        layout = MaskLayout(raw.action_space, "the policy")
        n_rows = len(next(iter(inputs.values())))
        masks = inputs.setdefault(MASK_KEY, np.zeros((n_rows, layout.size), bool)).reshape(n_rows, -1)
        generator = np.random.default_rng(0)
        for mask in masks:
            while not layout.allows_an_action(mask[None] > 0):
                mask[:] = generator.random(layout.size) < 0.7
    return inputs


class Agreement(NamedTuple):
    """How closely an exported policy's actions matched those of ``raw_policy``."""

    n_steps: int
    largest_difference: float


def compare(content: bytes, raw: RawPolicy, inputs: Inputs, obeys_masks: bool, share_of_ties: float) -> Agreement:
    """Run ``inputs`` as one episode through the ONNX model and through ``raw``, and raise if their actions differ.

    The batch has two rows: one plays the episode forwards, and the other backwards.

    :param content: The serialised ONNX model.
    :param share_of_ties: The fraction of steps that may differ because rounding broke a tie.
    """
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    options.log_severity_level = 4
    try:
        session = onnxruntime.InferenceSession(content, options, ["CPUExecutionProvider"])
    except Exception as error:  # ONNX Runtime's errors share no base class.
        raise InputError(f"ONNX Runtime cannot run the exported policy: {str(error).splitlines()[0]}") from error
    state = {each.name: np.zeros((2, each.shape[1]), np.float32) for each in session.get_inputs()[len(inputs) :]}
    own_state = None
    differences = []
    for step in range(len(next(iter(inputs.values())))):
        batch = {key: rows[[step, -1 - step]] for key, rows in inputs.items()}
        actions, *next_state = session.run(None, {input_name(key, bool(state)): rows for key, rows in batch.items()} | state)
        state = dict(zip([STATE], next_state, strict=False))
        obs = {key: batch[key] for key in entries_of(raw.array_space)}
        masks = batch[MASK_KEY] if obeys_masks else None
        expected, own_state = raw.predict_arrays(from_entries(obs), own_state, masks)
        errors = np.abs(np.subtract(actions, expected, dtype=float))
        differences.append((errors / np.maximum(np.abs(expected), 1)).max())
    is_wrong = ~(np.array(differences) <= _TOLERANCE)
    if is_wrong.mean() > share_of_ties:
        raise InputError(
            f"The exported policy acts differently from the model on {is_wrong.sum()} of {len(is_wrong)} steps, by up to "
            f"{max(differences):.2g}, so nothing was written. Look for randomness, NumPy code or an overridden predict()."
        )
    return Agreement(len(differences), float(np.array(differences)[~is_wrong].max()))
