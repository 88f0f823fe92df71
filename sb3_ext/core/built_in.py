"""The entries of our algorithms, SB3's and sb3-contrib's."""

from dataclasses import replace

from sb3_ext.core.entry import Entry
from sb3_ext.core.ranges import Range

_FRACTION = Range(0, 1)
_NON_NEGATIVE = Range(0)
_FINITE_NON_NEGATIVE = Range(0, is_finite=True)
_OPTIONAL_NON_NEGATIVE = Range(0, is_optional=True)
_POSITIVE = Range(0, excludes_low=True)
_COUNT = Range(1, is_whole=True)
_COUNT_FROM_ZERO = Range(0, is_whole=True)
_OPTIONAL_COUNT = Range(1, is_whole=True, is_optional=True)

_BOX = ("Box",)
_DISCRETE = ("Discrete",)
_ARRAYS = ("Box", "Discrete", "MultiDiscrete", "MultiBinary")
_TEAM_ACTIONS = (*_ARRAYS, "Dict")


def _aliases(module: str, *names: str) -> dict[str, str]:
    return {name: f"sb3_ext.{module}:{name}" for name in names}


def _log_range(low: float, high: float) -> dict[str, object]:
    return {"low": low, "high": high, "log": True}


SHARED_ALIASES = {
    **_aliases("nn.policies.extractors", "BoardCNN", "NarrowCNN", "SmallCNN", "ImageAndVectorExtractor"),
    **_aliases("nn.policies.recurrent", "MlpGruPolicy", "CnnGruPolicy", "MultiInputGruPolicy"),
    **_aliases("nn.policies.recurrent", "MlpLstmPolicy", "CnnLstmPolicy", "MultiInputLstmPolicy"),
}
"""The aliases of the policies and extractors that any algorithm may use."""

_GAMMAS = [0.9, 0.95, 0.98, 0.99, 0.995]
_LAMBDAS = [0.8, 0.9, 0.95, 0.98]
_ACTIVATIONS = ["nn.Tanh", "nn.ReLU"]
_ON_POLICY_RATES = _log_range(1e-4, 5e-3)
_ON_POLICY_SEARCH = {"gamma": _GAMMAS, "gae_lambda": _LAMBDAS, "ent_coef": _log_range(1e-5, 0.05)}
_OFF_POLICY_SEARCH = {
    "gamma": _GAMMAS,
    "learning_rate": _log_range(1e-4, 3e-3),
    "batch_size": [64, 128, 256, 512],
    "learning_starts": [100, 1000, 10_000],
}
_ACTOR_CRITIC_SEARCH = {
    **_OFF_POLICY_SEARCH,
    "tau": [0.002, 0.005, 0.01, 0.02, 0.05],
    "policy_kwargs.net_arch": [[64, 64], [128, 128], [256, 256], [400, 300]],
}
_NOISE_SEARCH = {"noise_type": ["normal", "ornstein-uhlenbeck"], "noise_std": _log_range(0.02, 0.5)}
_PRIORITY_RANGES = {
    "prioritized_replay_alpha": _FRACTION,
    "prioritized_replay_beta0": _FRACTION,
    "prioritized_replay_beta_iters": _OPTIONAL_COUNT,
}

_LATTICE_NOISE_RANGES = {"lattice_noise": _FINITE_NON_NEGATIVE, "lattice_noise_steps": replace(_POSITIVE, is_finite=True)}

_ON_POLICY_ADJUSTABLE = ("gamma", "gae_lambda", "ent_coef", "vf_coef", "max_grad_norm")
_ACTOR_CRITIC_ADJUSTABLE = ("gamma", "tau", "noise_std")

_A2C = Entry(
    "a2c",
    own="sb3_ext:A2C",
    stock="stable_baselines3:A2C",
    adjustable=_ON_POLICY_ADJUSTABLE,
    action_spaces=_ARRAYS,
    search_space={
        **_ON_POLICY_SEARCH,
        "learning_rate": _ON_POLICY_RATES,
        "n_steps": [5, 8, 16, 32, 64, 128],
        "normalize_advantage": [False, True],
        "policy_kwargs.activation_fn": _ACTIVATIONS,
    },
)
_PPO = Entry(
    "ppo",
    own="sb3_ext:PPO",
    stock="stable_baselines3:PPO",
    adjustable=(*_ON_POLICY_ADJUSTABLE, "target_kl"),
    action_spaces=_ARRAYS,
    search_space={
        **_ON_POLICY_SEARCH,
        "learning_rate": _ON_POLICY_RATES,
        "n_steps": [32, 64, 128, 256, 512, 1024, 2048],
        "batch_size": [64, 128, 256, 512],
        "n_epochs": [5, 10, 20],
        "clip_range": [0.1, 0.2, 0.3, 0.4],
        "policy_kwargs.activation_fn": _ACTIVATIONS,
    },
)
_ACKTR = Entry(
    "acktr",
    own="sb3_ext:ACKTR",
    ranges={
        "desired_kl": replace(_POSITIVE, is_optional=True),
        "vf_fisher_coef": _POSITIVE,
        "max_grad_norm": _POSITIVE,
        "n_critic_steps": replace(_POSITIVE, is_whole=True),
    },
    adjustable=(*_ON_POLICY_ADJUSTABLE, "desired_kl", "vf_fisher_coef"),
    action_spaces=_ARRAYS,
    aliases=_aliases("nn.policies.informed_critic", "InformedCriticPolicy"),
    search_space={
        **_ON_POLICY_SEARCH,
        "n_steps": [8, 16, 32, 64, 128, 256],
        "normalize_advantage": [False, True],
        "learning_rate": _log_range(0.01, 1),
        "kfac_kwargs.kl_clip": _log_range(1e-4, 1e-2),
    },
)
_GAIL = Entry(
    "gail",
    own="sb3_ext:GAIL",
    ranges={
        "n_demonstrations": _OPTIONAL_COUNT,
        "subsample": _COUNT,
        "discriminator_batch_size": _COUNT,
        "discriminator_epochs": _COUNT_FROM_ZERO,
        "warmup_epochs": _COUNT_FROM_ZERO,
        "warmup_rollouts": _COUNT_FROM_ZERO,
        "cloning_updates": _COUNT_FROM_ZERO,
        "gradient_penalty": _FINITE_NON_NEGATIVE,
        "discriminator_learning_rate": _FINITE_NON_NEGATIVE,
    },
    adjustable=(*_PPO.adjustable, "discriminator_learning_rate", "gradient_penalty"),
    action_spaces=_ARRAYS,
    search_space={
        **_PPO.search_space,
        "discriminator_learning_rate": _log_range(1e-4, 3e-3),
        "discriminator_epochs": [1, 2, 5],
        "gradient_penalty": _log_range(0.1, 10),
    },
)
_OPTION_A3C = Entry(
    "option_a3c",
    own="sb3_ext:OptionA3C",
    ranges={
        "n_steps": _COUNT,
        "n_workers": _COUNT,
        "cloning_steps": _COUNT,
        "gamma": _FRACTION,
        "gae_lambda": _FRACTION,
        "vf_coef": _NON_NEGATIVE,
        "max_grad_norm": _NON_NEGATIVE,
    },
    adjustable=_ON_POLICY_ADJUSTABLE,
    action_spaces=_ARRAYS,
    aliases=_aliases("algorithms.options.policy", "OptionPolicy"),
    search_space={
        **_ON_POLICY_SEARCH,
        "learning_rate": _log_range(1e-4, 1e-2),
        "policy_kwargs.lstm_hidden_size": [4, 8, 16, 32, 64],
    },
)
_GAC = Entry(
    "gac",
    own="sb3_ext:GAC",
    ranges={
        "n_action_samples": Range(2, is_whole=True, why="The spread of a state's actions is measured between pairs of them."),
        "n_critic_samples": _COUNT,
        "n_nominal_samples": _COUNT,
        "latent_dim": _OPTIONAL_COUNT,
        "batch_size": _COUNT,
        "random_steps": _COUNT_FROM_ZERO,
        "policy_delay": _COUNT,
        "reward_scale": replace(_POSITIVE, is_finite=True),
        **_LATTICE_NOISE_RANGES,
    },
    adjustable=(*_ACTOR_CRITIC_ADJUSTABLE, "alpha", "reward_scale", "lattice_noise"),
    action_spaces=_BOX,
    aliases=_aliases("algorithms.gac.policies", "GACPolicy", "GACCnnPolicy", "GACMultiInputPolicy"),
    search_space={**_ACTOR_CRITIC_SEARCH, "reward_scale": _log_range(0.1, 10)},
)
_DDPG = Entry(
    "ddpg",
    own="sb3_ext:DDPG",
    stock="stable_baselines3:DDPG",
    ranges={
        "noise_schedule": _NON_NEGATIVE,
        "noise_decay": _FRACTION,
        "noise_floor": _NON_NEGATIVE,
        "critic_learning_rate": _OPTIONAL_NON_NEGATIVE,
        "critic_max_grad_norm": _OPTIONAL_NON_NEGATIVE,
        "actor_weight_decay": _OPTIONAL_NON_NEGATIVE,
        "critic_weight_decay": _OPTIONAL_NON_NEGATIVE,
    },
    schedules=("noise_schedule", "critic_learning_rate"),
    adjustable=(*_ACTOR_CRITIC_ADJUSTABLE, "actor_weight_decay", "critic_weight_decay"),
    action_spaces=_BOX,
    search_space={**_ACTOR_CRITIC_SEARCH, **_NOISE_SEARCH},
)
_DQN = Entry(
    "dqn",
    own="sb3_ext:DQN",
    stock="stable_baselines3:DQN",
    ranges=_PRIORITY_RANGES,
    adjustable=("gamma", "tau", "max_grad_norm"),
    action_spaces=_DISCRETE,
    search_space={
        **_OFF_POLICY_SEARCH,
        "batch_size": [32, 64, 128, 256],
        "train_freq": [4, 8, 16],
        "gradient_steps": [1, 2, 4, 8],
        "target_update_interval": [10, 100, 1000, 10_000],
        "exploration_fraction": {"low": 0.02, "high": 0.5},
        "exploration_final_eps": _log_range(0.01, 0.2),
        "policy_kwargs.net_arch": [[64, 64], [256, 256]],
    },
)
_TD3 = Entry(
    "td3",
    own="sb3_ext:TD3",
    stock="stable_baselines3:TD3",
    ranges={**_PRIORITY_RANGES, "critic_learning_rate": _OPTIONAL_NON_NEGATIVE, "random_steps": _COUNT_FROM_ZERO},
    schedules=("critic_learning_rate",),
    adjustable=(*_ACTOR_CRITIC_ADJUSTABLE, "target_policy_noise", "target_noise_clip"),
    action_spaces=_BOX,
    search_space=_DDPG.search_space,
)
_SAC = Entry(
    "sac",
    own="sb3_ext:SAC",
    stock="stable_baselines3:SAC",
    ranges={**_TD3.ranges, **_LATTICE_NOISE_RANGES, "policy_delay": _COUNT, "target_update_interval": _POSITIVE},
    schedules=("critic_learning_rate",),
    adjustable=(*_ACTOR_CRITIC_ADJUSTABLE, "ent_coef", "target_entropy", "lattice_noise"),
    action_spaces=_BOX,
    search_space=_ACTOR_CRITIC_SEARCH,
)
_TQC = replace(
    _SAC,
    name="tqc",
    own="sb3_ext:TQC",
    stock="sb3_contrib:TQC",
    search_space={**_ACTOR_CRITIC_SEARCH, "top_quantiles_to_drop_per_net": {"low": 0, "high": 5}},
)
_DUAL_SAC = replace(
    _SAC,
    name="dual_sac",
    own="sb3_ext:DualSAC",
    stock=None,
    ranges={
        **{name: allowed for name, allowed in _SAC.ranges.items() if name not in _PRIORITY_RANGES | _LATTICE_NOISE_RANGES},
        "n_steps": _COUNT,
    },
    adjustable=tuple(name for name in _SAC.adjustable if name not in ("noise_std", "lattice_noise")),
    action_spaces=(*_BOX, "Dict"),
)
_ARS = Entry(
    "ars",
    stock="sb3_contrib:ARS",
    schedules=("delta_std",),
    action_spaces=(*_BOX, *_DISCRETE),
    search_space={
        "learning_rate": _log_range(2e-3, 0.1),
        "delta_std": _log_range(5e-3, 0.3),
        "n_delta": [4, 8, 16, 32],
        "n_top": [1, 2, 4],
    },
)
_CROSSQ = Entry("crossq", stock="sb3_contrib:CrossQ", action_spaces=_BOX, search_space=_OFF_POLICY_SEARCH)
_PPO_LSTM = Entry(
    "ppo_lstm",
    stock="sb3_contrib:RecurrentPPO",
    action_spaces=_ARRAYS,
    search_space={**_PPO.search_space, "policy_kwargs.lstm_hidden_size": [32, 64, 128, 256]},
)
_QRDQN = Entry(
    "qrdqn",
    stock="sb3_contrib:QRDQN",
    action_spaces=_DISCRETE,
    search_space={**_DQN.search_space, "policy_kwargs.n_quantiles": [10, 25, 50, 100, 200]},
)
_TRPO = Entry(
    "trpo",
    stock="sb3_contrib:TRPO",
    action_spaces=_ARRAYS,
    search_space={
        "gamma": _GAMMAS,
        "gae_lambda": _LAMBDAS,
        "learning_rate": _ON_POLICY_RATES,
        "n_steps": [128, 256, 512, 1024, 2048],
        "target_kl": _log_range(1e-3, 0.1),
        "n_critic_updates": [5, 10, 20],
    },
)


def _for_teams(single: Entry) -> Entry:
    own = f"sb3_ext:Dual{single.class_name}"
    return replace(single, name=f"dual_{single.name}", own=own, stock=None, action_spaces=_TEAM_ACTIONS)


_ENTRIES = (
    *map(_for_teams, (_PPO, _A2C, _ACKTR)),
    *(_DUAL_SAC, _ACKTR, _GAIL, _GAC, _OPTION_A3C, _PPO, _A2C, _DDPG, _DQN, _SAC, _TD3),
    *(_ARS, _CROSSQ, _PPO_LSTM, _QRDQN, _TQC, _TRPO),
)
BUILT_IN = {entry.name: entry for entry in _ENTRIES}
