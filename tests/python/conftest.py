import os
import sys

import pytest
import torch

# The programs that tests start must find what this one finds.
os.environ["PYTHONPATH"] = os.pathsep.join(sys.path)


@pytest.fixture(params=["cpu", "cuda"])
def device(request):
    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip("no GPU")
    torch.manual_seed(0)
    return request.param


@pytest.fixture
def gpu():
    if not torch.cuda.is_available():
        pytest.skip("no GPU")
    torch.manual_seed(0)
    return "cuda"
