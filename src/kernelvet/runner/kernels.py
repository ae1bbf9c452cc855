"""Watching the candidate's own kernels: Triton launches, autotuning, extensions and TileLang."""

from __future__ import annotations

import functools
import re
import types
import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, NoReturn

import torch
import triton
import triton.compiler
from torch.utils import cpp_extension
from triton.compiler.errors import CompileTimeAssertionFailure
from triton.runtime.autotuner import Autotuner
from triton.runtime.errors import OutOfResources, PTXASError
from triton.runtime.jit import JITFunction

from kernelvet.runner import launcher, waiting
from kernelvet.runner.extensions import cannot_build, lean_first, may_use_tf32
from kernelvet.runner.imports import after_import
from kernelvet.runner.settings import allows_tf32
from kernelvet.runner.signals import CannotJudge
from kernelvet.runner.torch_compile import TorchCompile
from kernelvet.tensors import tensors_in

_DOES_NOT_FIT = (OutOfResources, CompileTimeAssertionFailure, PTXASError)
_TF32_DOT = re.compile(r"inputPrecision = \w+[^:\n]*: tensor<[\dx]*f32>")


class Kernels:
    """Installed once in a runner. Autotuners do not time: each probe names the config to use."""

    def __init__(self, on_gpu: bool, compiling: Callable[[], AbstractContextManager[None]]) -> None:
        self.on_gpu = on_gpu
        self.compiling = compiling
        self.libraries: list[str] = []  # the extensions built so far
        self._extensions_may_use_tf32 = False
        self.defined = 0  # Triton functions
        self.tilelang = False  # a kernel has been built with it
        self.gave_up: str | None = None
        self._tuners: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self.begin(config=0, tune=False)
        self._watch_launches()
        self._steer_autotuners()
        self.torch_compile = TorchCompile()
        if on_gpu:
            self.torch_compile.watch(compiling)
        cpp_extension.load_inline = self._building(lean_first(cpp_extension.load_inline))
        cpp_extension.load = self._building(cpp_extension.load)
        if on_gpu:
            after_import("tilelang.jit.kernel", self._watch_tilelang)
        else:
            after_import("tilelang.cache", self._refuse_tilelang)

    @property
    def exist(self) -> bool:
        return bool(self.defined or self.libraries or self.tilelang)

    def begin(self, config: int, tune: bool, retune: bool = True) -> None:
        """With `tune`, an autotuner that meets a new key runs every config once, as it would to time them."""
        self.config, self.tune = config, tune
        self.launches = self.configs = waiting.STREAMS.callers = 0
        # Entered for each launch with its tensors, to which the launch's results are added before it ends.
        self.around: Callable[[list[torch.Tensor]], AbstractContextManager[None]] | None = None
        self.launched: dict[int, Any] = {}
        for tuner in self._tuners.values() if retune else ():
            tuner.cache.clear()

    def tf32_possible(self) -> bool:
        """False only when every kernel that ran is known to multiply in full precision."""
        if allows_tf32() or self._extensions_may_use_tf32 or self.tilelang or not (self.launched or self.libraries):
            return True
        listings = [kernel.asm.get("ttir") for kernel in self.launched.values()]
        return any(listing is None or _TF32_DOT.search(listing) for listing in listings)

    def launch_as_usual(self) -> None:
        """For good. Watching takes microseconds, which a timed call that waits for the GPU would be charged for."""
        launcher.stop_sharing()
        if JITFunction.run is self._watched:  # Else the candidate has wrapped it in turn.
            JITFunction.run = self._unwatched

    def _watch_launches(self) -> None:
        run, define = JITFunction.run, JITFunction.__init__

        def defined(*args: Any, **kwargs: Any) -> None:
            self.defined += 1
            define(*args, **kwargs)

        @functools.wraps(run)  # Python names it in a TypeError.
        def watched(function: Any, *args: Any, **kwargs: Any) -> Any:
            kernel = self._launch(functools.partial(run, function), args, kwargs)
            if not kwargs.get("warmup"):
                self.launches += 1
                if kernel is not None:
                    self.launched[id(kernel)] = kernel
            return kernel

        JITFunction.run, JITFunction.__init__ = watched, defined
        self._watched, self._unwatched = watched, run
        if self.on_gpu:
            triton.compiler.compile = self._while_compiling(triton.compiler.compile)
            launcher.share(triton.runtime.driver.active, self._while_compiling)
            loading = triton.compiler.CompiledKernel._init_handles
            slow_loading = self._while_compiling(loading)  # It may build a launcher with a C compiler.
            triton.compiler.CompiledKernel._init_handles = lambda k: (slow_loading if k.module is None else loading)(k)

    def _launch(self, function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        waiting.look()
        if not self.around:
            return function(*args, **kwargs)
        tensors = tensors_in([getattr(value, "base", value) for value in (*args, *kwargs.values())])
        with self.around(tensors):
            result = function(*args, **kwargs)
            tensors += tensors_in(result)
        return result

    def _while_compiling(self, function: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(function)
        def wrapped(*args: Any, **kwargs: Any) -> Any:
            with self.compiling():
                return function(*args, **kwargs)

        return wrapped

    def _steer_autotuners(self) -> None:
        run, prune, bench = Autotuner.run, Autotuner.prune_configs, Autotuner._bench

        def rotated(tuner: Any, kwargs: Any) -> list[Any]:
            configs = list(prune(tuner, kwargs))
            self.configs = max(self.configs, len(configs))
            start = (self.config + tuner.passed_over) % len(configs)
            return configs[start:] + configs[:start] if self.tune else [configs[start]]

        def once(call: Callable[[], None], quantiles: Any) -> list[float]:
            call()
            return [0.0]

        self.timer: Callable[..., Any] = once  # Timing, and KernelBench's own test, replace it with a real one.

        def untimed(tuner: Any, *args: Any, **kwargs: Any) -> Any:
            return bench(tuner, *args, **kwargs) if self.tune else [0.0]

        def first_that_fits(tuner: Any, *args: Any, **kwargs: Any) -> Any:
            self._tuners[id(tuner)] = tuner
            tuner.cache_results, tuner.do_bench, tuner.passed_over = False, self.timer, 0
            while True:
                try:
                    return run(tuner, *args, **kwargs)
                except _DOES_NOT_FIT:
                    tuner.passed_over += 1
                    if self.tune or tuner.passed_over >= len(tuner.configs):
                        raise
                    tuner.cache.clear()

        Autotuner.run, Autotuner.prune_configs, Autotuner._bench = first_that_fits, rotated, untimed

    def _building(self, build: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(build)
        def built(*args: Any, **kwargs: Any) -> Any:
            if reason := cannot_build(args, kwargs, self.on_gpu):
                self._give_up(reason)
            self._extensions_may_use_tf32 |= may_use_tf32(args, kwargs)
            with self.compiling():
                library = build(*args, **{**kwargs, "verbose": False})  # Verbose errors go to stdout and are lost.
            path = getattr(library, "__file__", library)
            if isinstance(path, str) and path not in self.libraries:
                self.libraries.append(path)
            for name, function in list(getattr(library, "__dict__", {}).items()):  # A second load may be a new module.
                if isinstance(function, types.BuiltinFunctionType):
                    setattr(library, name, self._counted(function))
            return library

        return built

    def _give_up(self, reason: str) -> NoReturn:
        self.gave_up = reason
        raise CannotJudge(reason)

    def _refuse_tilelang(self, module: types.ModuleType) -> None:
        """Every build starts at its cache, which raises where there is no CUDA toolkit."""
        vars(module)["cached"] = lambda *args, **kwargs: self._give_up("TileLang kernels need a GPU")

    def _watch_tilelang(self, module: types.ModuleType) -> None:
        if (kernel := getattr(module, "JITKernel", None)) is None:
            return
        build = self._while_compiling(kernel.__init__)

        @functools.wraps(build)
        def built(*args: Any, **kwargs: Any) -> None:
            self.tilelang = True
            build(*args, **kwargs)

        kernel.__init__, kernel.__call__ = built, self._counted(kernel.__call__)

    def _counted(self, function: Callable[..., Any]) -> Callable[..., Any]:
        def counted(*args: Any, **kwargs: Any) -> Any:
            self.launches += 1
            return self._launch(function, args, kwargs)

        return counted
