import sys
from multiprocessing import forkserver

import numpy as np
import pytest
import torch as th

from sb3_ext import Demonstrations

th.set_num_threads(1)
# Most of a new process's seconds go into these imports. The fork server holds nothing else of the test that asks for one.
forkserver.set_forkserver_preload(["sb3_ext.zoo.tuning.trial", "torch._dynamo"])


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not th.cuda.is_available():
        pytest.skip("needs a GPU")


@pytest.fixture(autouse=True, scope="session")
def fork_server():
    """Started here, so that it has no test's signal mask."""
    forkserver.ensure_running()


@pytest.fixture(autouse=True)
def rl_zoo_stays_out():
    was_out = "rl_zoo3.gym_patches" not in sys.modules
    yield
    assert not (was_out and "rl_zoo3.gym_patches" in sys.modules), "It replaces TimeLimit for every later test."


@pytest.fixture(autouse=True)
def deterministic_torch_ends_with_its_test():
    yield
    th.use_deterministic_algorithms(False)


@pytest.fixture(params=["tuned", "torch"])
def backend(request):
    return request.param


@pytest.fixture
def needed(algo, tmp_path):
    """The values of a config that ``algo`` cannot do without, on Pendulum."""
    if algo != "gail":
        return {}
    Demonstrations([{"obs": np.ones((5, 3)), "acts": np.ones((4, 1)), "terminal": False}]).save(tmp_path / "expert.npz")
    return {"demonstrations": str(tmp_path / "expert.npz")}
