"""The exact names that a pickle may ask for in safe mode, each as ``module:name``.

No class here reads or writes files, starts anything, or looks up a name that it is given. Keep it so.
"""

from sb3_ext.core.built_in import BUILT_IN, SHARED_ALIASES


def _in(module: str, names: str) -> set[str]:
    return {f"{module}:{name}" for name in names.split()}


_SB3 = "stable_baselines3"

CALLED = frozenset(
    _in("builtins", "set frozenset bytearray slice range complex")
    | _in("collections", "deque OrderedDict")
    | _in("torch", "device")
    | _in(f"{_SB3}.common.type_aliases", "TrainFrequencyUnit")
    | _in(f"{_SB3}.her.goal_selection_strategy", "GoalSelectionStrategy")
)
"""Classes that a pickle may call."""

FILLED = frozenset(
    _in("gymnasium.spaces.box", "Box")
    | _in("gymnasium.spaces.dict", "Dict")
    | _in("gymnasium.spaces.tuple", "Tuple")
    | _in("gymnasium.spaces.discrete", "Discrete")
    | _in("gymnasium.spaces.multi_discrete", "MultiDiscrete")
    | _in("gymnasium.spaces.multi_binary", "MultiBinary")
    | _in(f"{_SB3}.common.type_aliases", "TrainFreq")
    | _in(f"{_SB3}.common.utils", "ConstantSchedule FloatSchedule LinearSchedule")
    | _in(f"{_SB3}.common.noise", "NormalActionNoise OrnsteinUhlenbeckActionNoise VectorizedActionNoise")
    | _in(f"{_SB3}.common.buffers", "ReplayBuffer DictReplayBuffer NStepReplayBuffer")
    | _in(f"{_SB3}.her.her_replay_buffer", "HerReplayBuffer")
    | _in(f"{_SB3}.common.running_mean_std", "RunningMeanStd")
    | _in(f"{_SB3}.common.vec_env.vec_normalize", "VecNormalize")
    | _in("sb3_contrib.common.recurrent.type_aliases", "RNNStates")
    | _in("sb3_ext", "PrioritizedReplayBuffer")
    | _in("sb3_ext.core.schedules", "Schedule")
    | _in("sb3_ext.spaces.agents", "AgentSpec")
    | _in("sb3_ext.training.off_policy.team_replay", "TeamReplayBuffer DictTeamReplayBuffer")
)
"""Classes of which a pickle may make empty instances, and then set their attributes."""

_ALIASED = {*SHARED_ALIASES.values(), *(source for entry in BUILT_IN.values() for source in entry.aliases.values())}
_OPTIMIZERS = ("Adadelta", "Adagrad", "Adam", "Adamax", "AdamW", "NAdam", "RAdam", "RMSprop", "SGD")
_POLICIES = "CnnPolicy MultiInputPolicy"

NAMED = frozenset(
    {source for source in _ALIASED if isinstance(source, str)}
    | _in("sb3_ext.multiagent.portable", "NormalisingExtractor")
    | _in("sb3_ext.nn.policies.layer_norm", "NormedActorCriticPolicy NormedSACPolicy")
    | _in(f"{_SB3}.common.policies", "ActorCriticPolicy ActorCriticCnnPolicy MultiInputActorCriticPolicy")
    | _in(f"{_SB3}.dqn.policies", f"DQNPolicy {_POLICIES}")
    | _in(f"{_SB3}.sac.policies", f"SACPolicy {_POLICIES}")
    | _in(f"{_SB3}.td3.policies", f"TD3Policy {_POLICIES}")
    | _in(f"{_SB3}.common.torch_layers", "FlattenExtractor NatureCNN CombinedExtractor")
    | _in(f"{_SB3}.common.buffers", "RolloutBuffer DictRolloutBuffer")
    | _in(f"{_SB3}.common.sb2_compat.rmsprop_tf_like", "RMSpropTFLike")
    | _in("sb3_contrib.tqc.policies", f"TQCPolicy {_POLICIES}")
    | _in("sb3_contrib.qrdqn.policies", f"QRDQNPolicy {_POLICIES}")
    | _in("sb3_contrib.crossq.policies", "CrossQPolicy")
    | _in("sb3_contrib.ars.policies", "ARSPolicy ARSLinearPolicy")
    | _in("sb3_contrib.common.maskable.buffers", "MaskableRolloutBuffer MaskableDictRolloutBuffer")
    | _in("sb3_contrib.common.maskable.policies", "MaskableActorCriticPolicy MaskableActorCriticCnnPolicy")
    | _in("sb3_contrib.common.maskable.policies", "MaskableMultiInputActorCriticPolicy")
    | _in("sb3_contrib.common.recurrent.policies", "RecurrentActorCriticPolicy RecurrentActorCriticCnnPolicy")
    | _in("sb3_contrib.common.recurrent.policies", "RecurrentMultiInputActorCriticPolicy")
    | _in("torch.nn.modules.activation", "CELU ELU GELU Hardsigmoid Hardswish Hardtanh LeakyReLU Mish PReLU")
    | _in("torch.nn.modules.activation", "ReLU ReLU6 SELU SiLU Sigmoid Softplus Softsign Tanh")
    | _in("torch.nn.modules.linear", "Identity")
    | {f"torch.optim.{name.lower()}:{name}" for name in _OPTIMIZERS}
    | _in("numpy", "float32 float64")
)
"""Classes that a pickle may only refer to, as the values of settings."""

GENERATOR_PARTS = frozenset(
    _in("numpy.random._pickle", "__generator_ctor __bit_generator_ctor __randomstate_ctor")
    | _in("numpy.random.bit_generator", "SeedSequence __pyx_unpickle_SeedSequence")
    | _in("numpy.random._pcg64", "PCG64")
    | _in("numpy.random._mt19937", "MT19937")
    | _in("gym.utils.seeding", "RandomNumberGenerator RandomNumberGenerator._generator_ctor")
)
"""Parts of random generators, which are never imported. A space is loaded without its saved generator."""

OF_OLD_LIBRARIES = frozenset(
    {name.replace("gymnasium", "gym") for name in FILLED if name.startswith("gymnasium")}
    | _in("rl_zoo3.utils", "SimpleLinearSchedule")
)
"""Classes of ``gym`` and RL Zoo, never imported. An empty class takes their attributes, to build a modern equivalent."""
