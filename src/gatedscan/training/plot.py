"""The plot of a run's loss."""

import contextlib
import warnings
from collections.abc import Iterator
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

from gatedscan.training.record import Record, title

_LONGEST_TITLE = 70


@contextlib.contextmanager
def drawing(path: Path, width: float, height: float) -> Iterator[Figure]:
    """A figure that is saved on leaving. Its text is never read as mathematics, whatever the user's settings."""
    with matplotlib.rc_context(), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        matplotlib.rcdefaults()
        matplotlib.rcParams.update({"text.parse_math": False, "font.size": 9, "legend.frameon": False})
        matplotlib.rcParams.update({"axes.spines.top": False, "axes.spines.right": False})
        figure = Figure(figsize=(width, height), dpi=120, layout="constrained")
        yield figure
        figure.savefig(path)


def loss(record: Record, path: Path) -> None:
    words = title(record)
    if len(words) > _LONGEST_TITLE:
        words = f"{words[: _LONGEST_TITLE // 3]}...{words[-2 * _LONGEST_TITLE // 3 :]}"
    with drawing(path, 6.4, 3.8) as figure:
        axes = figure.add_subplot(xlabel="Steps taken", ylabel="Loss, in nats a token")
        axes.set_title(words if record["status"] == "finished" else f"{words}\n({record['status']})")
        axes.plot(record["losses"], linewidth=0.7, label="Training batch")
        steps, losses = ([point[name] for point in record["held_out"]] for name in ("step", "loss"))
        axes.plot(steps, losses, "o", markersize=5, label="Held out")
        axes.set_ylim(bottom=0)
        axes.legend(loc="upper right")
