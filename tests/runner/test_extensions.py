import functools
import shutil
import subprocess
import sysconfig
import warnings
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, seed
from hypothesis import strategies as st
from torch.utils import cpp_extension
from torch.utils._python_dispatch import TorchDispatchMode

from kernelvet.runner.extensions import headers, lean_first, scope

SOURCE = """
#include <numeric>
torch::Tensor scaled(const torch::Tensor& x, float scale, int shift, bool negate) {
    TORCH_CHECK(x.dim() == 1, "needs one axis, not ", x.sizes());
    auto y = torch::empty_like(x);
    AT_DISPATCH_FLOATING_TYPES_AND_HALF(x.scalar_type(), "scaled", [&] {
        for (int i = 0; i < x.numel(); ++i) y.data_ptr<scalar_t>()[i] = abs(x.data_ptr<scalar_t>()[i] * scale) + shift;
    });
    return negate ? -y : y;
}
std::tuple<torch::Tensor, int64_t> filled(int64_t n, c10::optional<torch::Tensor> bias) {
    auto y = torch::full({n}, 2, torch::TensorOptions().dtype(torch::kFloat32));
    return {bias ? torch::relu_(y.add_(*bias)) : y, n};
}
std::vector<at::Tensor> both(at::Tensor x) { return {x.sum(0), at::Tensor(), std::get<0>(torch::max(x, 0))}; }
double total(const std::vector<int64_t>& sizes, std::tuple<int, double> line) {
    return std::accumulate(sizes.begin(), sizes.end(), 0) * std::get<0>(line) + std::get<1>(line);
}
int nothing() { return 7; }
void trouble(size_t kind) {
    if (kind == 0) TORCH_WARN("take care");
    if (kind == 1) TORCH_CHECK_INDEX(false, "too far");
    if (kind == 2) throw std::invalid_argument("plain");
    if (kind == 3) throw 3;
}
"""
FUNCTIONS = ["scaled", "filled", "both", "total", "nothing", "trouble"]
X = torch.tensor([-1.5, 2.25])
NUMBERS = (2, 2.5, True, None, "2", 2**31, -1, 2**70, np.float32(1.5), np.int64(3), torch.tensor(2.5), X, [1])
CALLS = [
    *[("scaled", (x, 2, 1, False)) for x in (X, X.half(), X.long(), X[None], torch.nn.Parameter(X), None, 1.0)],
    *[("scaled", (X, value, 1, True)) for value in NUMBERS],
    *[("scaled", (X, 2, value, True)) for value in NUMBERS],
    *[("scaled", (X, 2, 1, value)) for value in NUMBERS],
    *[("filled", args) for args in ((2, None), (2, X), (3, X), (-1, None), (2,), (2, None, None))],
    *[("both", (x,)) for x in (X, X.clone().requires_grad_(), X[:0])],
    *[("total", (sizes, (2, 0.5))) for sizes in ([1, 2], X.shape, {3}, range(4), [], [1.5], "12", b"1", 1, {1: 2})],
    *[("total", ([1], line)) for line in ([2, 1], (2,), (2, 1, 0), (2.5, 1), {2, 1}, None)],
    *[("nothing", args) for args in ((), (1,))],
    *[("trouble", (kind,)) for kind in (0, 1, 2, 3, 4, -1)],
]


def build(load, folder, name):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TORCH_EXTENSIONS_DIR", str(folder))
        return load(name, SOURCE, functions=FUNCTIONS)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("extensions")


@pytest.fixture(scope="module")
def lean(folder):
    library = build(lean_first(cpp_extension.load_inline), folder, "sample")
    assert Path(library.__file__).parent.name.startswith("lean-")
    return library


def test_a_lean_extension_computes_and_raises(lean):
    assert lean.scaled(X, 1, 1, True).tolist() == [-2.5, -3.25]  # `abs` is not the integer one.
    values, count = lean.filled(2, -X)
    assert (values.tolist(), values.dtype, count) == ([3.5, 0], torch.float32, 2)
    assert lean.both(X) == [0.75, None, 2.25]
    with pytest.raises(RuntimeError, match=r"^needs one axis, not \[1, 2\]$"):
        lean.scaled(X[None], 1, 1, True)
    with pytest.raises(TypeError, match="incompatible function arguments"):
        lean.scaled(X, 1, 1.5, True)
    with pytest.warns(UserWarning, match="take care"):
        lean.trouble(0)


def test_neither_this_runner_nor_the_next_compiles_again(lean, folder):
    def stamps():
        return {path: path.stat().st_mtime_ns for path in folder.rglob("*") if path.suffix in (".o", ".so")}

    before = stamps()
    for _ in range(2):
        again = build(lean_first(cpp_extension.load_inline), folder, "sample")
        assert again.__file__ == lean.__file__ and again.filled(1, None)[1] == 1
        del cpp_extension.JIT_EXTENSION_VERSIONER.entries["sample"]  # As in a new process.
    assert len(before) == 2 and stamps() == before


class Recorded(TorchDispatchMode):
    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.seen.append(str(function))
        return function(*args, **kwargs or {})


def outcome(library, name, args):
    mode = Recorded()
    mode.seen = []
    with warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("always")
        try:
            with mode:
                result = getattr(library, name)(*args)
        except Exception as error:
            return type(error), str(error).splitlines()[0]
    return repr(result), mode.seen, [str(warning.message).split(" (Triggered")[0] for warning in warned]


@pytest.mark.full
def test_a_lean_extension_does_what_the_ordinary_one_does(lean, tmp_path):
    ordinary = build(cpp_extension.load_inline, tmp_path, "ordinary")
    assert [outcome(lean, *call) for call in CALLS] == [outcome(ordinary, *call) for call in CALLS]


@pytest.fixture
def builds(monkeypatch, tmp_path):
    """Each build's name and whether it was lean, with a compiler that always fails."""
    seen = []

    def fail(name, build_directory, **_):
        seen.append((name, Path(build_directory).name.startswith("lean-")))
        raise RuntimeError(f"Error building extension in {build_directory}")

    monkeypatch.setenv("TORCH_EXTENSIONS_DIR", str(tmp_path))
    monkeypatch.setattr(cpp_extension, "_write_ninja_file_and_build_library", fail)
    monkeypatch.setattr(cpp_extension.JIT_EXTENSION_VERSIONER, "entries", {})
    return seen


def test_a_failed_lean_build_leaves_no_trace_and_is_not_tried_again(builds, tmp_path):
    for _ in range(2):
        with pytest.raises(RuntimeError, match=r"broken$") as raised:
            lean_first(cpp_extension.load_inline)("broken", ["int f();"], functions=["f"], verbose=True)
        assert raised.value.__context__ is None
        cpp_extension.JIT_EXTENSION_VERSIONER.entries.clear()
    assert builds == [("broken", True), ("broken", False), ("broken", False)]
    assert (tmp_path / "broken" / "main.cpp").read_text().count("PYBIND11_MODULE") == 1


def test_a_lean_build_that_was_killed_is_not_waited_for(builds, tmp_path, monkeypatch):
    def killed(build_directory, **_):
        raise KeyboardInterrupt

    load = functools.partial(lean_first(cpp_extension.load_inline), "slow", "int f();", functions="f")
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(cpp_extension, "_write_ninja_file_and_build_library", killed)
        load()
    (next((tmp_path / "slow").glob("lean-*")) / "lock").touch()
    cpp_extension.JIT_EXTENSION_VERSIONER.entries.clear()
    with pytest.raises(RuntimeError):
        load()
    assert builds == [("slow", False)]


PLAIN = {"name": "plain", "cpp_sources": "int f();", "functions": ["f"], "extra_cuda_cflags": ["-O3", "-use_fast_math"]}
RISKS = [
    "#define N 8\n#include <torch/extension.h>",  # It breaks the real header.
    "using namespace std;",
    "#ifndef CHECK\n#endif",
    "#ifdef TORCH_VERSION_MAJOR\n#endif",
    "auto y = torch::zeros({1}, torch::requires_grad());",
    "auto y = torch::tensor({1.0});",  # `at::tensor` would make it float64.
    '#include "mine.h"',
    "#include <ATen/Parallel.h>",
    "PYBIND11_MODULE(TORCH_EXTENSION_NAME, m) {}",
]
HARMLESS = st.lists(
    st.sampled_from(["", "#include <cuda.h>", "#include <torch/extension.h>", "// using namespace std;", "/* LOG */"])
)


@seed(0)
@given(HARMLESS, st.sampled_from(RISKS), st.sampled_from(["cpp_sources", "cuda_sources"]), st.booleans())
def test_a_source_that_could_tell_the_difference_is_built_in_full(lines, risk, file, joined):
    def fits(parts):
        return scope.fits({**PLAIN, file: "\r\n".join(parts) if joined else parts})

    assert fits([*lines, 'auto s = "//";'])
    assert not fits([*lines, f'auto s = "//";\n{risk}' if risk.startswith("#") else f'auto s = "//"; {risk}'])


@pytest.mark.parametrize(
    "change",
    [
        {"extra_cflags": ["-DN=8"]},
        {"extra_cuda_cflags": ["-Xcompiler=-Werror"]},
        {"extra_cflags": ["-O2 -std=c++14"]},
        {"extra_include_paths": ["mine"]},
        {"build_directory": "mine"},
        {"is_python_module": False},
        {"with_pytorch_error_handling": False},
    ],
)
def test_unusual_arguments_are_built_in_full(change):
    assert scope.fits(PLAIN) and not scope.fits({**PLAIN, **change})


KERNEL = """
#include <torch/extension.h>
template <class T> __global__ void kernel(const T* x, T* y, float low) {
    T value = x[threadIdx.x];
    y[threadIdx.x] = max(abs(value), low) + std::exp(value) * (value + value) + pow(value, 2) / std::abs(low);
}
torch::Tensor run(torch::Tensor x) {
    auto y = torch::zeros_like(x);
    AT_DISPATCH_FLOATING_TYPES_AND2(at::kHalf, at::kBFloat16, x.scalar_type(), "run", [&] {
        kernel<<<1, 32>>>(x.data_ptr<scalar_t>(), y.data_ptr<scalar_t>(), FLT_MIN);
    });
    return y;
}
"""


@pytest.mark.full
@pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")
def test_device_code_is_the_same_under_lean_headers(tmp_path):
    (tmp_path / "cuda.cu").write_text(KERNEL)
    headers.write(tmp_path / "include", Path(torch.__file__).parent / "include", KERNEL)
    system = [f"-isystem={path}" for path in (*cpp_extension.include_paths(), sysconfig.get_path("include"))]

    def ptx(*flags):
        command = ["nvcc", *flags, *system, *cpp_extension.COMMON_NVCC_FLAGS, "-std=c++20", "-arch=sm_90", "-ptx"]
        subprocess.run([*command, "cuda.cu", "-o", "cuda.ptx"], cwd=tmp_path, check=True)
        text = (tmp_path / "cuda.ptx").read_text()
        return text[text.index(".entry") :]

    lean = ptx("-Iinclude")
    assert lean.count(".entry") == 4 and lean == ptx()
