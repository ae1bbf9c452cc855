"""The package works outside the checkout. Its dependencies are borrowed from this environment."""

import json
import shutil
import subprocess
import sys
import sysconfig

import pytest
from support import ROOT


@pytest.mark.full
@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_an_installed_copy_runs_a_check(origin, tmp_path):
    def run(*command):
        return subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)

    if origin == "wheel":
        assert run(sys.executable, "-m", "build", "--outdir", "dist", ROOT).returncode == 0
    source = next(tmp_path.glob("dist/*.whl")) if origin == "wheel" else f"git+{ROOT.as_uri()}"
    assert run(sys.executable, "-m", "venv", "env").returncode == 0
    assert run("env/bin/pip", "install", "--no-deps", source).returncode == 0
    (next(tmp_path.glob("env/lib/*/site-packages")) / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    shutil.copytree(ROOT / "examples" / "softmax", tmp_path, dirs_exist_ok=True)
    for module in ("kernelvet", "gatedscan.portable.kernels.scans"):
        assert run("env/bin/python", "-c", f"import {module} as m; print(m.__file__)").stdout.startswith(str(tmp_path))
    report = json.loads(run("env/bin/kernelvet", "check", "reference.py", "plausible.py", "--json").stdout)
    assert report["gates"]["CMP-03"]["status"] == "fail"
