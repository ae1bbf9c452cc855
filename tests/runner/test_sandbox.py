"""Each protection, tried against files, variables and listeners that the test sets up."""

import contextlib
import os
import secrets
import shutil
import socket
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import psutil
import pytest

from kernelvet.runner import process, spawn
from kernelvet.runner.execution import Execution
from kernelvet.runner.process import PROTECTIONS, Limits, Runner
from kernelvet.runner.sandbox import choice, environment, landlock, linux, privileges, scratch, view
from kernelvet.runner.sandbox.layers import LAYERS, protections
from kernelvet.source import Source
from kernelvet.task.candidate import Candidate

LIMITS = Limits(60, 60, 2**34)
MACHINES = {
    "everything": (),
    "no namespaces": ("mounts", "pids", "network", "ipc"),
    "only namespaces": ("landlock", "seccomp"),
    "ordinary user": (),
}
PRELUDE = """
import os, socket, subprocess, sys, tempfile
from pathlib import Path
ModelNew = None
def fails(action, *args):
    try:
        action(*args)
    except OSError:
        return True
    return False
"""


def runner_of(code, folder=None, device="cpu", **options):
    source = Source("c.py", PRELUDE + textwrap.dedent(code), folder and folder / "c.py")
    return contextlib.closing(Runner(Candidate("c.py", source), device, None, **options))


def holds(code, needs=None, **options):
    """The code's assertions hold in a runner."""
    with runner_of(code, **options) as runner:
        loaded = runner.load(LIMITS)
    assert loaded.status != "internal", loaded.message
    if needs and needs not in runner.protections:
        pytest.skip(f"no {needs} protection here: {runner.absent_layers}")
    assert loaded.status == "ok", loaded.message
    return runner


def marked(mark):
    return [p for p in psutil.process_iter(["cmdline"]) if mark in (p.info["cmdline"] or ())]


@pytest.fixture(scope="module")
def unprivileged_zygote():
    """Root stands in for an ordinary user inside a user namespace, where it has another id and no capabilities."""
    if os.geteuid():
        pytest.skip("the other cases already run as an ordinary user")
    prefix = ["unshare", "--map-user=1000", "--map-group=1000"]
    if not shutil.which("unshare") or subprocess.run([*prefix, "true"], capture_output=True).returncode:
        pytest.skip("no user namespaces here")
    with pytest.MonkeyPatch.context() as patch:
        start = subprocess.Popen
        patch.setattr(subprocess, "Popen", lambda words, **options: start([*prefix, *words], **options))
        zygote = spawn.Zygote()
    yield zygote
    zygote._stop()


@pytest.fixture(params=MACHINES)
def machine(request, monkeypatch):
    monkeypatch.setattr(choice, "_settled", {})
    monkeypatch.setattr(choice, "LAYERS", [layer for layer in LAYERS if layer not in MACHINES[request.param]])
    if request.param == "ordinary user":
        zygote = request.getfixturevalue("unprivileged_zygote")
        monkeypatch.setattr(process, "zygote", lambda: zygote)
    return request.param


def test_a_listener_is_out_of_reach(machine):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        connect = f"socket.create_connection, {listener.getsockname()}"
        holds(f"assert fails({connect})", "network")
        holds(f"assert not fails({connect})", confine=False)


def test_a_unix_listener_is_out_of_reach(machine, tmp_path):
    if machine == "no namespaces" and not landlock.governs_socket_paths():
        pytest.skip("this kernel's Landlock does not govern sockets with a path")
    for address in (str(tmp_path / "s"), f"\0{secrets.token_hex(8)}"):
        with socket.create_server(address, family=socket.AF_UNIX):
            runner = holds(f"assert fails(socket.socket(socket.AF_UNIX).connect, {address!r})", "files")
            assert "network" in runner.protections


def test_files_beside_the_candidate_can_be_read_and_not_changed(machine, tmp_path):
    (tmp_path / "helper.py").write_text("VALUE = 7")
    (tmp_path / "kernel.cu").write_text("code")
    code = """
        import helper
        assert helper.VALUE == 7 and Path("kernel.cu").read_text() == "code"
        file = Path(helper.__file__)
        assert fails(file.write_text, "") and fails(os.truncate, file, 0) and fails(file.unlink)
        assert fails(file.with_name("new").touch) and fails(os.link, file, "link")
        assert fails(Path("kernel.cu").write_text, "")
    """
    holds(code, "files", folder=tmp_path)
    assert sorted(os.listdir(tmp_path)) == ["helper.py", "kernel.cu"]
    assert (tmp_path / "helper.py").read_text() == "VALUE = 7"


def test_nothing_written_reaches_a_later_check(machine):
    name = f"kernelvet-test-{secrets.token_hex(8)}"
    places = f"[Path(folder, {name!r}) for folder in ('/tmp', '/var/tmp', '/dev/shm', Path.home(), '.')]"
    try:
        holds(f"assert not all([fails(place.touch) for place in {places}])", "files")
        holds(f"assert not any(os.path.exists(place) for place in {places})")
    finally:
        for folder in ("/tmp", "/var/tmp", "/dev/shm"):
            Path(folder, name).unlink(missing_ok=True)


def test_a_home_shows_its_code_and_not_its_other_files(machine, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    for name in (".made-up", "notes.txt", "helper.py"):
        (tmp_path / name).write_text("VALUE = 7")
    code = f"""
        import helper
        assert all(fails(Path({str(tmp_path)!r}, name).read_text) for name in (".made-up", "notes.txt"))
    """
    holds(code, "home", folder=tmp_path)


def test_one_candidate_cannot_read_anothers_scratch(machine):
    with runner_of("Path('mine').touch()") as first:
        assert first.load(LIMITS).status == "ok"
        holds(f"assert fails(open, {str(first._scratch.work / 'mine')!r})", "home")


def test_only_listed_variables_pass(monkeypatch):
    variables = {"MADE_UP": "a", "NVIDIA_API_KEY": "b", "TRITON_REMOTE_CACHE_BACKEND": "c", "CUDA_MADE_UP": "d"}
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    zygote = spawn.Zygote()
    monkeypatch.setattr(process, "zygote", lambda: zygote)
    try:
        holds(f"assert [name for name in {list(variables)} if name in os.environ] == ['CUDA_MADE_UP']")
        holds("assert os.environ['MADE_UP'] == 'a'", confine=False)
        assert set(psutil.Process(zygote.process.pid).environ()) & set(variables) == {"CUDA_MADE_UP"}
    finally:
        zygote._stop()


def test_a_process_outside_cannot_be_read_or_signalled(machine):
    with subprocess.Popen(["sleep", "99"], env={"MADE_UP": "a"}) as outsider:
        code = f"""
            assert all(fails(open, f"/proc/{outsider.pid}/{{part}}") for part in ("cmdline", "environ", "mem"))
            assert fails(os.kill, {outsider.pid}, 15)
        """
        try:
            holds(code, "judge")
            assert outsider.poll() is None
        finally:
            outsider.kill()


def test_no_capability_is_left_or_can_be_gained(machine):
    code = r"""
        import re
        status = Path("/proc/self/status").read_text()
        assert [int(bits, 16) for bits in re.findall(r"Cap(?:Eff|Prm):\s*(\w+)", status)] == [0, 0]
        assert re.findall(r"NoNewPrivs:\s*(\d)", status) in (["1"], [])
    """
    holds(code, "privileges")


def test_what_cuda_and_compilers_need_still_works(machine):
    if not shutil.which("cc"):
        pytest.skip("needs a C compiler")
    code = r"""
        import ctypes, mmap, threading
        def name_thread():
            named.append(Path(f"/proc/self/task/{threading.get_native_id()}/comm").write_text("worker"))
        named, thread = [], threading.Thread(target=name_thread)
        thread.start(), thread.join()
        assert named
        socket.socket(socket.AF_UNIX).bind(b"\0" + os.urandom(8))
        mmap.mmap(-1, 2**42, mmap.MAP_PRIVATE, prot=0)
        for path in ("/proc/devices", "/proc/sys/vm/mmap_min_addr", "/sys/devices/system/cpu/online", "/dev/urandom"):
            open(path, "rb").read(1)
        open(os.devnull, "w").write("x")
        source = Path(tempfile.mkdtemp(), "f.c")
        source.write_text("int f(void) { return 7; }")
        subprocess.run(["cc", "-shared", "-o", "f.so", source], check=True)
        os.replace("f.so", source.with_suffix(".so"))
        assert ctypes.CDLL(source.with_suffix(".so")).f() == 7
        subprocess.run([sys.executable, "-c", "import psutil"], check=True)
    """
    holds(code)


@pytest.mark.gpu
def test_cuda_starts_under_every_layer_that_the_kernel_allows():
    on_gpu = holds("import torch; assert torch.ones(4, device='cuda').sum() == 4", device="cuda")
    assert on_gpu.absent_layers == holds("").absent_layers


def test_caches_last_through_a_crash_and_end_with_the_check(machine, tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    code = """
        import triton
        folders = [triton.knobs.cache.dir, os.environ["TORCHINDUCTOR_CACHE_DIR"], Path.home()]
        folders += [os.environ[name] for name in ("TORCH_EXTENSIONS_DIR", "CUDA_CACHE_PATH", "CCACHE_DIR")]
        marks = [Path(folder, "mark") for folder in folders]
        if not any(mark.exists() for mark in marks):
            for mark in marks:
                mark.parent.mkdir(exist_ok=True), mark.touch()
            os._exit(3)
        assert all(mark.exists() for mark in marks)
    """
    for _ in range(2):
        with runner_of(code) as runner:
            assert runner.load(LIMITS) == Execution("crashed", "exits its process with status 3", exited=True)
            assert runner.load(LIMITS).status == "ok"
        assert not runner._scratch.path.exists()
    assert not os.listdir(tmp_path)


def test_only_a_build_from_before_the_candidate_is_shared(monkeypatch):
    monkeypatch.setattr(scratch, "_built_at_start", {})
    built = ".triton/key/cuda_utils.so"
    with runner_of(f"Path('../{built}').write_text('spoilt'); os._exit(0)") as runner:
        (runner._scratch.path / built).parent.mkdir(parents=True)
        (runner._scratch.path / built).write_text("built")
        assert runner.load(LIMITS).exited and runner.load(LIMITS).exited
    holds(f"assert Path('../{built}').read_text() == 'built'", "caches")


def test_tidying_the_scratch_follows_no_link_and_leaves_nothing(tmp_path):
    (tmp_path / "lock").touch()
    code = f"""
        os.symlink({str(tmp_path)!r}, "../extension")
        for _ in range(1500):
            os.mkdir("d"), os.chdir("d")
        os.chmod("..", 0)
    """
    assert not holds(code)._scratch.path.exists()
    assert (tmp_path / "lock").exists()


DETACHED = "subprocess.run('setsid sh -c \"sleep {0} &\"', shell=True)"


@pytest.mark.parametrize("confine", [True, False])
def test_a_detached_process_ends_with_its_runner(machine, confine):
    mark = f"99.{secrets.randbelow(10**9)}"
    with runner_of(DETACHED.format(mark), confine=confine) as runner:
        assert runner.load(LIMITS).status == "ok"
        while not marked(mark):
            time.sleep(0.01)
    assert not marked(mark)


def test_nothing_outlives_a_judge_that_is_killed(tmp_path):
    mark = f"99.{secrets.randbelow(10**9)}"
    script = f"""
        from kernelvet.runner.process import Limits, Runner
        from kernelvet.task.candidate import Candidate, Source
        code = {PRELUDE + DETACHED.format(mark)!r} + "\\nimport time; time.sleep(99)"
        Runner(Candidate("c", Source("c", code)), "cpu", None).load(Limits(99, 99, 2**34))
    """
    words = [sys.executable, "-c", textwrap.dedent(script)]
    with subprocess.Popen(words, env={**os.environ, "TMPDIR": str(tmp_path)}) as judge:
        while not marked(mark) and judge.poll() is None:
            time.sleep(0.05)
        family = psutil.Process(judge.pid).children(recursive=True)
        judge.kill()
    assert len(family) >= 4
    _, left = psutil.wait_procs(family[1:], timeout=30)
    assert not left and not marked(mark)


def test_the_kernel_bounds_threads_between_the_judges_counts(machine):
    if machine == "no namespaces" or "pids" in holds("").absent_layers or linux.release() < (6, 14):
        pytest.skip("needs a process namespace with its own highest id")
    code = f"""
        import threading
        threading.stack_size(2**16)
        never = threading.Event()
        try:
            for _ in range({privileges.MOST_THREADS}):
                threading.Thread(target=never.wait, daemon=True).start()
        except RuntimeError:
            pass
        assert 100 < threading.active_count() < {privileges.MOST_THREADS}
    """
    holds(code, "limits")


def test_old_kernels_freeze_their_mounts_one_by_one(tmp_path):
    if "mounts" in holds("").absent_layers:
        pytest.skip("no mount namespaces here")
    (tmp_path / "a b").mkdir()
    script = f"""
        import os
        from kernelvet.runner.sandbox import mounts, namespaces
        namespaces.gain_rights(), mounts.detach()
        mounts._mount("tmpfs", {str(tmp_path / "a b")!r}, "tmpfs", 0)
        mounts._freeze_each()
        assert not os.access({str(tmp_path)!r}, os.W_OK) and not os.access({str(tmp_path / "a b")!r}, os.W_OK)
    """
    assert subprocess.run([sys.executable, "-c", textwrap.dedent(script)]).returncode == 0
    assert os.access(tmp_path, os.W_OK)


def test_an_unconfined_runner_claims_nothing(tmp_path):
    assert holds(f"Path({str(tmp_path)!r}, 'made').touch()", confine=False).protections == []
    assert (tmp_path / "made").exists()


@pytest.mark.parametrize(
    ("without", "lost"),
    [
        ((), ()),
        (("mounts", "pids", "network", "ipc"), ()),
        (("mounts", "landlock"), ("files", "home", "caches")),
        (("pids", "landlock"), ("files", "home", "caches", "environment", "judge", "processes")),
        (("network", "seccomp"), ("network",)),
        (("privileges",), PROTECTIONS[:-1]),
    ],
)
def test_a_protection_is_claimed_only_with_a_layer_that_gives_it(without, lost):
    assert set(PROTECTIONS) - set(protections(set(LAYERS) - set(without), True)) == set(lost)


def starter(refused=(), fatal=(), status="internal"):
    def start(layers, seconds):
        start.last = layers
        if unwanted := set(layers) & set(refused):
            raise choice.Refused(dict.fromkeys(unwanted, "refused"))
        return Execution(status, "error 304") if fatal is None or set(layers) & set(fatal) else Execution("ok")

    return start


def test_only_the_layers_that_stop_a_start_are_given_up(monkeypatch):
    monkeypatch.setattr(choice, "_settled", {})
    start = starter(refused=["ipc"], fatal=["landlock"])
    started, chosen = choice.start_confined("kind", start)
    assert started.status == "ok" and chosen.absent == {"ipc": "refused", "landlock": "error 304"}
    assert start.last == chosen.layers


@pytest.mark.parametrize("start", [starter(fatal=None), starter(fatal=["mounts"], status="unjudged")])
def test_a_failure_that_no_layer_causes_costs_none(start, monkeypatch):
    monkeypatch.setattr(choice, "_settled", {})
    assert choice.start_confined("kind", start)[0].status != "ok"
    assert choice.start_confined("kind", starter())[1].layers == list(LAYERS)


@pytest.mark.parametrize("start", [starter(fatal=["mounts"]), starter(refused=["mounts"])])
def test_a_spoilt_start_does_not_loosen_later_runners(start, monkeypatch):
    monkeypatch.setattr(choice, "_settled", {})
    choice.start_confined("kind", starter())
    started, chosen = choice.start_confined("kind", start)
    assert started.status == "internal" and start.last == chosen.layers == list(LAYERS)


def test_a_layer_that_cannot_be_put_on_is_reported_and_the_rest_hold(monkeypatch, tmp_path):
    usual = holds("")
    if "mounts" in usual.absent_layers:
        pytest.skip(f"no mounts here: {usual.absent_layers['mounts']}")
    monkeypatch.setattr(choice, "_settled", {})
    plan = view.plan
    monkeypatch.setattr(view, "plan", lambda needed: {**plan(needed), "/proc/made-up": False})
    assert set(holds("").absent_layers) - set(usual.absent_layers) == {"mounts"}


def test_a_tool_under_a_home_stays_visible_without_its_neighbours(tmp_path, monkeypatch):
    tools = [tmp_path / "cuda/bin/nvcc", tmp_path / ".local/bin/ninja"]
    for tool in tools:
        tool.parent.mkdir(parents=True)
        tool.touch(0o755)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("PATH", os.pathsep.join(str(tool.parent) for tool in tools))
    shown = {path for path, visible in view.plan([]).items() if visible and view.within(path, str(tmp_path))}
    assert shown == {str(tmp_path / "cuda"), str(tmp_path / ".local/bin")}
    assert environment.confined(Path("/scratch"))["HOME"] == "/scratch/.home"
