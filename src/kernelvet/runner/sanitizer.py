"""NVIDIA's compute-sanitizer: where it is, how a runner starts under it, and what its log says."""

from __future__ import annotations

import contextlib
import os
import re
import shutil
import socket
import sys
import time
from pathlib import Path
from typing import NoReturn

from kernelvet.runner.preloading import load_worker
from kernelvet.text import printable

_START = "import sys; sys.path.append(sys.argv[1]); from kernelvet.runner.sanitizer import main; sys.path.pop(); main()"
_OPTIONS = {
    "--tool": "memcheck",
    "--target-processes": "application-only",  # not the compilers
    "--launch-timeout": "0",  # Importing torch can outlast the default.
    "--report-api-errors": "no",  # Libraries provoke them on purpose.
    "--show-backtrace": "no",
    "--demangle": "simple",
    "--padding": "512",  # or an overrun lands in the next allocation
}
_LONGEST_LOG = 2**22
_QUIET_SECONDS = 0.05
_ERROR = re.compile(r"^=+ (\S[^\n]{0,200})\n=+ +at ([^\n]{1,2000})", re.MULTILINE)
_COMPLAINT = re.compile(r"^=+ ((?:Internal Sanitizer )?Error: [^\n]{1,200})", re.MULTILINE)
# "kernel+0x70 in file.py:43", and from older releases "0x70 in file.py:43:kernel" or "0x70 in kernel".
_KERNEL = re.compile(r"0x\w+ in (?:\S+:\d+:)?(.+)|(.+?)(?:\+0x\w+.*)?")


def sanitizer_path() -> str | None:
    toolkits = [os.environ.get("CUDA_HOME"), os.environ.get("CUDA_PATH"), "/usr/local/cuda"]
    folders = [os.environ.get("PATH", os.defpath), *(os.path.join(toolkit, "bin") for toolkit in toolkits if toolkit)]
    found = shutil.which("compute-sanitizer", path=os.pathsep.join(folders))
    return found and os.path.abspath(found)


def command(tool: str, log: Path) -> list[str]:
    options = {**_OPTIONS, "--log-file": str(log).replace("%", "%%")}
    python = [sys.executable, "-P", "-c", _START, str(Path(__file__).parents[2])]
    return [tool, *(word for option in options.items() for word in option), *python]


def environment(usual: dict[str, str]) -> dict[str, str]:
    """Each tensor must be an allocation of its own."""
    kept = {name: value for name, value in usual.items() if not name.endswith("_ALLOC_CONF")}
    return {**kept, "PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}


def become(words: list[str], variables: dict[str, str], connection: socket.socket) -> NoReturn:
    """The socket travels as standard input, which any launcher hands on."""
    os.dup2(connection.fileno(), 0)
    os.dup2(1, 2)
    connection.set_inheritable(False)
    os.execve(words[0], words, variables)


def main() -> None:
    connection = socket.socket(fileno=os.dup(0))
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    worker = load_worker()
    # The worker empties os.environ before it starts CUDA, which must still find the variables that the tool has set.
    for name in list(os.environ):
        os.putenv(name, os.environ.pop(name))
    worker.serve(connection)
    os._exit(1)


class Log:
    """One runner's log. The candidate can write to it, or put something else in its place."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._seen = 0

    def errors(self) -> list[str]:
        """Those since the last call. Every thread reports a fault, so repeats are dropped."""
        found = _ERROR.findall(self._settled())
        fresh, self._seen = found[self._seen :], len(found)
        return list(dict.fromkeys(printable(f"{kind.strip()} in {_kernel(place)}") for kind, place in fresh))

    def complaint(self) -> str:
        """Why the tool itself gave up."""
        match = _COMPLAINT.search(self._settled())
        return printable(match[1]) if match else ""

    def _settled(self) -> str:
        """The tool writes from a process of its own, a moment after the fault."""
        text = self._read()
        for _ in range(20):
            time.sleep(_QUIET_SECONDS)
            before, text = text, self._read()
            if text == before:
                break
        return text[: text.rfind("\n") + 1]

    def _read(self) -> str:
        with contextlib.suppress(OSError):
            handle = os.open(self.path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
            try:
                return os.pread(handle, _LONGEST_LOG, 0).decode(errors="replace")
            finally:
                os.close(handle)
        return ""


def _kernel(place: str) -> str:
    match = _KERNEL.fullmatch(place.strip())
    return (match[1] or match[2])[:200] if match else "a kernel"
