"""The environment variables that a runner gets."""

from __future__ import annotations

import os
import re
import sys
from pathlib import Path

_ONE_THREAD = dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"), "1")
# Fresh memory is slow to touch, so PyTorch and the compilers take it in huge pages, and keep what they free.
_MALLOC = {"hugetlb": 1, "top_pad": 2**23, "mmap_threshold": 2**25, "trim_threshold": 2**27}
_FEW_FAULTS = {
    "THP_MEM_ALLOC_ENABLE": "1",
    "GLIBC_TUNABLES": ":".join(f"glibc.malloc.{name}={value}" for name, value in _MALLOC.items()),
}
_ALLOWED = re.compile(
    r"PATH|HOME|USER|LOGNAME|LANG|TZ|VIRTUAL_ENV|CONDA_PREFIX|CONDA_BUILD_SYSROOT|GLIBC_TUNABLES|MAX_JOBS|THP_\w+"
    r"|CC|CXX|CPP|AR|AS|LD|(C|CXX|CPP|LD)FLAGS|CPATH|(C_INCLUDE|CPLUS_INCLUDE|LIBRARY|COMPILER)_PATH|GCC_EXEC_PREFIX"
    r"|(PYTHON|CUDA|TORCH|PYTORCH|CUBLAS).*"
    r"|(LC|LD|NVIDIA|NVCC|NVPL|CUDNN|CUTLASS|CUTE|TRITON|PTXAS|ATEN|OMP|MKL|KMP|OPENBLAS|NIX)_.*"
)
# NVIDIA_API_KEY has an allowed prefix, and a remote cache is shared with other candidates.
_WITHHELD = re.compile(r"KEY|TOKEN|SECRET|PASSW|CREDENTIAL|AUTH|REMOTE|REDIS|CACHE_MANAGER")
_FOLDERS = {
    "HOME": ".home",
    "TMPDIR": ".tmp",
    "XDG_CACHE_HOME": ".home/.cache",
    "TRITON_HOME": ".home",
    "TRITON_CACHE_DIR": ".triton",
    "TRITON_DUMP_DIR": ".tmp/dump",
    "TORCH_HOME": ".home/.cache/torch",
    "TORCH_EXTENSIONS_DIR": "",
    "TORCHINDUCTOR_CACHE_DIR": ".inductor",
    "PYTORCH_KERNEL_CACHE_PATH": ".tmp",
    "CUDA_CACHE_PATH": ".cuda",
    "CCACHE_DIR": ".ccache",
}


def whole() -> dict[str, str]:
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    # ninja, which builds extensions, is installed beside the interpreter.
    path = os.pathsep.join([environment.get("PATH", os.defpath), str(Path(sys.executable).parent)])
    return {**_FEW_FAULTS, **environment, **_ONE_THREAD, "PATH": path}


def allowed() -> dict[str, str]:
    """What Python, compilers and CUDA need, less the user's own cache folders."""
    return {
        name: value
        for name, value in whole().items()
        if _ALLOWED.fullmatch(name) and not _WITHHELD.search(name) and (name == "HOME" or name not in _FOLDERS)
    }


def confined(scratch: Path) -> dict[str, str]:
    folders = {name: str(scratch / folder) for name, folder in _FOLDERS.items()}
    return {"PYTHONUSERBASE": os.path.expanduser("~/.local"), **allowed(), **folders, "PYTHONDONTWRITEBYTECODE": "1"}
