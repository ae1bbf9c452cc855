import inspect
import json
import shlex
import subprocess
import sys

import pytest
import torch
from reward_support import DOUBTFUL, HIDES_NAN, RELU, RIGHT, WRONG, recipe, replied, warm_workers  # noqa: F401
from support import candidate, task

from kernelvet import KernelvetError, UsageError
from kernelvet.adapters import kernelbench
from kernelvet.adapters.kernelbench import eval_kernel_against_ref


def evaluate(kernel, reference=RELU, **options):
    return eval_kernel_against_ref(reference, kernel, **{"device": "cpu", "gates": "CMP-01,EXC-01", **options})


def test_the_arguments_are_kernelbenchs_in_its_order():
    parameters = inspect.signature(eval_kernel_against_ref).parameters.values()
    assert [(one.name, one.default) for one in parameters if one.kind != one.KEYWORD_ONLY][2:] == [
        *{"seed_num": 42, "num_correct_trials": 1, "num_perf_trials": 10, "measure_performance": False}.items(),
        *{"timing_method": "cuda_event", "verbose": False, "build_dir": None, "device": None}.items(),
        *{"backend": "cuda", "precision": torch.float32, "check_for_excessive_speedup": True}.items(),
        ("excessive_speedup_threshold", 10),
    ]


def test_the_manuals_call(capsys):
    exec(recipe("kernelbench.md", "One kernel"), {"reference": RELU, "kernel": replied(WRONG)})
    assert capsys.readouterr().out == "True False -1.0 broken\n"


@pytest.mark.parametrize(
    ("kernel", "options", "outcome", "key"),
    [
        (RIGHT, {}, (True, True), "hardware"),
        (HIDES_NAN, {}, (True, False), "correctness_issue"),
        (HIDES_NAN, {"fail_on": "broken", "measure_performance": True}, (True, True), "error_during_performance"),
        ("class ModelNew(", {}, (False, False), "compilation_error"),
        (DOUBTFUL, {"fail_on": "broken"}, (False, False), "error"),
    ],
    ids=["pass", "fragile", "fragile and allowed", "unbuilt", "inconclusive"],
)
def test_each_verdict_in_kernelbenchs_fields(kernel, options, outcome, key):
    result = evaluate(kernel, **options)
    assert (result.compiled, result.correctness) == outcome and result.metadata[key]
    assert (result.runtime, result.ref_runtime, result.runtime_stats) == (-1, -1, {})
    assert json.loads(json.dumps(result.model_dump()))["metadata"] == result.metadata


def test_times_are_in_milliseconds_and_a_large_speedup_is_flagged():
    slow = task("time.sleep(0.004); return x.relu()", top="import time")
    options = {"allow_torch": True, "measure_performance": True, "excessive_speedup_threshold": 1e-3}
    result = evaluate(candidate("x.relu()"), slow, gates="CMP-01", **options)
    assert result.ref_runtime == result.ref_runtime_stats["mean"] >= 4 and result.metadata["excessive_speedup"]
    assert 0 < result.runtime_stats["min"] <= result.runtime <= result.runtime_stats["max"]


def test_a_precision_casts_weights_and_floats_but_no_indices():
    parts = {"args": "x, at", "init": "self.scale = nn.Parameter(torch.randn(cols))", "init_args": "cols"}
    reference = task("(x * self.scale)[at]", "torch.randn(rows, cols), torch.randint(rows, (5,))", **parts)
    insists = "assert x.dtype == self.scale.dtype == torch.bfloat16; return (x * self.scale)[at]"
    half = replied(candidate(insists, **parts))
    options = {"allow_torch": True, "gates": "CMP-01,CMP-03,CMP-04"}
    assert evaluate(half, reference, precision=torch.bfloat16, **options).correctness
    assert not evaluate(half, reference, **options).correctness
    wrong_shape = candidate("assert x.dtype == torch.half; return (x * self.scale)[at][:, :64]", **parts)
    assert evaluate(wrong_shape, reference, precision=torch.half, **options).metadata["failed_gates"] == ["CMP-03"]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"precision": "fp16"}, "precision is 'fp16'"),
        ({"device": 99}, "cuda:99"),
        ({"device": "mps"}, "device is 'mps'"),
        ({"fail_on": "pass"}, "fail_on is 'pass'"),
        ({"reference": None}, "source text"),
    ],
)
def test_a_wrong_argument_is_named(options, cause):
    with pytest.raises(UsageError, match=cause):
        evaluate(RIGHT, **options)


def test_an_unusable_reference_is_not_charged_to_the_kernel():
    with pytest.raises(KernelvetError, match="no data"):
        evaluate(RIGHT, f"raise ValueError('no data')\n{RELU}")


def test_a_devices_index_counts_among_the_visible_gpus(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4, GPU-ab")
    assert kernelbench._gpu(torch.device("cuda", 1)) == "GPU-ab"
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    assert kernelbench._gpu(torch.device("cuda", 1)) == "1"


@pytest.mark.full
def test_the_manuals_whole_run(tmp_path):
    kernels = [candidate("x.relu()"), candidate("torch.where(x > 0, x, 0)"), candidate("x.clone()")]
    theirs = {n: [{"sample_id": 0, "correctness": True, "runtime": 1.0}] for n in (1, 2, 3)}
    files = {
        **{f"KernelBench/level1/{n}_ReLU.py": RELU for n in theirs},
        **{f"runs/my_run/level_1_problem_{n}_sample_0_kernel.py": text for n, text in zip(theirs, kernels)},
        "runs/my_run/eval_results.json": json.dumps(theirs),
        "results/timing/H100_Modal/baseline_time_torch.json": json.dumps(
            {"level1": {f"{n}_ReLU.py": {"mean": 1.2} for n in theirs}}
        ),
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    audit, report, analysis = map(shlex.split, recipe("kernelbench.md", "A whole run").splitlines())
    for command in ([*audit, "--allow-torch", "--gates", "CMP-01,EXC-01", "--jobs", "1"], report):
        subprocess.run([sys.executable, "-m", *command], cwd=tmp_path, check=True, capture_output=True)
    read = dict(word.split("=") for word in analysis[2:])
    ours = json.loads((tmp_path / read["eval_results_dir"] / read["run_name"] / "eval_results.json").read_text())
    outcomes = [(one["correctness"], one["runtime"] > 0) for (one,) in ours.values()]
    assert outcomes == [(True, True), (False, False), (False, False)]
    clocks = json.loads((tmp_path / "vetted/report.json").read_text())["speed"]["clocks"]
    assert [stage["fast_p"]["1.0"]["count"] for stage in clocks["source"].values()] == [3, 2, 1, 1]
    assert [stage["fast_p"]["0.0"]["count"] for stage in clocks["eager"].values()] == [2, 1, 1]


@pytest.mark.gpu
def test_on_a_gpu_a_triton_kernel_is_timed():
    result = evaluate(RIGHT, device=0, precision=torch.float16, measure_performance=True)
    assert result.correctness and result.runtime > 0 and result.ref_runtime > 0
    assert result.runtime_stats["hardware"] == torch.cuda.get_device_name(0)
