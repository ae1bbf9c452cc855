"""The folder that one candidate's runners write to. Once a candidate has run, nothing in it is trusted."""

from __future__ import annotations

import contextlib
import itertools
import os
import shutil
import subprocess
import tempfile
from pathlib import Path

from kernelvet.runner.sandbox import view

_MOST_LINKS = 256

_built_at_start: dict[Path, bytes] = {}


class Scratch:
    def __init__(self, beside: str | None) -> None:
        """`beside` is the candidate's folder, whose C and CUDA sources it may name by relative paths."""
        self.path = Path(tempfile.mkdtemp(prefix="kernelvet-")).resolve()
        self.work = self.path / ".work"
        self._beside = beside
        self._furnish()

    def _furnish(self) -> None:
        for folder in (self.work, self.path / ".tmp", self.path / ".home"):
            folder.mkdir(exist_ok=True)
        native = (path for path in view.sources(self._beside) if not path.endswith(".py")) if self._beside else ()
        for path in itertools.islice(native, _MOST_LINKS):
            (self.work / os.path.basename(path)).symlink_to(path)
        for name, content in list(_built_at_start.items()):
            (self.path / name).parent.mkdir(parents=True, exist_ok=True)
            (self.path / name).write_bytes(content)

    def share_start(self) -> None:
        """Spare later candidates the build of Triton's C modules. Only for a folder that no candidate has used."""
        for file in self.path.glob(".triton/*/*.so"):
            _built_at_start[file.relative_to(self.path)] = file.read_bytes()

    def unlock(self) -> None:
        """The next runner would wait for a killed build forever."""
        with contextlib.suppress(OSError):
            for folder in list(os.scandir(self.path)):
                if folder.is_dir(follow_symlinks=False):
                    with contextlib.suppress(OSError):
                        os.unlink(os.path.join(folder, "lock"))

    def remove(self) -> None:
        try:
            shutil.rmtree(self.path)
        except (OSError, RecursionError):  # Folders that are closed to their owner, or nested deeper than Python goes.
            for command in (["chmod", "-R", "u+rwx"], ["rm", "-rf"]):
                with contextlib.suppress(OSError):
                    subprocess.run([*command, self.path], capture_output=True, check=False)
