"""What only a Hopper GPU can show: that the emulator computes what the hardware does, and that no access strays."""

import json
import os
import shutil
import subprocess
import sys
from unittest import mock

import pytest
import torch
from native_support import emulated, needs_gluon
from recurrence_support import call, each, make, results

from gatedscan import portable
from gatedscan.portable import plan
from gatedscan.portable.launch import Launcher
from gatedscan.selftest.case import MEMBERS, SWEPT, Case

pytestmark = [pytest.mark.gpu, needs_gluon]
RESULTS = {
    "scan": ("states", "U"),
    "reverse_scan": ("d_states", "dR", "d_initial"),
    "gradients": ("dq", "dk", "dv", "dg", "db", "dw"),
}


@pytest.fixture(autouse=True)
def on_hopper():
    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs a Hopper GPU")


def on_cpu(value):
    return value.to("cpu", copy=True) if isinstance(value, torch.Tensor) else value


class Twice:
    """Runs each stage on the GPU, and in the emulator on copies of the same inputs, and notes the differences."""

    def __init__(self, stages):
        self.stages, self.prepare, self.works_in_place, self.gaps = stages, stages.prepare, stages.works_in_place, {}

    def __getattr__(self, stage):
        return lambda launch, **tensors: self.run(stage, launch, tensors)

    def run(self, stage, launch, tensors):
        import ptxemu

        if stage == "scan" and launch.x.b is None:  # That one is portable.
            self.stages.scan(launch, **tensors)
            return
        if stage != "gradients":
            tensors[RESULTS[stage][0]].zero_()  # Idle slots are never written.
        twin = Launcher(type(launch.x)(*map(on_cpu, launch.x)), type(launch.settings)(*map(on_cpu, launch.settings)))
        twin.named = {name: on_cpu(value) for name, value in launch.named.items()}
        copies = {name: on_cpu(value) for name, value in tensors.items()}
        getattr(self.stages, stage)(launch, **tensors)
        with ptxemu.emulate(90):
            getattr(self.stages, stage)(twin, **copies)
        for name in (name for name in RESULTS[stage] if tensors[name] is not None):
            real, found = tensors[name].cpu().double(), copies[name].double()
            self.gaps[name] = ((real - found).norm() / real.norm()).item(), (real == found).double().mean().item()


def gaps(case):
    from gatedscan.native.stages import Stages

    made, twice = case.call([150, 70], 1, 2), Twice(Stages(case.scan_block))
    with mock.patch.object(plan, "gpu", return_value=plan.gpu(made.x.q.device)._replace(multiprocessors=3)):
        portable.Stages.backward(twice, made.x, made.settings, None, made.d_output, made.d_final)
    return twice.gaps


@pytest.mark.parametrize("values", [64, 128])
@pytest.mark.parametrize("member", [member for member in MEMBERS if member not in SWEPT])
def test_the_emulator_agrees_with_the_gpu(member, values, record_property):
    """Sums are taken in another order, so a few results round the other way. Rounding them all is an error of 2e-3."""
    found = gaps(Case(member, values, values))
    record_property("relative error and share of equal elements", found)
    assert len(found) >= 6 and all(error < 5e-4 for error, _ in found.values()), found


@pytest.mark.parametrize("values", [64, 128])
@pytest.mark.parametrize("member", SWEPT)
def test_so_do_the_sweeps(member, values, record_property, monkeypatch):
    monkeypatch.setattr("gatedscan.native.sweeps.SEGMENT", 128)
    x = make(member, K=128, V=values)
    real = results(lambda y: call(member, y, backend="native"), each(torch.Tensor.cuda, x))
    with emulated(90):
        found = results(lambda y: call(member, y, backend="native"), x)
    gaps = {
        name: ((y.cpu().double() - found[name]).norm() / y.double().norm().cpu()).item() for name, y in real.items()
    }
    record_property("relative error", gaps)
    assert all(gap < 5e-4 for gap in gaps.values()), gaps


def memcheck(*arguments):
    tool = shutil.which("compute-sanitizer")
    if tool is None:
        pytest.skip("needs compute-sanitizer")
    command = [tool, "--tool", "memcheck", "--kernel-name", "kns=native_", sys.executable, *arguments]
    environment = os.environ | {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1", "PYTHONPATH": os.pathsep.join(sys.path)}
    printed = subprocess.run(
        command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    ).stdout
    if "Device not supported" in printed:
        pytest.skip("compute-sanitizer does not support this device")
    return printed


@pytest.mark.parametrize("member", MEMBERS)
def test_memcheck_finds_nothing(member):
    cases = [Case(member, 128, 128), Case(member, 64, 64)]
    printed = memcheck("-m", "gatedscan.selftest.process", "compare", *map(json.dumps, cases))
    assert printed.count('"fault": null') == len(cases) and "ERROR SUMMARY: 0 errors" in printed, printed[:4000]


def test_memcheck_would_find_a_stray_access(tmp_path):
    script = tmp_path / "stray.py"
    script.write_text(
        "import torch, triton, triton.language as tl\n"
        "@triton.jit\n"
        "def native_stray(x):\n"
        "    tl.store(x + 300, 1.0)\n"
        "native_stray[(1,)](torch.zeros(256, device='cuda'))\n"
        "torch.cuda.synchronize()\n"
    )
    assert "Invalid __global__ write" in memcheck(str(script))
