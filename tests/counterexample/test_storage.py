import json
import math
import shutil
from pathlib import Path

import pytest
import safetensors.torch
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import candidate, check, task

from kernelvet import UsageError
from kernelvet.counterexample import folder as folders
from kernelvet.counterexample import prepare_folder, storage
from kernelvet.counterexample.encoding import Encoder, revive
from kernelvet.tensors import as_bytes

# Written by the first release. Never write it again: every later release must open it as it is.
FORMAT_1 = Path(__file__).parent / "format1"
DOUBLE, WRONG = task("2 * x"), candidate("3 * x")


@pytest.fixture
def stored(tmp_path):
    return Path(shutil.copytree(FORMAT_1 / "CMP-04", tmp_path / "copy"))


def edit(folder, change):
    document = json.loads((folder / "counterexample.json").read_text())
    change(document)
    (folder / "counterexample.json").write_text(json.dumps(document))


def mended():
    return (FORMAT_1 / "CMP-04/reference.py").read_text().replace("class Model(", "class ModelNew(")


def test_format_1_opens_and_means_the_same(replay, script):
    status, out, _ = replay(FORMAT_1, "--json")
    results = {one["gate"]: one for one in json.loads(out)["counterexamples"]}
    assert (status, results["ORD-02"]["result"]) == (1, "fails")
    assert results["CMP-04"]["input"].endswith(results["CMP-04"]["message"])
    assert replay(FORMAT_1, fixed=mended())[0] == 0
    assert script(FORMAT_1 / "CMP-04")[0] == 1


def test_replay_uses_the_stored_values_and_not_the_seed(stored, replay):
    before = replay(stored)[1]
    edit(stored, lambda document: (document["settings"].update(seed=99), document["run"].update(seed=98)))
    assert replay(stored)[1] == before


def test_sizes_that_the_task_no_longer_names_do_no_harm(stored, replay):
    before = replay(stored)[1]
    edit(stored, lambda document: document["run"]["calls"][0].update(sizes={"renamed": 1}))
    assert replay(stored)[1] == before


def test_later_fields_and_other_encodings_are_read(stored):
    edit(stored, lambda document: (document.update(new=[1]), document["run"].update(new={})))
    path = stored / "counterexample.json"
    text = path.read_text()
    for encoding in ("utf-8-sig", "utf-16"):
        path.write_bytes(text.encode(encoding))
        assert storage.read(stored).gate == "CMP-04"


DAMAGE = {
    "has format 2": lambda f: edit(f, lambda d: d.update(format=2)),
    "names no format": lambda f: (f / "counterexample.json").write_text("[]"),
    "is damaged: Expecting": lambda f: (f / "counterexample.json").write_text('{"format": 1, '),
    "is given twice": lambda f: (f / "counterexample.json").write_text('{"format": 1, "format": 1}'),
    "settings.seed cannot be '7'": lambda f: edit(f, lambda d: d["settings"].update(seed="7")),
    "run.calls is missing": lambda f: edit(f, lambda d: d["run"].pop("calls")),
    "cannot be rebuilt": lambda f: edit(f, lambda d: d["run"]["calls"][0]["inputs"][0].update(shape=[99, 99])),
    "checksum": lambda f: (f / "tensors.safetensors").write_bytes((f / "tensors.safetensors").read_bytes()[:-1]),
    "tensors.safetensors is missing": lambda f: (f / "tensors.safetensors").unlink(),
    "counterexample.json is missing": lambda f: (f / "counterexample.json").unlink(),
    "candidate.py does not exist": lambda f: (f / "candidate.py").unlink(),
    "does not have": lambda f: edit(f, lambda d: d.update(run=None, gate="NEW-01")),
    "holds no counterexample": lambda f: [path.unlink() for path in list(f.iterdir())],
    "copy does not exist": shutil.rmtree,
}


@pytest.mark.parametrize("words", DAMAGE)
def test_damage_is_one_line_and_exit_2(words, stored, replay):
    DAMAGE[words](stored)
    status, out, err = replay(stored)
    assert (status, out, err.count("\n")) == (2, "", 1)
    assert words in err


def _places(node):
    for key in node if isinstance(node, dict) else range(len(node)) if isinstance(node, list) else ():
        yield node, key
        yield from _places(node[key])


@given(st.data(), st.sampled_from([None, True, -1, 2**70, 0.5, "", "../x", [], [[]], {}, {"$tensor": 1}]))
def test_any_wrong_field_is_read_or_refused_in_words(tmp_path_factory, data, value):
    folder = Path(shutil.copytree(FORMAT_1 / "CMP-04", tmp_path_factory.mktemp("field") / "copy"))

    def spoil(document):
        places = list(_places(document))
        node, key = places[data.draw(st.integers(0, len(places) - 1))]
        node[key] = value

    edit(folder, spoil)
    try:
        assert storage.read(folder).severity in ("fragile", "broken")
    except UsageError as error:
        assert str(folder) in str(error)


def test_stored_text_stays_data(saved, replay, script, tmp_path):
    text = "'''\"\"\"\n\x1b[2J{0}__import__('os').mkdir('ran')"
    folder = Path(saved(DOUBLE, candidate(f"raise ValueError({text!r})\nreturn x"), "CMP-01").saved)
    assert "mkdir" not in (folder / "show.py").read_text()
    edit(folder, lambda document: document.update(gate="../" + text, message=text, input=text))
    status, out, _ = replay(folder)
    assert (status, script(folder)[0]) == (1, 1)
    assert "\x1b" not in out


def test_a_refusal_mends_only_what_need_not_be_served(saved, replay):
    refusing = candidate("assert len(x) % 2 == 0\nreturn 2 * x")
    assert replay(saved(DOUBLE, candidate("2 * x + len(x) % 2"), "CMP-03").saved, fixed=refusing)[0] == 0
    assert replay(saved(DOUBLE, WRONG, "CMP-01").saved, fixed=refusing)[0] == 3


def test_a_candidate_that_does_not_build_fails(stored, replay):
    assert replay(stored, fixed="class ModelNew(\n")[0] == 1


def test_a_pass_on_a_cpu_does_not_clear_a_fault_of_a_gpu(stored, replay):
    edit(stored, lambda document: document["settings"].update(device="cuda"))
    assert replay(stored, "--device cpu", fixed=mended())[0] == 0
    (stored / "candidate.py").write_text(mended())
    assert replay(stored, "--device cpu")[0] == 3


def test_earlier_files_are_kept(saved, tmp_path):
    (tmp_path / "saved/CMP-01").mkdir(parents=True)
    (tmp_path / "saved/CMP-01.2").write_text("mine")
    assert [Path(saved(DOUBLE, WRONG, "CMP-01", shrink=0).saved).name for _ in range(2)] == ["CMP-01.3", "CMP-01.4"]
    assert (tmp_path / "saved/CMP-01.2").read_text() == "mine"
    assert not any((tmp_path / "saved/CMP-01").iterdir())


def test_a_failed_write_leaves_nothing(monkeypatch, tmp_path):
    def full(descriptor):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(folders.os, "fsync", full)
    report = check(DOUBLE, WRONG, gates="CMP-01", save=tmp_path, shrink=0)
    assert (report.verdict, report.findings[0].saved) == ("broken", None)
    assert report.findings[0].smallest == "not saved: No space left on device"
    assert not any(tmp_path.iterdir())


def test_a_bad_folder_is_refused_before_the_check(tmp_path):
    (tmp_path / "file").touch()
    for path in (tmp_path / "file", tmp_path / "file/inner", "", "a\0b", 3):
        with pytest.raises(UsageError):
            prepare_folder(path)
    assert not any(prepare_folder(tmp_path / "a/b").iterdir())


def test_past_the_size_limit_only_the_gate_is_stored(saved, replay, monkeypatch):
    monkeypatch.setattr(storage, "MOST_TENSOR_BYTES", 2**10)
    finding = saved(DOUBLE, WRONG, "CMP-01", shrink=0)
    assert "more than the limit" in finding.smallest
    assert not Path(finding.saved, "tensors.safetensors").exists()
    assert replay(finding.saved)[0] == 1


def test_an_argument_that_is_no_data_is_said_so(saved):
    parts = {"init": "self.f = f", "init_args": "f"}
    reference = task("self.f(x)", sizes="rows, cols, f = 8, 64, nn.ReLU()", **parts)
    assert "type ReLU cannot be stored" in saved(reference, candidate("x", **parts), "CMP-01").smallest


def test_a_module_beside_the_reference_is_named(saved, tmp_path):
    (tmp_path / "beside_the_task.py").write_text("TWO = 2\n")
    (tmp_path / "task.py").write_text(task("TWO * x", top="from beside_the_task import TWO"))
    assert "copy in beside_the_task.py" in saved(tmp_path / "task.py", WRONG, "CMP-01", shrink=0).smallest


def test_callables_keep_their_tensors(saved, replay):
    finding = saved(torch.relu, torch.abs, "CMP-01", inputs=[torch.randn(4, 32)])
    assert "callables are not stored" in finding.smallest
    tensors = safetensors.torch.load_file(Path(finding.saved, "tensors.safetensors"))
    assert tensors["run.calls.0.inputs.0"].tolist() == [[-1.0]]
    assert replay(finding.saved)[0] == 3


def round_trip(value):
    encoder = Encoder()
    text = json.dumps(encoder.encode(value), allow_nan=False)
    tensors = safetensors.torch.load(safetensors.torch.save(encoder.tensors))
    return json.loads(text, object_hook=lambda node: revive(node, tensors))


_keys = st.integers() | st.sampled_from(["a", "$tensor", "$tuple", ""])
_plain = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text() | st.just(torch.bfloat16),
    lambda inner: st.lists(inner) | st.lists(inner).map(tuple) | st.dictionaries(_keys, inner),
    max_leaves=8,
)


@given(_plain)
def test_values_come_back_the_same(value):
    assert repr(round_trip(value)) == repr(value)


@given(
    st.lists(st.integers(0, 4), max_size=3),
    st.sampled_from([torch.float32, torch.bfloat16, torch.int64, torch.bool, torch.complex128, torch.float8_e4m3fn]),
    st.sampled_from([lambda t: t, lambda t: t.permute(*range(t.dim())[::-1]) if t.dim() else t]),
    st.sampled_from([lambda t: t, lambda t: t[..., 1::2] if t.dim() else t, lambda t: t.expand(2, *t.shape)]),
)
def test_tensors_come_back_with_their_bits_and_strides(shape, dtype, turn, cut):
    tensor = cut(turn(torch.arange(math.prod(shape)).reshape(shape).to(dtype)))
    for back in round_trip([tensor, tensor]):
        assert (back.dtype, back.shape, back.stride()) == (tensor.dtype, tensor.shape, tensor.stride())
        assert torch.equal(as_bytes(back), as_bytes(tensor))
