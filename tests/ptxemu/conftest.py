import pytest
import torch
import triton


class Skipped(pytest.Module):
    def collect(self):
        pytest.skip("the emulator needs Triton 3.6, as gatedscan's native kernels do")


def pytest_pycollect_makemodule(module_path, parent):
    """Gluon's interface changes between releases, so these files may not even import."""
    return None if triton.__version__.startswith("3.6.") else Skipped.from_parent(parent, path=module_path)


@pytest.fixture
def gpu_arch():
    major, minor = torch.cuda.get_device_capability()
    if (major, minor) not in ((9, 0), (10, 0)):
        pytest.skip("needs an sm_90 or sm_100 GPU")
    return major * 10
