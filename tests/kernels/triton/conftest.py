import pytest
import torch


@pytest.fixture
def device(triton):
    """Where tensors are to be made: on the GPU or, for the interpreter, on the CPU."""
    return torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")


@pytest.fixture
def launched(triton, monkeypatch):
    """The names of the kernels that have been launched."""
    names, run = [], triton.runtime.run_kernel
    monkeypatch.setattr(
        triton.runtime, "run_kernel", lambda kernel, *rest: names.append(kernel.__name__) or run(kernel, *rest)
    )
    return names
