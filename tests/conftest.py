import multiprocessing

import pytest
import torch as th

th.set_num_threads(1)
# Most of a new process's seconds go into these imports. The fork server holds nothing else of the test that asks for one.
multiprocessing.set_forkserver_preload(["sb3_ext.callbacks.resuming", "torch._dynamo"])


@pytest.fixture(params=["tuned", "torch"])
def backend(request):
    return request.param
