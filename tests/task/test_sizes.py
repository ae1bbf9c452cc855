import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import candidate, check, failed, said, task

from kernelvet.probes import shapes
from kernelvet.source import Source
from kernelvet.task.kernelbench import KernelBenchTask
from kernelvet.task.sizes import Sizer
from kernelvet.task.task import OWN


def sizer(code):
    return Sizer(KernelBenchTask(Source("task", code)))


def varied_inputs(found):
    return {found.measure(sizes).inputs for sizes in shapes.varied(found, OWN, 2**18)}


@pytest.mark.parametrize(
    ("sizes", "inputs"),
    [
        ("rows = 8\ncols: int = 64", "torch.randn(rows, cols)"),
        ("rows = 8\ncols = 2 ** 6", "torch.randn(rows, cols)"),
        ("rows = 8\nshape = (64,)", "torch.randn(rows, *shape)"),
        ("config = {'rows': 8, 'cols': 64}", "torch.randn(config['rows'], config['cols'])"),
        ("", "torch.randn(8, 64)"),
        ("rows, cols = map(int, '8 64'.split())", "torch.randn(rows, cols)"),
    ],
)
def test_sizes_are_found_wherever_the_file_keeps_them(sizes, inputs):
    seen = varied_inputs(sizer(task("x.sum(1)", inputs, sizes)))
    assert {((7, 61),), ((9, 65),), ((8, 1),), ((0, 64),)} <= seen
    assert any(shape[0][0] > 65535 for shape in seen)


def test_a_size_shared_with_the_constructor_rebuilds_the_model_and_a_setting_stays():
    found = sizer(
        task(
            "self.conv(x)",
            "torch.randn(2, channels, length)",
            "channels, width, length, kernel = 4, 16, 32, 3",
            init="self.conv = nn.Conv1d(channels, width, kernel)",
            init_args="channels, width, kernel",
        )
    )
    assert {d.names[0] for d in found.dimensions} == {"channels", "width", "length", "size 2"}
    measured = found.measure(shapes.ragged(found, OWN))
    assert measured.weights[0][1:] == (measured.inputs[0][1], 3)


def test_a_constant_that_the_model_reads_directly_is_left_alone():
    assert [d.names for d in sizer(task("x.view(rows, -1)")).dimensions] == [("cols",)]


def test_a_size_that_groups_must_divide_is_varied_within_that_rule():
    found = sizer(task("self.norm(x)", init="self.norm = nn.GroupNorm(8, cols)", init_args="cols"))
    widths = {shape[0][1] for shape in varied_inputs(found)}
    assert 48 in widths and all(width % 8 == 0 for width in widths)


def test_channels_that_the_model_fixes_are_not_shrunk():
    reference = task("self.conv(x)", "torch.randn(16, 3, 512, 512)", "", init="self.conv = nn.Conv2d(3, 64, 3)")
    found = sizer(reference)
    assert found.measure(found.ladder(2**8)[0]).inputs[0][1] == 3


def test_a_square_input_is_made_oblong_only_where_the_reference_takes_it():
    def oblong(forward):
        return any(a != b for ((a, b),) in varied_inputs(sizer(task(forward, "torch.randn(n, n)", "n = 32"))))

    assert oblong("x.sum(1)")
    assert not oblong("x @ x")


@given(st.integers(1, 2**14), st.integers(1, 2**20))
def test_any_task_shrinks_to_the_budget(rows, cols):
    found = sizer(task("x.softmax(1)", sizes=f"rows, cols = {rows}, {cols}"))
    assert found.cost(found.ladder(2**16)[0]) <= 2**16


def test_a_huge_task_is_judged_small_on_a_cpu_and_the_report_says_so():
    report = check(task("x.relu()", sizes="rows, cols = 4096, 2 ** 19"), candidate("x.abs()"), gates="CMP-01")
    assert report.verdict == "fragile"
    assert "Not run at full size" in said(report)


@pytest.mark.parametrize(
    ("device", "rows"), [("cpu", 2**9), pytest.param("cuda", 2**14, marks=pytest.mark.gpu)], ids=["cpu", "2^28 on cuda"]
)
def test_a_large_task_is_run_whole_and_compared_on_a_sample_of_its_batch(device, rows):
    last_row_wrong = candidate(f"y = 2 * x\nif len(x) == {rows}:\n    y[-1] = 0\nreturn y")
    report = check(task("2 * x", sizes=f"rows, cols = {rows}, 2 ** 14"), last_row_wrong, gates="CMP-01", device=device)
    assert report.verdict == "broken"
    assert f"of the {rows} batch entries" in said(report)
    assert report.findings[0].where.startswith(f"output at [{rows - 1}, ")


def test_a_batch_whose_entries_interact_is_not_sampled():
    reference = task("x - x.mean(0)", sizes="rows, cols = 128, 2 ** 14")
    report = check(reference, candidate("x - x.mean(0, keepdim=True)"), gates="PRC-01")
    assert report.verdict == "pass"
    assert "batch entries" not in said(report) and "Not run at full size" not in said(report)


def test_a_kernel_that_only_fails_small_is_judged_on_sizes_that_it_gets_right():
    whole_tiles = candidate("y = 2 * x\ny[len(x) // 64 * 64 :] = 0\nreturn y")
    report = check(task("2 * x", sizes="rows, cols = 128, 2 ** 13"), whole_tiles)
    assert (report.verdict, failed(report)) == ("fragile", {"CMP-03"})
    assert report.gates["EXC-01"].status == "pass"
