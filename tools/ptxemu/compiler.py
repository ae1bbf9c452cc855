"""Compiles a Gluon launch for a GPU that need not be there, leaving the kernel's own per-device caches alone."""

import functools
from types import SimpleNamespace
from typing import Any
from unittest import mock

from triton import knobs
from triton._C.libtriton import get_cache_invalidating_env_vars
from triton.backends.compiler import GPUTarget
from triton.compiler import make_backend
from triton.compiler.compiler import compile as compile_source
from triton.experimental.gluon._runtime import GluonASTSource
from triton.runtime import driver, jit
from triton.runtime.cache import get_cache_manager

# Part of the key in Triton's disk cache, so that a real launch never finds a kernel that has no machine code.
_WITHOUT_CUBIN = {"PTXEMU_LAST_STAGE": "ptx"}


class _Listings(dict[str, Any]):
    """A kernel's `asm`. ptxas runs only when "cubin" is asked for."""

    def __init__(self, compiled: Any, backend: Any, options: Any) -> None:
        super().__init__({stage: text for stage, text in compiled.asm.items() if stage != "cubin"})
        self._compiled, self._backend, self._options = compiled, backend, options

    def __missing__(self, stage: str) -> bytes:
        if stage != "cubin":
            raise KeyError(stage)
        cache = get_cache_manager(self._compiled.hash)
        path = cache.get_file("assembled.bin")
        if path is None:
            cubin = self._backend.make_cubin(self["ptx"], {}, self._options, self._backend.target.arch)
            path = cache.put(cubin, "assembled.bin")
        with open(path, "rb") as file:
            self[stage] = file.read()
        return self[stage]


class Kernel:
    """One compiled specialisation, with the attributes of Triton's CompiledKernel that need no device."""

    def __init__(self, source: Any, backend: Any, options: Any) -> None:
        def skip_ptxas(_: Any, stages: dict[str, Any], *rest: Any) -> None:
            stages["cubin"] = lambda ptx, metadata: b""

        stand_in = SimpleNamespace(get_current_target=lambda: backend.target)
        with mock.patch.object(driver, "_active", stand_in), knobs.runtime.scope():
            knobs.runtime.add_stages_inspection_hook = skip_ptxas
            environment = get_cache_invalidating_env_vars() | _WITHOUT_CUBIN
            compiled = compile_source(source, backend.target, options.__dict__, environment)
        self.src, self.name, self.metadata, self.hash = source, compiled.name, compiled.metadata, compiled.hash
        self.asm = _Listings(compiled, backend, options)


class Compiler:
    def __init__(self, function: Any, arch: int) -> None:
        self._function = function
        self._backend = make_backend(GPUTarget("cuda", arch, 32))
        self._bind = jit.create_function_from_signature(function.signature, function.params, self._backend)
        self._kernels: dict[str, Kernel] = {}

    def specialise(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Kernel, dict[str, Any]]:
        """The kernel that Triton would launch for these arguments, and the arguments by name."""
        kwargs = {"debug": self._function.debug or knobs.runtime.debug, **kwargs}
        arguments, specialisation, options = self._bind(*args, **kwargs)
        key = jit.compute_cache_key({}, specialisation, options)
        if key not in self._kernels:
            packed = self._function._pack_args(self._backend, kwargs, arguments, specialisation, options)
            options, signature, constants, attributes = packed
            source = GluonASTSource(self._function, signature, constants, attributes)
            self._kernels[key] = Kernel(source, self._backend, options)
        return self._kernels[key], arguments


@functools.cache
def compiler_of(function: Any, arch: int) -> Compiler:
    return Compiler(function, arch)
