"""The table, the verdict and the plot for the rows that training.py writes."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from gatedscan.nn.members import MEMBERS
from gatedscan.training.plot import drawing

LOSS_GAP = 0.01
SOLVED = 0.99
_COLUMNS = ("Member", "Loss", "PyTorch's", "Gap", "fla's", "Same bits", "Recall", "Tokens/s", "Portable's", "fla's")
_LINES = {"native": "C0-", "pytorch": "C1--", "fla": "C2:"}
Row = dict[str, Any]


class Rows:
    """The last row of each job. The subject is the path under test: native, unless the rows are a CPU's."""

    def __init__(self, path: Path) -> None:
        rows = [json.loads(line) for line in path.read_text().splitlines()]
        self._last = {(row["kind"], row["member"], row["path"], row["repeat"]): row for row in rows}
        on_a_cpu = {row["options"]["device"] for row in rows if "options" in row} == {"cpu"}
        self.subject = "pytorch" if on_a_cpu else "native"

    def get(self, kind: str, member: str, path: str | None = None, repeat: int = 0) -> Row | None:
        """None if the job is absent, or did not finish."""
        row = self._last.get((kind, member, path or self.subject, repeat))
        return row if row and not row.get("fault") and row.get("status", "finished") == "finished" else None

    def final(self, name: str, kind: str, member: str, path: str | None = None) -> float | None:
        row = self.get(kind, member, path)
        return row["held_out"][-1][name] if row else None

    def gap(self, member: str) -> float | None:
        ours, wanted = (self.final("loss", "text", member, path) for path in (None, "pytorch"))
        return None if ours is None or wanted is None else ours / wanted - 1

    def same_bits(self, member: str) -> bool | None:
        first, second = (self.get("text", member, repeat=repeat) for repeat in (0, 1))
        return all(first[name] == second[name] for name in ("losses", "weights_sha256")) if first and second else None


def failures(rows: Rows, member: str) -> Iterator[str]:
    """What was not measured has not passed."""
    if (gap := rows.gap(member)) is None or abs(gap) > LOSS_GAP:
        yield f"FAILED: {member} is not shown to end within {LOSS_GAP:.0%} of the PyTorch path's loss"
    if not rows.same_bits(member):
        yield f"FAILED: {member} is not shown to repeat its bits"
    if MEMBERS[member].gates and (rows.final("accuracy", "recall", member) or 0) < SOLVED:
        yield f"FAILED: {member} is not shown to recall {SOLVED:.0%}"


def table(rows: Rows, members: list[str]) -> str:
    lines = [_COLUMNS, ("---", *["--:"] * (len(_COLUMNS) - 1))]
    for member in members:
        ours, pytorch, fla = (rows.final("loss", "text", member, path) for path in (None, "pytorch", "fla"))
        speeds = [rows.get("speed", member, path) for path in (None, "portable", "fla")]
        cells = [(ours, ".4f"), (pytorch, ".4f"), (rows.gap(member), "+.2%"), (fla, ".4f")]
        cells += [(rows.same_bits(member), ""), (rows.final("accuracy", "recall", member), ".2%")]
        cells += [(row["tokens_per_second"] if row else None, ",") for row in speeds]
        lines.append((MEMBERS[member].names[0], *("" if x is None else format(x, style) for x, style in cells)))
    heading = f"\nUnless a column says otherwise, through the {rows.subject} path. Losses are held out.\n"
    return "\n".join([heading, *(f"| {' | '.join(line)} |" for line in lines)])


def plot(rows: Rows, members: list[str], path: Path) -> None:
    with drawing(path, 1 + 1.8 * len(members), 4.2) as figure:
        grid = figure.subplots(2, len(members), sharey="row", squeeze=False)
        for kind, panels in zip(("text", "recall"), grid):
            for member, axes in zip(members, panels):
                for name, style in _LINES.items():
                    if row := rows.get(kind, member, name):
                        axes.plot(row["losses"], style, linewidth=0.7, label=name)
                axes.set(title=f"{MEMBERS[member].names[0]}, {kind}", xlabel="Steps taken", visible=bool(axes.lines))
            if shown := [axes for axes in panels if axes.lines]:
                shown[0].set_ylabel("Training loss")
                shown[0].tick_params(labelleft=True)
                shown[0].legend()
