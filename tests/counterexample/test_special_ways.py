"""Faults past 2^31 elements, and on a busy stream, get a script too."""

import builtins
import subprocess
import symtable
import sys
from dataclasses import replace
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import CASES, candidate, kernel, task

from kernelvet.counterexample import storage
from kernelvet.counterexample.record import Repeat
from kernelvet.counterexample.script import script_for
from kernelvet.gates import mem05_large_indices
from kernelvet.judge import huge

FORMAT_1 = storage.find(Path(__file__).parent / "format1")[0]
ON_STREAM = "with torch.cuda.stream({}):\n    return 2 * x"
LIMIT = 2**14
SIZES = "batch_size, cols = 8, 64"
DOUBLE = task("2 * x", "torch.randn(batch_size, cols)", SIZES)
CENTRED = task("x - x.mean(0)", "torch.randn(batch_size, cols)", SIZES)
PAST = f"(torch.arange(x.numel()).view(x.shape) >= {LIMIT})"
FAULTS = f"if x.numel() > {LIMIT}:\n    raise RuntimeError('CUDA error: {{}}')\nreturn {{}}"
ILLEGAL = "an illegal memory access was encountered"
UNWRITTEN = f"y = x.new_empty(x.shape)\ny.view(-1)[:{LIMIT}] = 2 * x.flatten()[:{LIMIT}]\nreturn y"


@pytest.fixture
def small_limit(monkeypatch):
    monkeypatch.setattr(huge, "INT32_END", LIMIT)
    monkeypatch.setattr(mem05_large_indices, "_WITH_ROOM", "cpu")


@pytest.mark.full
@pytest.mark.parametrize(
    ("reference", "faulty", "mended", "words"),
    [
        (DOUBLE, UNWRITTEN, "2 * x", "got        nan"),
        (DOUBLE, FAULTS.format(ILLEGAL, "2 * x"), "2 * x", ILLEGAL),
        (CENTRED, f"(x - x.mean(0)).masked_fill({PAST}, torch.nan)", "x - x.mean(0)", "outputs that hold NaN are"),
        (CENTRED, FAULTS.format(ILLEGAL, "x - x.mean(0)"), "x - x.mean(0)", ILLEGAL),
    ],
    ids=["unwritten", "crash", "summed nan", "summed crash"],
)
def test_a_repeated_batch(reference, faulty, mended, words, small_limit, saved, script):
    finding = saved(reference, candidate(faulty), "MEM-05")
    run = storage.read(Path(finding.saved)).run
    assert len(run.calls[0].inputs[0]) == huge.PERIOD and run.repeat.total * 64 > LIMIT
    status, output = script(finding.saved)
    assert status == 1 and words in output, output
    assert script(finding.saved, candidate(mended))[0] == 0
    assert "def spread" not in Path(finding.saved, "show.py").read_text()


@pytest.mark.full
def test_only_the_kernels_own_fault_counts(small_limit, saved, script, replay):
    folder = saved(DOUBLE, candidate(FAULTS.format(ILLEGAL, "2 * x")), "MEM-05").saved
    assert (replay(folder)[0], replay(folder, fixed=candidate("2 * x"))[0]) == (1, 0)
    assert script(folder, candidate(f"2 * x + {PAST}"))[0] == 1
    assert script(folder, candidate(FAULTS.format("out of memory", "2 * x")))[0] == 3
    Path(folder, "reference.py").write_text(DOUBLE.replace("2 * x", f"2 * x + {PAST}"))
    status, output = script(folder)
    assert status == 3 and "the reference is not right" in output


@pytest.mark.full
def test_far_views(saved, script):
    right = (CASES / "matmul/tiled_tf32.py").read_text()
    narrow = right.replace("tl.arange(0, STEP).to(tl.int64)", "tl.arange(0, STEP)")
    folder = saved(CASES / "matmul/reference.py", narrow, "MEM-05").saved
    status, output = script(folder)
    assert status == 1 and "the reference runs" in output, output
    assert script(folder, right)[0] == 0
    assert "def repeated" not in Path(folder, "show.py").read_text()


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("gate", "reference", "faulty", "mended"),
    [
        ("MEM-05", DOUBLE, kernel("2 * x").replace(".to(tl.int64)", ""), kernel("2 * x")),
        ("ORD-04", DOUBLE, candidate(ON_STREAM.format("torch.cuda.default_stream()")), candidate("2 * x")),
        ("MEM-02", DOUBLE, kernel("2 * x").replace("at, mask=at < n).to", "at).to"), kernel("2 * x")),
    ],
    ids=["wrap", "default stream", "stray read"],
)
def test_on_a_gpu(gate, reference, faulty, mended, saved, tmp_path):
    command = [sys.executable, Path(saved(reference, faulty, gate, device="cuda").saved, "show.py")]
    (tmp_path / "mended.py").write_text(mended)
    for words, status in ((command, 1), ([*command, tmp_path / "mended.py"], 0)):
        ran = subprocess.run(words, capture_output=True, text=True)
        assert ran.returncode == status, ran.stdout + ran.stderr


@given(
    way=st.sampled_from([{}, {"far": True}, {"busy_stream": True}, {"repeat": Repeat(total=7, batched=[], rows=[])}]),
    flags=st.fixed_dictionaries(dict.fromkeys(("triton", "autotuned", "changes", "interpreted"), st.booleans())),
)
@settings(max_examples=8)
def test_a_script_defines_what_it_uses_and_holds_only_its_own_way(way, flags):
    record = storage.read(FORMAT_1)
    text = script_for(replace(record.run, **way), replace(record.fault, **flags))
    top = symtable.symtable(text, "show.py", "exec")
    bound = {s.get_name() for s in top.get_symbols() if s.is_assigned() or s.is_imported()} | {
        *dir(builtins),
        "__file__",
    }
    tables = [top]
    for table in tables:
        tables += table.get_children()
        assert {symbol.get_name() for symbol in table.get_symbols() if symbol.is_global()} <= bound
    assert "kernelvet" not in text and text.count("def results") == 1
    parts = {"far": "def spread", "repeat": "def repeated", "busy_stream": "def overwrite"}
    assert {name for name, words in parts.items() if words in text} == set(way)
