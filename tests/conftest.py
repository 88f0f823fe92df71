import pytest
import torch as th

th.set_num_threads(1)


@pytest.fixture(params=["tuned", "torch"])
def backend(request):
    return request.param
