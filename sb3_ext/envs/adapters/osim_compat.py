"""Running osim-rl's ``L2M2019Env`` on current OpenSim, NumPy and SciPy, without leaving any of them patched."""

import io
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout
from importlib import metadata, util
from types import ModuleType, SimpleNamespace
from typing import Any
from unittest.mock import patch

import numpy as np


class _OldNumpy:
    """NumPy as the target field's code expects it, with the env's generator in place of the global one."""

    def __init__(self, generator: Callable[[], np.random.Generator]) -> None:
        self.random = SimpleNamespace(uniform=lambda *bounds: generator().uniform(*bounds))

    @staticmethod
    def diff(pair: np.ndarray) -> float:
        """``np.diff`` of a pair, as a scalar. The caller assigns it to single entries, where NumPy now refuses an array."""
        return pair[1] - pair[0]

    def __getattr__(self, name: str) -> Any:
        return getattr(np, name)


def _interp2d(x: np.ndarray, y: np.ndarray, z: np.ndarray, kind: str) -> Callable[[float, float], np.ndarray]:
    from scipy.interpolate import RectBivariateSpline

    spline = RectBivariateSpline(x, y, z.T, kx=1, ky=1)
    return lambda at_x, at_y: spline(at_x, at_y)[0]


def _target_module(generator: Callable[[], np.random.Generator]) -> ModuleType:
    """A private copy of ``envs.target``, found by its path, since any user's ``envs`` would hide it."""
    path = metadata.distribution("osim-rl").locate_file("envs/target/v_tgt_field.py")
    spec = util.spec_from_file_location("osim_target_field", str(path))
    assert spec is not None and spec.loader is not None
    module = util.module_from_spec(spec)
    global_state = np.random.get_state()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", SyntaxWarning)
        spec.loader.exec_module(module)
    np.random.set_state(global_state)  # One of its default arguments draws a number.
    vars(module).update(np=_OldNumpy(generator), interpolate=SimpleNamespace(interp2d=_interp2d))
    return module


@contextmanager
def _importable_as(name: str, module: ModuleType) -> Iterator[None]:
    before = sys.modules.get(name)
    sys.modules[name] = module
    try:
        yield
    finally:
        del sys.modules[name]
        if before is not None:
            sys.modules[name] = before


def build_simulator(difficulty: int, integrator_accuracy: float, generator: Callable[[], np.random.Generator]) -> Any:
    """An ``osim.env.L2M2019Env`` that draws its targets from ``generator()``. Its local target field is all zeros."""
    import opensim
    from osim.env import L2M2019Env

    class Controller(opensim.PrescribedController):
        def addActuator(self, actuator: Any) -> None:
            self.latest_name = actuator.getName()
            super().addActuator(actuator)

        def prescribeControlForActuator(self, index: int, function: Any) -> None:
            super().prescribeControlForActuator(self.latest_name, function)  # OpenSim 4.6 takes the name.

    class Simulator(L2M2019Env):
        def get_reward_1(self) -> float:
            try:
                return super().get_reward_1()
            except UnboundLocalError:
                # osim-rl's bonus for reaching the time limit reads a variable that only a footstep sets.
                terms = self.d_reward
                return terms["alive"] + terms["weight"]["footstep"] * terms["footstep"]["del_t"] + 10

    targets: Any = _target_module(generator)
    # The field would take 242 interpolations a step, and only its centre is used.
    targets.VTgt0.get_vtgt_field_local = lambda self, pose: np.zeros((2, 11, 11))
    opensim.Logger.removeFileSink()
    opensim.Logger.setLevelString("error")
    with (
        _importable_as("envs.target", targets),
        patch.object(opensim, "PrescribedController", Controller),
        redirect_stdout(io.StringIO()),
        warnings.catch_warnings(),
    ):
        warnings.filterwarnings("ignore", ".*Box bound precision")
        simulator = Simulator(visualize=False, integrator_accuracy=integrator_accuracy, difficulty=difficulty)
    simulator.footstep = dict(simulator.footstep)  # As a class attribute it would be shared by all envs.
    return simulator
