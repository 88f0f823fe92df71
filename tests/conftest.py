from multiprocessing import forkserver

import pytest
import torch as th

th.set_num_threads(1)
# Most of a new process's seconds go into these imports. The fork server holds nothing else of the test that asks for one.
forkserver.set_forkserver_preload(["sb3_ext.zoo.tuning.trial", "torch._dynamo"])


@pytest.fixture(autouse=True, scope="session")
def fork_server():
    """Started here, so that it has no test's signal mask."""
    forkserver.ensure_running()


@pytest.fixture(params=["tuned", "torch"])
def backend(request):
    return request.param
