"""Rows laid out as four public data sets lay theirs out, down to a verdict."""

import ast
import json
import types

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import kernel, task
from torch.utils import cpp_extension

import kernelvet
from kernelvet.audit.sources import open_source, wrapping

DOUBLE = task("x * 2")
FUNCTIONAL = task(
    "fn(x, self.scale)",
    args="x, fn=module_fn",
    init="self.scale = nn.Parameter(torch.randn(64))",
    top="def module_fn(x, scale):\n    return x * scale",
)
EXTENSION = r"""
#include <torch/extension.h>

#ifdef __CUDACC__
__global__ void scaled(const float* x, const float* scale, float* y, int columns) {
    int at = blockIdx.x * columns + threadIdx.x;
    y[at] = x[at] * scale[threadIdx.x];
}
#endif

torch::Tensor forward(torch::Tensor x, torch::Tensor scale) {
    TORCH_CHECK(x.dim() == 2, "x must be a matrix\n");
    auto y = torch::empty_like(x);
    float *from = x.data_ptr<float>(), *by = scale.data_ptr<float>(), *to = y.data_ptr<float>();
#ifdef __CUDACC__
    scaled<<<x.size(0), x.size(1)>>>(from, by, to, x.size(1));
#else
    for (int at = 0; at < x.numel(); at++) to[at] = from[at] * by[at % x.size(1)];
#endif
    return y;
}

PYBIND11_MODULE(TORCH_EXTENSION_NAME, m) { m.def("forward", &forward); }
"""
GRID = "from torch._inductor.runtime.triton_heuristics import grid\n"


def renamed(code, name):
    return code.replace("class Model", f"class {name}")


def drkernel(**fields):
    messages = []
    for factor in range(1, 4):
        reply = f"<think>\n```python\nx\n```\n</think>\nNow:\n```python\n{kernel(f'x * {factor}')}```\nDone."
        messages += [{"role": "user", "content": f"```python\n{DOUBLE}```"}, {"role": "assistant", "content": reply}]
    row = {"uuid": 7, "original_python_code": DOUBLE, "entry_point": "Model", "messages": messages}
    return row | {"best_round": 2, "final_speedup": 0.4} | fields


def sakana(**fields):
    row = {"Level_ID": 1, "Task_ID": 5, "Kernel_Name": "scaled", "CUDA_Code": EXTENSION, "Correct": True}
    return row | {"PyTorch_Code_Module": DOUBLE, "PyTorch_Code_Functional": FUNCTIONAL} | fields


def kernelbook(factor=2, **fields):
    code = (
        kernel(f"x * {factor}").replace("(triton.cdiv(x.numel(), 256),)", "grid(x.numel())").replace("BLOCK", "XBLOCK")
    )
    reference = renamed(DOUBLE, "Twice") + "\ndef get_init_inputs():\n    return [[], {}]\n"
    row = {"uuid": 3, "python_code": reference, "triton_code": GRID + renamed(code, "Twice"), "entry_point": "Twice"}
    return row | fields


def read(folder, *rows, **arguments):
    (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return list(open_source(str(folder / "rows.jsonl"), **arguments))


def run(code):
    names = {}
    exec(code, names)
    return names


def test_drkernel_gives_the_code_of_the_best_round(tmp_path):
    best, failed = read(tmp_path, drkernel(), drkernel(uuid=8, best_round=3, final_speedup=0))
    assert (best.id, best.reference, best.candidate, best.accepted) == ("7", DOUBLE, kernel("x * 2"), True)
    assert (failed.candidate, failed.accepted, failed.problem) == (kernel("x * 3"), False, best.problem)


def test_drkernel_takes_another_entry_point_with_either_name_for_the_kernel(tmp_path):
    row = drkernel(entry_point="Twice", original_python_code=renamed(DOUBLE, "Twice"))
    plain, named = read(tmp_path, row, json.loads(json.dumps(row).replace("ModelNew", "TwiceNew")))
    assert (plain.entry, named.entry) == ("ModelNew", "TwiceNew")
    assert run(plain.reference)["Model"]()(torch.ones(1)) == 2


def test_sakana_calls_the_extension_with_the_functional_modules_weights(tmp_path, monkeypatch):
    first, again = read(tmp_path, sakana(), sakana(Correct=False))
    assert (first.id, first.problem, first.reference, first.accepted) == ("l1_p5/scaled", "l1_p5", FUNCTIONAL, True)
    assert (again.id, again.accepted) == ("l1_p5/scaled#2", False)
    monkeypatch.setattr(cpp_extension, "load_inline", lambda **_: types.SimpleNamespace(forward=lambda *given: given))
    model = run(first.candidate)[first.entry]()
    x, scale = model("x")
    assert x == "x" and scale is model.scale


@given(st.text("'\"\\\n{}nxé "))
def test_cuda_source_stays_text_inside_the_candidate(source):
    tree = ast.parse(wrapping.with_extension("fn = None", source))
    assert (len(tree.body), tree.body[2].value.value) == (5, source + "\n")


def test_a_helper_class_called_model_keeps_working():
    code = (
        "class Model:\n def __init__(s): super(Model, s).__init__(); s.n = 1\nclass Net:\n part = lambda s: Model()\n"
    )
    assert run(wrapping.as_model(code, "Net"))["Model"]().part().n == 1


@pytest.mark.parametrize(
    ("sizes", "programs"),
    [((9,), (3,)), ((5, 9), (3, 3, 1)), ((7, 5, 9), (3, 3, 7)), ((2 * 65536, 4), (1, 32768, 2))],
)
def test_kernelbook_gets_the_grid_that_inductor_had(sizes, programs):
    assert run(wrapping.with_grid(GRID))["grid"](*sizes)({"XBLOCK": 4, "YBLOCK": 2}) == programs


def test_a_mapping_adds_to_a_preset(tmp_path):
    (item,) = read(tmp_path, kernelbook(repo="r", ok=1), columns={"problem": "repo", "accepted": "ok"})
    assert (item.id, item.problem, item.entry, item.accepted) == ("3", "r", "TwiceNew", True)


@pytest.mark.parametrize(
    ("row", "name", "cause"),
    [
        (drkernel(best_round=0), "7", "best_round is 0"),
        (drkernel(best_round=4), "7", "there are 3 replies"),
        (drkernel(messages="text"), "7", "not a list"),
        (drkernel(final_speedup="fast"), "7", "not a number"),
        (sakana(PyTorch_Code_Functional=None), "l1_p5/scaled", "PyTorch_Code_Functional is missing"),
        (sakana(PyTorch_Code_Functional=DOUBLE), "l1_p5/scaled", "takes no fn"),
        (sakana(Task_ID="x"), "row-1", "Task_ID is not a whole number"),
        (kernelbook(triton_code=GRID.replace("grid", "split_scan_grid")), "3", "imports split_scan_grid"),
        (kernelbook(entry_point="A): pass #"), "3", "not the name of a class"),
    ],
)
def test_a_row_that_cannot_be_made_a_pair_is_not_charged_to_the_kernel(tmp_path, row, name, cause):
    (bad,) = read(tmp_path, row)
    assert bad.id == name and cause in bad.error


def status(item, device="cpu", candidate=None):
    report = kernelvet.check(
        item.reference, candidate or item.candidate, entry=item.entry, device=device, gates="CMP-01", seed=0
    )
    return report.to_dict()["gates"]["CMP-01"]["status"]


@pytest.mark.full
@pytest.mark.parametrize("rows", [(drkernel(), drkernel(best_round=3)), (kernelbook(), kernelbook(3))])
def test_a_right_triton_kernel_passes_and_a_wrong_one_fails(tmp_path, rows):
    assert [status(item) for item in read(tmp_path, *rows)] == ["pass", "fail"]


@pytest.mark.full
def test_sakanas_wrapper_builds_and_passes_as_plain_cpp(tmp_path):
    (item,) = read(tmp_path, sakana())
    as_cpp = item.candidate.replace('cpp_sources=[""],', "").replace("cuda_sources", "cpp_sources")
    assert status(item, candidate=as_cpp) == "pass"


@pytest.mark.gpu
def test_sakanas_wrapper_builds_and_passes_as_cuda(tmp_path):
    assert status(*read(tmp_path, sakana()), device="cuda") == "pass"
