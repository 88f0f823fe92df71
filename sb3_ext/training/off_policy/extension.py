"""The public base class for users' off-policy algorithms."""

import operator
from typing import Any, ClassVar, cast

import numpy as np
import torch as th
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.noise import ActionNoise
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.preprocessing import preprocess_obs
from stable_baselines3.common.type_aliases import GymEnv, Schedule

from sb3_ext.core.overrides import trusted
from sb3_ext.nn.ops import NetworkInput, Value
from sb3_ext.nn.precision import OffPolicyPrecision
from sb3_ext.spaces.batches import entries_of
from sb3_ext.training.algorithm import ThreadCount
from sb3_ext.training.device import BackendName
from sb3_ext.training.off_policy.base import OffPolicyBase
from sb3_ext.training.off_policy.networked import Networks


@trusted
class CustomOffPolicyAlgorithm(OffPolicyBase[Networks]):
    """The base class for your own off-policy algorithm, which then gets both back ends and exact resume.

    A subclass defines ``policy_aliases``, ``make_networks`` and ``update``. Its constructor stores its own settings as
    attributes, which are saved with the model, and then calls this constructor. The arguments are as for ``SAC``.
    """

    _option_names: ClassVar[tuple[str, ...]] = (*OffPolicyBase._option_names, "random_steps")

    def __init__(
        self,
        policy: str | type[BasePolicy],
        env: GymEnv | str,
        learning_rate: float | Schedule = 3e-4,
        *,
        buffer_size: int = 1_000_000,
        learning_starts: int = 100,
        batch_size: int = 256,
        tau: float = 0.005,
        gamma: float = 0.99,
        train_freq: int | tuple[int, str] = 1,
        gradient_steps: int = 1,
        action_noise: ActionNoise | None = None,
        replay_buffer_class: type[ReplayBuffer] | None = None,
        replay_buffer_kwargs: dict[str, Any] | None = None,
        n_steps: int = 1,
        random_steps: int = 0,
        stats_window_size: int = 100,
        tensorboard_log: str | None = None,
        policy_kwargs: dict[str, Any] | None = None,
        verbose: int = 0,
        seed: int | None = None,
        device: th.device | str = "auto",
        backend: BackendName = "auto",
        n_threads: ThreadCount = 1,
        precision: OffPolicyPrecision = "float32",
        _init_setup_model: bool = True,
    ) -> None:
        self.random_steps = random_steps
        self.backend = backend
        self.n_threads = n_threads
        self.precision = precision
        super().__init__(
            policy,
            env,
            learning_rate,
            buffer_size=buffer_size,
            learning_starts=learning_starts,
            batch_size=batch_size,
            tau=tau,
            gamma=gamma,
            train_freq=train_freq,
            gradient_steps=gradient_steps,
            action_noise=action_noise,
            replay_buffer_class=replay_buffer_class,
            replay_buffer_kwargs=replay_buffer_kwargs,
            n_steps=n_steps,
            stats_window_size=stats_window_size,
            tensorboard_log=tensorboard_log,
            policy_kwargs=policy_kwargs,
            verbose=verbose,
            seed=seed,
            device=device,
            support_multi_env=True,
            sde_support=False,
        )
        if _init_setup_model:
            self._setup_model()

    def _setup_model(self) -> None:
        super()._setup_model()
        networks = self.make_networks()
        optimizers = [network.optimizer for network in networks if network.optimizer is not None]
        if len(set(map(id, optimizers))) < len(optimizers):
            raise ValueError("Two networks share an optimiser, so each one's loss would train both. Give each its own.")
        saved = {id(each) for each in (*self.policy.modules(), *self._optimizers().values(), None)}
        for network in networks:
            if not saved.issuperset(map(id, network.parts)):
                raise ValueError(
                    f"A saved model would lack a part of {network.name}. Make its module and its target parts of the "
                    "policy, and keep its optimiser as its module's attribute `optimizer`."
                )
        for network, again in zip(networks, self.make_networks(), strict=True):
            if any(map(operator.is_not, network.parts, again.parts)):
                raise ValueError(
                    f"make_networks builds a part of {network.name} anew in each call, which would discard its training. "
                    "Build modules and optimisers in the policy's _build, and only wrap them here."
                )

    def features(self, observations: NetworkInput) -> Value:
        """A batch's observations as ``(batch, n_features)``, for a plain ``Network``. Discrete entries are one-hot."""
        if isinstance(observations, np.ndarray):
            return observations
        space = self.policy.observation_space
        numbers = entries_of(preprocess_obs(cast(th.Tensor, observations), space, self.policy.normalize_images))
        return th.cat([numbers[key].reshape(len(numbers[key]), -1) for key in entries_of(space)], dim=1)

    def _optimizers(self) -> dict[str, th.optim.Optimizer]:
        """The optimisers of the policy's modules, by attribute path from the model."""
        modules = self.policy.named_modules(prefix="policy")
        return {f"{path}.optimizer": module.optimizer for path, module in modules if "optimizer" in vars(module)}

    def _get_torch_save_params(self) -> tuple[list[str], list[str]]:
        return ["policy", *self._optimizers()], []
