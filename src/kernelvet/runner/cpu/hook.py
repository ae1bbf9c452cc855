"""Stands in for Triton's driver and compiler, so that its stock JIT launches into the interpreter."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
import triton
from triton._C.libtriton import ir
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, make_backend
from triton.compiler.compiler import compile as compile_for_gpu
from triton.runtime import _allocation, driver
from triton.runtime.cache import triton_key
from triton.runtime.errors import OutOfResources

from kernelvet.runner.cpu.binder import Module
from kernelvet.runner.cpu.device import properties
from kernelvet.runner.cpu.launch import checked_grid, flatten, launch
from kernelvet.runner.cpu.state import Interpreter, cannot_run
from kernelvet.runner.signals import CannotJudge, DeviceFault

_POINTERS_ONLY = 80  # below sm_90, Triton rewrites tensor descriptors as pointers
_MAX_TENSOR_MEMORY = 512
_MAX_THREADS = 1024
_TCGEN05 = (100, 103)


def _context(backend: Any) -> Any:
    context = ir.context()
    ir.load_dialects(context)
    backend.load_dialects(context)
    return context


def preload() -> None:
    """Does the slow work that every runner would repeat, and starts no thread."""
    import triton.compiler.code_generator
    import triton.language.extra.cuda.libdevice  # noqa: F401

    triton_key()
    backend = make_backend(GPUTarget("cuda", 90, 32))
    backend.hash()
    backend.get_codegen_implementation(backend.parse_options({"enable_fp_fusion": True}))
    _context(backend)


@dataclass
class _Lowered:
    name: str
    text: str

    @functools.cached_property
    def module(self) -> Module:
        return Module(self.text)


@dataclass
class _Driver:
    """What Triton asks of a driver, and the compiler that goes with it."""

    target: Any
    shared_limit: int
    compiling: Callable[[], contextlib.AbstractContextManager[None]]
    state: Interpreter
    lowered: dict[tuple[str, ...], _Lowered] = field(default_factory=dict)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        with self.own_faults():
            raise cannot_run(f"code that needs the CUDA driver's {name}")

    @property
    def utils(self) -> "_Driver":
        return self

    def get_current_target(self) -> Any:
        return self.target

    def get_current_device(self) -> int:
        return 0

    def get_current_stream(self, device: int | None = None) -> int:
        return 0

    def get_active_torch_device(self) -> torch.device:
        return torch.device("cuda", 0)

    def get_device_capability(self, device: int | None = None) -> tuple[int, int]:
        return divmod(self.target.arch, 10)

    def get_device_properties(self, device: int | None = None) -> dict[str, int]:
        gpu = properties(self.target.arch)
        return {
            "max_shared_mem": self.shared_limit,
            "max_num_regs": gpu.regs_per_multiprocessor,
            "multiprocessor_count": gpu.multi_processor_count,
            "warpSize": gpu.warp_size,
            "sm_clock_rate": 1_980_000,
            "mem_clock_rate": 2_619_000,
            "mem_bus_width": 5120,
        }

    def get_benchmarker(self) -> Callable[..., Any]:
        def untimed(call: Callable[[], Any], quantiles: Sequence[float] | None = None, **_: Any) -> Any:
            call()
            return [1.0] * len(quantiles) if quantiles else 1.0

        return untimed

    @contextlib.contextmanager
    def own_faults(self) -> Iterator[None]:
        """Keeps a failure of the interpreter from being charged to the kernel."""
        try:
            try:
                yield
            except DeviceFault:
                raise
            except Exception as error:
                raise cannot_run(f"this kernel ({type(error).__name__}: {error})") from error
        except CannotJudge as signal:
            self.state.gave_up = str(signal)
            raise

    def compile(self, src: Any, target: Any = None, options: dict[str, Any] | None = None, **_: Any) -> "Kernel":
        if type(src) is not ASTSource:
            if self.state.compile and self.target.arch in _TCGEN05:
                with contextlib.suppress(Exception), self.compiling():
                    self.state.only_compiled.append(compile_for_gpu(src, self.target, options))
            with self.own_faults():
                raise cannot_run("a kernel written in Gluon or given as IR")
        backend = make_backend(self.target)
        parsed = backend.parse_options(dict(options or {}))
        # Alignment hints change nothing that is interpreted, so specialisations that differ only there share the work.
        unhinted = ASTSource(src.fn, src.signature, src.constants)
        key = (src.name, unhinted.hash(), repr(src.signature), repr(src.constants), repr(parsed))
        if key not in self.lowered:
            with self.compiling():
                self.lowered[key] = self._lower(src, backend, parsed)
        return Kernel(self, src, dict(options or {}), self.lowered[key])

    def _lower(self, src: Any, backend: Any, options: Any) -> _Lowered:
        context = _context(backend)
        codegen = backend.get_codegen_implementation(options)
        module = src.make_ir(self.target, options, codegen, backend.get_module_map(), context)
        # Only this pass differs from what a GPU's compile would run, so a failure here proves nothing.
        with self.own_faults():
            module = backend.make_ttir(module, {}, options, _POINTERS_ONLY)
            return _Lowered(module.get_entry_func_name(), module.str_nodebug())


class _Listings(dict[str, Any]):
    """A kernel's `asm`: asking for a stage after TTIR compiles it."""

    def __init__(self, ttir: str, build: Callable[[], Any]) -> None:
        super().__init__(ttir=ttir)
        self._build = build

    def __missing__(self, stage: str) -> Any:
        return self._build().asm[stage]


class Kernel:
    """One specialisation, in the place of Triton's CompiledKernel."""

    function = module = packed_metadata = None
    # Only a driver can count these. Code that sizes a grid by them needs no more than a plausible figure.
    n_regs, n_spills, n_max_threads = 32, 0, _MAX_THREADS

    def __init__(self, owner: _Driver, src: Any, options: dict[str, Any], lowered: _Lowered) -> None:
        self._owner, self._options, self._lowered = owner, options, lowered
        self._refusal: Exception | None = None
        self.src = src
        self.name = lowered.name
        self.asm = _Listings(lowered.text, self._build)
        self.compiled: Any = None

    @property
    def metadata(self) -> Any:
        return self._build().metadata

    @property
    def hash(self) -> str:
        return self._build().hash

    def _build(self) -> Any:
        if self.compiled is None and self._refusal is None:
            try:
                with self._owner.compiling():
                    self.compiled = compile_for_gpu(self.src, self._owner.target, self._options)
            except Exception as error:
                self._refusal = error
        if self._refusal is not None:
            raise self._refusal
        return self.compiled

    def _init_handles(self) -> None:
        if not (self._owner.state.compile or self.compiled is not None or self._refusal is not None):
            return
        metadata = self.metadata
        for needed, limit, resource in (
            (metadata.shared, self._owner.shared_limit, "shared memory"),
            (getattr(metadata, "tmem_size", None) or 0, _MAX_TENSOR_MEMORY, "tensor memory"),
            (metadata.num_warps * 32, _MAX_THREADS, "threads"),
        ):
            if needed > limit:
                raise OutOfResources(needed, limit, resource)

    def launch_metadata(self, *_: Any) -> None:
        return None

    def run(self, x: Any, y: Any, z: Any, stream: Any, *rest: Any) -> None:
        # Before the arguments come the function, two kinds of metadata and two hooks.
        self._launch((x, y, z), rest[5:])

    def __getitem__(self, grid: Sequence[Any]) -> Callable[..., None]:
        self._init_handles()
        return lambda *arguments, stream=None: self._launch((grid[0], grid[1], grid[2]), arguments)

    def _launch(self, sizes: Sequence[Any], arguments: Sequence[Any]) -> None:
        self._init_handles()
        signature = self.src.signature
        if len(arguments) != len(signature):
            raise TypeError(f"{self.name} takes {len(signature)} arguments ({len(arguments)} given)")
        grid = checked_grid(sizes)
        if min(grid) <= 0:
            return
        scratch = self.compiled.metadata if self.compiled is not None else SimpleNamespace(global_scratch_size=0)
        if scratch.global_scratch_size:  # a GPU launch fails here if no allocator was set
            _allocation._allocator.get()(scratch.global_scratch_size, scratch.global_scratch_align, 0)
        with self._owner.own_faults():
            flat = [pair for name, value in zip(signature, arguments) for pair in flatten(name, signature[name], value)]
            launch(self._owner.state, self.name, self._lowered.module, grid, flat)


def install(
    arch: int, shared_limit: int, compiling: Callable[[], contextlib.AbstractContextManager[None]]
) -> Interpreter:
    """Sends the launches of every kernel that has not yet run in this process to the interpreter."""
    previous = driver._active, triton.compiler.compile

    def uninstall() -> None:
        driver._active, triton.compiler.compile = previous

    stand_in = _Driver(GPUTarget("cuda", arch, 32), shared_limit, compiling, Interpreter(uninstall))
    driver.set_active(stand_in)
    triton.compiler.compile = stand_in.compile
    # Freeing one large block makes glibc keep smaller ones, rather than map and fault in each temporary afresh.
    np.empty(24 << 20, np.uint8)
    return stand_in.state
