"""Small GPU MODE problems and FlashInfer-Bench definitions."""

import json
import textwrap

import yaml
from support import ROOT

from kernelvet.task.formats.loading import load_packed
from kernelvet.task.task import cuda_as

GPUMODE, FLASHINFER = ROOT / "examples" / "gpumode", ROOT / "examples" / "flashinfer"
REFERENCE, SUBMISSION = ((GPUMODE / name).read_text() for name in ("reference.py", "submission.py"))


def problem(folder, reference=REFERENCE, beside=(), **fields):
    """Returns the path of its task.yml."""
    folder.mkdir(parents=True, exist_ok=True)
    task = yaml.safe_load((GPUMODE / "task.yml").read_text())
    for source, text in {"reference.py": textwrap.dedent(reference), **dict(beside)}.items():
        (folder / source).write_text(text)
    task["files"] += [{"name": source.rpartition("/")[2], "source": source} for source in beside]
    (folder / "task.yml").write_text(yaml.safe_dump(task | fields))
    return folder / "task.yml"


def submission(body, top=""):
    return f"import torch\n{top}\ndef custom_kernel(data):\n{textwrap.indent(textwrap.dedent(body), '    ')}\n"


def tensor(*shape, dtype="float32"):
    return {"shape": list(shape) or None, "dtype": dtype}


def definition(folder, **fields):
    """By default, the double and the row sums of x."""
    folder.mkdir(parents=True, exist_ok=True)
    default = {
        "name": "twice",
        "axes": {"rows": {"type": "var"}, "cols": {"type": "const", "value": 8}},
        "inputs": {"x": tensor("rows", "cols")},
        "outputs": {"y": tensor("rows", "cols"), "total": tensor("rows")},
        "reference": "def run(x):\n    return 2 * x, x.sum(1)\n",
    }
    (folder / "twice.json").write_text(json.dumps(default | fields))
    return folder / "twice.json"


def solution(code="def run(x, y, total):\n    y[:], total[:] = 2 * x, x.sum(1)", others=(), **spec):
    sources = [{"path": path, "content": text} for path, text in [("main.py", textwrap.dedent(code)), *others]]
    spec = {"language": "python", "entry_point": "main.py::run", **spec}
    return json.dumps({"definition": "twice", "spec": spec, "sources": sources})


def workloads(path, *entries):
    """Each entry is the axes, and the inputs that are not random."""
    path.parent.mkdir(parents=True, exist_ok=True)
    lines = ({"definition": "twice", "workload": {"axes": axes, "inputs": inputs}} for axes, inputs in entries)
    path.write_text("".join(f"{json.dumps(line)}\n" for line in lines))
    return path


def loaded(reference, candidate=None, workload=None):
    """The task and the candidate, with no runner."""
    default = SUBMISSION if reference.suffix != ".json" else solution()
    return load_packed(reference, candidate or default, workload, "cpu")


def drawn(task, **sizes):
    with cuda_as("cpu"):
        return task.variant(tuple(sorted(sizes.items()))).inputs(lambda draw, tensor: None, 0)


def gravest(report, gate):
    return next(finding for finding in report.findings if finding.gate == gate and finding.severity != "note")
