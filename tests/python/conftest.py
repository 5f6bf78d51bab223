import os
from pathlib import Path

import pytest
import torch

import attnkit

os.environ["PYTHONPATH"] = str(Path(attnkit.__file__).parents[1])  # for the programs that tests start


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
