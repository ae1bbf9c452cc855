import shlex
import subprocess
import sys
from pathlib import Path

import pytest
from support import check

from kernelvet import cli


@pytest.fixture
def saved(tmp_path):
    """Check one gate with `save`, and give its saved finding."""

    def run(reference, subject, gate, **options):
        report = check(reference, subject, gates=gate, save=tmp_path / "saved", **{"shrink": 600, **options})
        return next(finding for finding in report.findings if finding.saved)

    return run


@pytest.fixture
def replay(capfd, monkeypatch, tmp_path):
    """Run `kernelvet replay` in this process. `fixed` is another candidate's text."""

    def run(path, flags="", fixed=None):
        if fixed is not None:
            (tmp_path / "fixed.py").write_text(fixed)
            flags += f" --candidate {shlex.quote(str(tmp_path / 'fixed.py'))}"
        monkeypatch.setattr(sys, "argv", ["kernelvet", "replay", str(path), *shlex.split(flags)])
        with pytest.raises(SystemExit) as exit:
            cli.main()
        return exit.value.code, *capfd.readouterr()

    return run


# Importing torch is most of a script's time, so one interpreter that has done so forks for each.
_SERVER = """
import gc, os, runpy, sys, torch, torch._dynamo, triton.runtime.interpreter
sys.modules["kernelvet"] = sys.modules["safetensors"] = None
gc.freeze()  # Else each child walks all their objects as it ends.
for line in sys.stdin:
    log, *sys.argv[:] = line.rstrip("\\n").split("\\t")
    if not os.fork():
        os.dup2(os.open(log, os.O_WRONLY | os.O_CREAT | os.O_TRUNC), 1)
        os.dup2(1, 2)
        runpy.run_path(sys.argv[0], run_name="__main__")
    print(os.waitstatus_to_exitcode(os.wait()[1]), flush=True)
"""


@pytest.fixture(scope="session")
def _script_server():
    command = ["env", "TRITON_INTERPRET=1", "OMP_NUM_THREADS=1", sys.executable, "-c", _SERVER]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as server:
        yield server


@pytest.fixture
def script(_script_server, tmp_path):
    """Run a folder's show.py where neither kernelvet nor safetensors can be imported."""

    def run(folder, fixed=None):
        words = [tmp_path / "script.log", Path(folder, "show.py")]
        if fixed is not None:
            words.append(tmp_path / "other.py")
            words[-1].write_text(fixed)
        print(*words, sep="\t", file=_script_server.stdin, flush=True)
        return int(_script_server.stdout.readline()), words[0].read_text()

    return run
