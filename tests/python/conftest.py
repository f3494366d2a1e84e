import pytest
import torch

torch.set_num_threads(1)

NEEDS_CUDA = pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA device")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=NEEDS_CUDA)])
def device(request):
    return request.param


@pytest.fixture(params=[pytest.param("cuda", marks=NEEDS_CUDA)])
def cuda(request):
    return request.param


@pytest.fixture(autouse=True)
def seeded_torch():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def gradients_on():
    """Another suite in this process turns them off whenever it has to run an oracle."""
    with torch.enable_grad():
        yield
