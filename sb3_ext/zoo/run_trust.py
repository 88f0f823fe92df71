"""Safe mode's checks of the code and the paths that a run's folder or a zip's env may name."""

from sb3_ext.core.env_ids import OBSTACLE_TOWER
from sb3_ext.core.trust import UntrustedFileError, is_safe_mode, may_use
from sb3_ext.persistence.checkpoint_trust import check_has_no_links
from sb3_ext.zoo.run_folder import RunFolder, RunSettings

_GYMNASIUM_WRAPPERS = (
    *("AtariPreprocessing", "ClipAction", "ClipReward", "FilterObservation", "FlattenObservation", "FrameStackObservation"),
    *("GrayscaleObservation", "NormalizeObservation", "NormalizeReward", "RescaleAction", "ResizeObservation"),
    *("TimeAwareObservation", "TimeLimit"),
)
_OUR_WRAPPERS = (
    "ActionRepeat",
    "L2MShapedReward",
    "MiniGridView",
    "MirroredGait",
    "MuscleGroups",
    "ObserveState",
    "SplitAgents",
    "TupleAgents",
    "VisitedRooms",
)
_STOCK_IMPORTS = frozenset(
    {
        *(f"gymnasium.wrappers.{name}" for name in _GYMNASIUM_WRAPPERS),
        *(f"sb3_ext.envs.{name}" for name in _OUR_WRAPPERS),
        *("stable_baselines3.common.vec_env.VecFrameStack", "stable_baselines3.common.vec_env.VecTransposeImage"),
        *("sb3_ext.EpisodeStatsCallback", "sb3_ext.PhaseTimerCallback"),
        *("stable_baselines3.common.atari_wrappers.AtariWrapper", "sb3_contrib.common.wrappers.TimeFeatureWrapper"),
    }
)


def check_may_import(path: str) -> None:
    """Refuse a config's dotted path, unless it is on the allow-list or the user has named its module."""
    if path not in _STOCK_IMPORTS and not may_use(path):
        raise UntrustedFileError("The config", [path])


def check_is_own_code(path: str, found: object) -> None:
    """Refuse an object that a trusted module imports but does not define, such as ``my_envs.os.mkdir``."""
    if path not in _STOCK_IMPORTS and not may_use(str(getattr(found, "__module__", None))):
        raise UntrustedFileError("The config", [path])


def check_may_write(folder: RunFolder, given_tensorboard_log: str | None) -> None:
    """Refuse to resume a run that would write outside its folder, except to the TensorBoard folder that the user typed."""
    check_has_no_links(folder.path)
    tensorboard_log = folder.settings.tensorboard_log
    if is_safe_mode() and tensorboard_log and tensorboard_log != given_tensorboard_log:
        raise UntrustedFileError(str(folder.path), [f"--tensorboard-log {tensorboard_log}"])


def check_may_build(env_id: str) -> None:
    """Refuse an env id that imports a module (``module:Env-v0``), and Obstacle Tower, whose kwargs name a program to run."""
    module, _, name = env_id.rpartition(":")
    is_tower = name.partition("-v")[0] == OBSTACLE_TOWER.partition("-v")[0]
    is_harmless = not is_tower and (not module or may_use(module))
    if not (is_harmless or may_use(env_id)):
        raise UntrustedFileError("The run", [f"the env {env_id}"])


def check_may_start(settings: RunSettings) -> None:
    """Refuse the settings in an ``args.yml`` that import a module or start a program."""
    if not is_safe_mode():
        return
    check_may_build(settings.env)
    needs = [f"--gym-packages {package}" for package in settings.gym_packages if not may_use(package)]
    if settings.env_python is not None and not may_use(settings.env_python):
        needs.append(f"--env-python {settings.env_python}")
    if needs:
        raise UntrustedFileError("The run", needs)
