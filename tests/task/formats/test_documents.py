import contextlib
import json
import os
import shutil

import pytest
import yaml
from formats_support import FLASHINFER, GPUMODE
from hypothesis import given, settings
from hypothesis import strategies as st

from kernelvet import KernelvetError, UsageError
from kernelvet.task.formats.documents import Field
from kernelvet.task.formats.loading import load_packed

FILES = {
    GPUMODE: ("task.yml", "submission.py", None),
    FLASHINFER: ("definition.json", "solution.json", "workloads.jsonl"),
}
DATA = [(folder, name) for folder, names in FILES.items() for name in names if name and not name.endswith(".py")]
SAVED = {
    "CRLF and BOM": lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
    "UTF-16": lambda text: text.encode("utf-16"),
    "fenced": lambda text: f"Here it is:\n```\n{text}```\n".encode(),
    "empty rows": lambda text: f"\n{text}".replace("\n", "\n\n").encode(),
    "other case": lambda text: text.replace('"triton"', '"Triton"').replace("bfloat", "BFloat").encode(),
}


def load(example, folder):
    task, candidate = load_packed(*(name and folder / name for name in FILES[example]), "cpu")
    return task.source.code, candidate.source.code


@pytest.mark.parametrize("way", SAVED)
@pytest.mark.parametrize(("example", "name"), DATA)
def test_a_file_as_people_save_it_gives_the_same_task(tmp_path, example, name, way):
    shutil.copytree(example, tmp_path, dirs_exist_ok=True)
    clean = load(example, tmp_path)
    (tmp_path / name).write_bytes(SAVED[way]((example / name).read_text()))
    assert load(example, tmp_path) == clean


@pytest.mark.parametrize("text", ["", "[" * 10**4, "{", "3", "a: !!python/name:os.getcwd"], ids=lambda text: text[:8])
@pytest.mark.parametrize(("example", "name"), DATA)
def test_a_file_that_cannot_be_read_is_named(tmp_path, example, name, text):
    shutil.copytree(example, tmp_path, dirs_exist_ok=True)
    (tmp_path / name).write_text(text)
    with pytest.raises(UsageError, match=name):
        load(example, tmp_path)


def places(value):
    for key in value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        yield value, key
        yield from places(value[key])


@settings(max_examples=150)
@given(
    st.sampled_from(DATA), st.data(), st.sampled_from([None, True, -1, 0, 2**70, 1.5, "", "x\0", [], [[]], {"a": 1}])
)
def test_any_field_may_hold_anything(tmp_path_factory, file, data, value):
    example, name = file
    folder = shutil.copytree(example, tmp_path_factory.mktemp("task"), dirs_exist_ok=True)
    text = (example / name).read_text()
    content = yaml.safe_load(text.splitlines()[0] if name.endswith("l") and example == FLASHINFER else text)
    holder, key = data.draw(st.sampled_from(list(places(content))))
    holder[key] = value
    (folder / name).write_text(json.dumps(content))
    try:
        reference, candidate = load(example, folder)
    except KernelvetError as error:
        assert "\n" not in str(error) and str(folder) in str(error)
    else:
        assert "\nModel = " in reference and "\nModelNew = " in candidate


@given(st.lists(st.sampled_from(["..", ".", "/", "\\", "a", "b.py", "C:", "\0", " "]), max_size=6).map("".join))
def test_an_inner_path_stays_inside(text):
    with contextlib.suppress(UsageError):
        assert os.path.normpath(os.path.join("/top/folder", Field(text, "file").inner_path())).startswith(
            "/top/folder/"
        )
