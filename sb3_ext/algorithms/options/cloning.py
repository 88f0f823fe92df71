"""Cloning options by DAgger (Ross et al., 2011): the clones act, and their teachers label the states that they reach."""

import io
import os
from typing import Any

import numpy as np
import torch as th
from stable_baselines3.common.save_util import load_from_zip_file

from sb3_ext.algorithms.cloning import descend
from sb3_ext.algorithms.options.models import read_model_file
from sb3_ext.algorithms.options.policy import OptionPolicy
from sb3_ext.imitation.losses import cloning_errors
from sb3_ext.persistence.model_file import ModelFile

_LEARNING_RATE = 3e-3
_BATCH_SIZE = 128


class Cloner:
    """Trains the cloned options, and keeps every labelled state until cloning is over."""

    def __init__(self, policy: OptionPolicy) -> None:
        assert policy.behaviours is not None
        self._policy = policy
        self._network = policy.behaviours
        self._optimizer = th.optim.Adam(self._network.parameters(), _LEARNING_RATE)
        self._features: list[np.ndarray] = []
        self._labels: list[np.ndarray] = []

    @property
    def n_steps(self) -> int:
        """How many states have been labelled."""
        return len(self._features)

    def observe(self, active: int, obs: Any) -> None:
        """Label ``obs`` with the teacher's action, for each cloned option that is active or could start. Others get NaN."""
        policy = self._policy
        labels = np.full(self._network.shape, np.nan, np.float32)
        allowed = policy.allowed(obs)
        for row, index in enumerate(policy.cloned):
            if index == active or allowed[index]:
                action, _ = policy.act_as_given(index, obs)
                labels[row] = policy.scale_action(action).ravel()
        self._features.append(policy.features(obs))
        self._labels.append(labels)

    def fit(self, n_new_steps: int, progress: float) -> float:
        """Take a gradient step for each new env step, on minibatches of all states so far. Return the mean squared error."""
        self._optimizer.param_groups[0]["lr"] = _LEARNING_RATE * max(1 - progress, 0.02)
        features = th.from_numpy(np.array(self._features))
        labels = th.from_numpy(np.array(self._labels))
        is_labelled = ~labels.isnan()
        labels = labels.nan_to_num()
        batches = th.from_numpy(np.random.randint(len(features), size=(n_new_steps, _BATCH_SIZE)))
        errors = (cloning_errors(self._network(features[rows]), labels[rows], -1, 1) * is_labelled[rows] for rows in batches)
        losses = descend(self._optimizer, (each.square().mean() for each in errors))
        # Each loss also averages over the zeros of options that could not start.
        labelled_share = is_labelled[batches].float().mean().item()
        return float(np.mean(losses)) / labelled_share if labelled_share else 0.0

    def state_dict(self) -> dict[str, Any]:
        """The labelled states and the optimiser."""
        return {"features": np.array(self._features), "labels": np.array(self._labels), "adam": self._optimizer.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore what ``state_dict`` returned."""
        self._features = list(state["features"])
        self._labels = list(state["labels"])
        self._optimizer.load_state_dict(state["adam"])


def holds_finished_clones(file: ModelFile) -> bool:
    """Whether ``file`` holds an OptionA3C with cloned options, saved after its cloning phase."""
    state = file.manifest.get("state", {})
    return file.manifest.get("algorithm") == "option_a3c" and bool(state["cloned"]) and state["cloner"] is None


def take_behaviours(policy: OptionPolicy, path: str | os.PathLike[str]) -> None:
    """Give ``policy`` the finished clones of the model at ``path``."""
    file = read_model_file(path, "The cloned behaviours")
    names = [policy.names[index] for index in policy.cloned]
    state = file.manifest.get("state", {})
    if not holds_finished_clones(file):
        raise ValueError(
            f"{file.name} holds no finished clones. Pass the zip of an OptionA3C that got past its cloning_steps."
        )
    cure = "Pass the options, the features and the behaviour_arch that it had, or leave out behaviours= to clone anew."
    saved = [state["names"][index] for index in state["cloned"]]
    if saved != names:
        raise ValueError(f"{file.name} holds the behaviours {saved}, but this model clones {names}. {cure}")
    obs, features = state["example"]
    own = np.ravel(policy._features(obs)) if policy.observation_space.contains(obs) else np.zeros(0)
    if own.shape != features.shape or not np.allclose(own, features, atol=1e-6, equal_nan=True):
        raise ValueError(f"The behaviours in {file.name} read other observations or features than this model's. {cure}")
    weights: Any = load_from_zip_file(io.BytesIO(file.content), load_data=False, device="cpu")[1]["policy"]
    assert policy.behaviours is not None
    try:
        policy.behaviours.load_state_dict({k.partition(".")[2]: v for k, v in weights.items() if k.startswith("behaviours.")})
    except RuntimeError as error:
        raise ValueError(f"The behaviours in {file.name} have other sizes than this model's. {cure}") from error
