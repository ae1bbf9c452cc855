"""Which files a runner may read: all but homes, temporary folders, sockets and devices, and of those what it needs."""

from __future__ import annotations

import contextlib
import glob
import os
import pwd
import shutil
import sys
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path

from kernelvet.runner.sandbox import environment

_PRIVATE = ("/root", "/home", "/tmp", "/var/tmp", "/run", "/dev", "/dev/shm")
_SYSTEM = ("/usr", "/bin", "/sbin", "/lib", "/etc", "/dev", "/proc", "/sys")  # Some accounts call these home.
_DEVICES = ("null", "zero", "full", "random", "urandom", "nvidia*", "dxg")
_DRIVERS = ("/usr/local/nvidia", "/usr/local/cuda", "/run/nvidia*", "/run/opengl-driver", "/run/current-system")
_TOOLS = ("cc", "c++", "gcc", "g++", "clang", "nvcc", "ninja", "compute-sanitizer")
_SOURCES = (".py", ".so", ".c", ".cc", ".cpp", ".cu", ".h", ".hpp", ".cuh", ".ptx", ".cubin")

# A path maps to whether it can be read, and so does all below it, up to the next entry. Parents come first.
View = dict[str, bool]


def within(path: str, folder: str) -> bool:
    return path == folder or path.startswith(folder.rstrip("/") + "/")


def devices() -> list[str]:
    return [path for pattern in _DEVICES for path in glob.glob(f"/dev/{pattern}")]


def plan(needed: Iterable[str], *withheld: str) -> View:
    """`withheld` are the real paths of files to hide, wherever they lie."""
    hidden = {os.path.realpath(path) for path in (*_PRIVATE, tempfile.gettempdir(), *_homes()) if os.path.isdir(path)}
    hidden.update(withheld)
    hidden.discard("/")
    shown: set[str] = set()
    for path in filter(os.path.exists, {*needed, *_installed()}):
        real = os.path.realpath(path)
        if real in hidden:
            shown.update(sources(real))
        elif any(within(folder, real) for folder in hidden):
            shown.add(real)
        else:
            shown.update((real, os.path.abspath(path)))
    view: View = {}
    for path in sorted(hidden | shown):
        inherited = next((view[above] for above in reversed(view) if within(path, above)), True)
        if inherited == (path in hidden):
            view[path] = not inherited
    return view


def sources(folder: str) -> Iterator[str]:
    """The code in a folder that also holds other things."""
    with contextlib.suppress(OSError), os.scandir(folder) as entries:
        for entry in entries:
            if entry.name.startswith(".") or entry.is_symlink():
                continue
            package = entry.is_dir() and os.path.exists(os.path.join(entry, "__init__.py"))
            if package or entry.name.endswith(_SOURCES) or entry.name in ("csrc", "include"):
                yield entry.path


def _homes() -> list[str]:
    homes = [os.path.expanduser("~")]
    with contextlib.suppress(KeyError):
        homes.append(pwd.getpwuid(os.getuid()).pw_dir)
    return [home for home in homes if not any(within(home, folder) for folder in _SYSTEM)]


def _installed() -> Iterator[str]:
    """Python, its packages, the compilers and the driver."""
    yield from (sys.prefix, sys.base_prefix, sys.executable, str(Path(__file__).parents[2]))
    yield from map(os.path.abspath, sys.path)
    for name, module in list(sys.modules.items()):
        if name.startswith("__editable__"):  # setuptools finds these packages without sys.path.
            yield from getattr(module, "MAPPING", {}).values()
    variables = environment.allowed()
    variables.pop("HOME", None)
    yield from (path for value in variables.values() for path in value.split(os.pathsep) if os.path.isabs(path))
    for tool in (*_TOOLS, variables.get("CC"), variables.get("CXX")):
        if tool and (found := shutil.which(tool, path=variables["PATH"])):
            folder = Path(found).resolve().parent
            if folder.parent.name == ".local":  # It also holds keyrings.
                yield from (str(folder.parent / part) for part in ("bin", "lib", "libexec", "include"))
            else:
                yield from (str(folder), str(folder.parent))
    yield from devices()
    yield from (path for pattern in _DRIVERS for path in glob.glob(pattern))
