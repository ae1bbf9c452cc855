"""The folder that holds a run's record and its plot."""

import contextlib
import errno
import itertools
import json
import time
from pathlib import Path

from gatedscan.training.record import Record

_RUNS = Path("gatedscan-runs")
_SAVE_SECONDS = 10


class Folder:
    def __init__(self, path: Path | None, name: str) -> None:
        """Without a path, a new folder is made. No earlier run is ever replaced."""
        self.path = _numbered(name) if path is None else path
        self.record_file, self.plot_file = self.path / "record.json", self.path / "loss.png"
        with contextlib.suppress(FileExistsError):  # If it is a file, the next line says so better.
            self.path.mkdir(parents=True)
        for file in (self.record_file, self.plot_file):
            if file.exists():
                raise FileExistsError(errno.EEXIST, f"it has a {file.name} already; choose another --out", str(file))
        self._saved = time.monotonic()

    def save(self, record: Record) -> None:
        """The file is whole at every moment."""
        partial = self.record_file.with_suffix(".partial")
        try:
            partial.write_text(json.dumps(record, allow_nan=False) + "\n")
            partial.replace(self.record_file)
        finally:
            partial.unlink(missing_ok=True)

    def save_now_and_then(self, record: Record) -> None:
        """In case the process is killed. A full disk does not stop the run: the last save reports it."""
        if time.monotonic() - self._saved >= _SAVE_SECONDS:
            with contextlib.suppress(OSError):
                self.save(record)
            self._saved = time.monotonic()

    def plot(self, record: Record) -> None:
        from gatedscan.training import plot  # matplotlib takes most of a second to import.

        plot.loss(record, self.plot_file)


def _numbered(name: str) -> Path:
    _RUNS.mkdir(exist_ok=True)
    for number in itertools.count(1):
        with contextlib.suppress(FileExistsError):
            (path := _RUNS / f"{name}-{number}").mkdir()
            break
    return path
