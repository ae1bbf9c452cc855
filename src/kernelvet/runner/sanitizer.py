"""NVIDIA's compute-sanitizer: where it is, how a runner starts under it, and what its log says."""

from __future__ import annotations

import os
import shutil


def sanitizer_path() -> str | None:
    toolkits = [os.environ.get("CUDA_HOME"), os.environ.get("CUDA_PATH"), "/usr/local/cuda"]
    folders = [os.environ.get("PATH", os.defpath), *(os.path.join(toolkit, "bin") for toolkit in toolkits if toolkit)]
    return shutil.which("compute-sanitizer", path=os.pathsep.join(folders))
