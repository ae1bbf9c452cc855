"""Bugs to seed in gatedscan's portable kernels, most of them of kinds that have shipped in this family's libraries."""

import importlib.util
import shutil
from pathlib import Path
from typing import NamedTuple

COPY = "gatedscan_seeded"


class Bug(NamedTuple):
    member: str
    packed: bool
    file: str
    old: str
    new: str
    state: bool = True


_SCANS, _TILES, _FACTORS, _MATRICES, _GRADIENTS, _HEADS = (
    f"portable/kernels/{name}.py" for name in ("scans", "tiles", "factors", "matrices", "gradients", "heads")
)
_LOAD_STATE = "    state = tiles.load_state(initial, "

BUGS = {
    "sees the next token": Bug("linear_attn", False, _MATRICES, "tl.where(i >= j, qk", "tl.where(i + 1 >= j, qk"),
    "the inverse stops a level early": Bug("kda", False, _MATRICES, "range(1, LEVELS)", "range(1, LEVELS - 1)"),
    "gates are floored at -5": Bug("gla", False, "call.py", "GATE_LIMIT = 1e4", "GATE_LIMIT = 5.0"),
    "a reset gives NaN": Bug("simple_gla", False, _FACTORS, "gates = decay.clamped(", "gates = ("),
    "a NaN is hidden": Bug("gated_delta_rule", False, _SCANS, 'out, float("nan")', "out, 0.0"),
    "reads gates past the end": Bug("simple_gla", False, _TILES, "i * HV, mask=i < count, other=0.0)", "i * HV)"),
    "ignores strides": Bug("linear_attn", False, "portable/launch.py", "x.contiguous(), heads", "x, heads"),
    "sequences share a slot": Bug("gated_delta_rule", True, _TILES, "slot = start // C + n", "slot = start // C"),
    "an empty sequence loses its state": Bug(
        "simple_gla", True, _SCANS, _LOAD_STATE, f"    if length == 0:\n        return\n{_LOAD_STATE}"
    ),
    "the state keeps 16 bits": Bug(
        "linear_attn", False, _SCANS, "keys, state)\n", "keys, state).to(dtype).to(tl.float32)\n"
    ),
    "the final state has no gradient": Bug("linear_attn", False, _SCANS, "load_state(d_final,", "load_state(None,"),
    "no state is not zeros": Bug(
        "gla", False, _TILES, "state = tl.zeros([BV, BK], ", "state = tl.full([BV, BK], 0.1, ", state=False
    ),
    "the state's gradient never decays": Bug(
        "gdn2", False, _SCANS, "d_state *= factors.load_fade", "factors.load_fade"
    ),
    "dg lacks the state's term": Bug("simple_gla", False, _GRADIENTS, " + tl.sum(d_whole, 0)", ""),
    "dbeta lacks the state's term": Bug("gated_delta_rule", False, _GRADIENTS, "d_beta += d_erased", "pass"),
    "grouped heads take turns": Bug(
        "gated_delta_rule", True, _GRADIENTS, "k_stride + head // group * K", "k_stride + head % (HV // group) * K"
    ),
    "the norm's gradient is not projected": Bug("kda", True, _HEADS, " - y * tl.sum(y * total, 1)[:, None]", ""),
}


def seed(name: str, folder: Path) -> None:
    """Writes a copy of gatedscan, named COPY, with the bug in it."""
    bug, spec = BUGS[name], importlib.util.find_spec("gatedscan")
    assert spec and spec.origin
    copy = shutil.copytree(Path(spec.origin).parent, folder / COPY, ignore=shutil.ignore_patterns("__pycache__"))
    text = (copy / bug.file).read_text()
    if text.count(bug.old) != 1:
        raise ValueError(f"{bug.file} has {bug.old!r} {text.count(bug.old)} times; the bug '{name}' needs it once")
    (copy / bug.file).write_text(text.replace(bug.old, bug.new))
    for path in copy.rglob("*.py"):
        path.write_text(path.read_text().replace("gatedscan", COPY))
