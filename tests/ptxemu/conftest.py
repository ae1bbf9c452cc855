import pytest
import torch
import triton

# Gluon's interface changes between releases, and gatedscan's native kernels are for this one.
collect_ignore_glob = [] if triton.__version__.startswith("3.6.") else ["test_*.py"]


@pytest.fixture
def gpu_arch():
    major, minor = torch.cuda.get_device_capability()
    if (major, minor) not in ((9, 0), (10, 0)):
        pytest.skip("needs an sm_90 or sm_100 GPU")
    return major * 10
