"""The runner process: it loads the candidate, calls it on the inputs it is sent, and returns the bytes."""

from __future__ import annotations

import contextlib
import dataclasses
import importlib.util
import os
import pickle
import resource
import socket
import sys
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
import triton
import triton.testing

from kernelvet import construction
from kernelvet.errors import one_line
from kernelvet.hardware import DEFAULT_ARCH, SHARED_MEMORY
from kernelvet.runner import context, cpu, endings, fence, profiles, stages, waiting, wire
from kernelvet.runner.failures import classify
from kernelvet.runner.kernels import Kernels
from kernelvet.runner.resources import extension_resources, triton_resources
from kernelvet.runner.tampering import Tampering
from kernelvet.runner.timing.course import Course
from kernelvet.runner.waiting import finish_launches
from kernelvet.runner.ways import WAYS
from kernelvet.runner.ways.ordinary import Message
from kernelvet.tensors import SPLIT_SUMS_IN_16_BITS, return_device_memory, seed_all

_MODULE = "kernelvet_candidate"


class _Channel:
    def __init__(self, connection: socket.socket) -> None:
        self._connection = connection
        self._lock = threading.RLock()
        self._depth = 0

    def send(self, message: Any) -> None:
        with self._lock:
            wire.send(self._connection.sendall, message)

    def receive(self) -> Message:
        return dict(wire.receive(self._read_into, pickles=True))

    def _read_into(self, data: memoryview) -> None:
        while len(data):
            if not (count := self._connection.recv_into(data)):
                os._exit(0)
            data = data[count:]

    @contextlib.contextmanager
    def compiling(self) -> Iterator[None]:
        """Tell the judge, which keeps the compiler's time off the candidate's clock."""
        self._nest(1)
        try:
            yield
        finally:
            self._nest(-1)

    def _nest(self, step: int) -> None:
        with self._lock:
            self._depth += step
            self.send(self._depth > 0)


def serve(connection: socket.socket) -> None:
    connection.set_inheritable(False)
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    channel = _Channel(connection)
    try:
        worker = _Worker(channel.receive(), channel)
        channel.send({"status": "ok"})
        steps = {"load": worker.load, "describe": worker.describe, "run": worker.run, "profile": worker.profile}
        steps |= {"stage": worker.stage, "lap": worker.lap, "clock": worker.clock, "look": worker.look}
        while True:
            request = channel.receive()
            channel.send(steps[request["do"]](request) | {"other_stream": waiting.STREAMS.left})
    except Exception as error:
        out_of_memory = "out of memory" in str(error)
        message = endings.OUT_OF_MEMORY if out_of_memory else f"the runner failed: {one_line(error)}"
        channel.send({"status": "unjudged" if out_of_memory else "internal", "message": message})


class _Worker:
    def __init__(self, setup: Message, channel: _Channel) -> None:
        os.environ.clear()
        os.environ.update(setup["environment"], TORCH_EXTENSIONS_DIR=setup["scratch"])
        os.chdir(setup["cwd"])
        sys.path[:] = setup["path"]
        self.device: str = setup["device"]
        self.arch: int | None = setup["arch"]
        self.file = Path(setup["scratch"], f"{_MODULE}.py")
        sys.argv[:] = [str(self.file)]
        self.channel = channel
        # PyTorch's share of the work must not blur the kernel's: full precision, and bits that repeat.
        torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = False
        for name in SPLIT_SUMS_IN_16_BITS:
            setattr(torch.backends.cuda.matmul, name, False)
        torch.backends.cudnn.deterministic = True
        self.interpreter: cpu.Interpreter | None = None
        self._pretence = contextlib.ExitStack()
        if self.device == "cuda":
            waiting.STREAMS.one = setup["one_stream"]
            context.start(setup["one_stream"])
            stages.reuse_results()
            stages.reuse_optimised()
            triton.runtime.driver.active.get_current_target()  # If Triton cannot start, no kernel is to blame.
            if not os.environ.get("PYTORCH_NO_CUDA_MEMORY_CACHING"):  # Only compute-sanitizer reads the lines.
                os.environ.setdefault("TRITON_DISABLE_LINE_INFO", "1")
            os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")
            os.environ.setdefault("TORCH_CUDA_ARCH_LIST", "{}.{}".format(*torch.cuda.get_device_capability()))
        else:
            os.environ.update(TORCHDYNAMO_DISABLE="1", CUDA_VISIBLE_DEVICES="")
            arch = self.arch or DEFAULT_ARCH
            self.interpreter = cpu.install(arch, SHARED_MEMORY[arch], channel.compiling)
            self._pretence.enter_context(cpu.pretend_cuda(arch))
        self.kernels = Kernels(self.device == "cuda", channel.compiling)
        self.tampering = Tampering()
        self.build: Callable[..., Any]
        self.course: Course

    def _attempt(self, step: Callable[[], Message], request: Message) -> Message:
        """Run code of the candidate's."""
        self.kernels.begin(request.get("config", 0), request.get("tune", False), request.get("retune", True))
        if self.interpreter:
            self.interpreter.begin(request.get("budget", 10**9), request.get("compile", False))
        try:
            reply = {"status": "ok", **step()}
            finish_launches(self.device)
        except BaseException as error:
            reply = classify(error, self.device == "cuda", str(self.file))
            try:
                finish_launches(self.device)
            except RuntimeError as fault:
                reply = classify(fault, True, str(self.file))
        reason = self.kernels.gave_up or (self.interpreter and self.interpreter.gave_up)
        if reason and reply["status"] != "unjudged":  # A bare `except:` swallowed it.
            return {"status": "unjudged", "message": reason}
        return reply

    def load(self, request: Message) -> Message:
        def step() -> Message:
            seed_all(0, self.device)
            if request["pickled"] is None:
                self.build = getattr(self._import(request["code"], request["folder"]), request["entry"])
                return {}
            loaded = pickle.loads(request["pickled"])
            is_module = isinstance(loaded, torch.nn.Module)
            self.build = lambda: construction.fresh_copy(loaded) if is_module else loaded
            return {}

        reply = self._attempt(step, request)
        if reply["status"] == "raised" and request["pickled"] is not None:
            return {"status": "unjudged", "message": f"the runner cannot load the callable: {reply['message']}"}
        return reply

    def _import(self, code: str, folder: str | None) -> Any:
        """Triton reads a kernel's source from its file, so the code needs one."""
        self.file.write_bytes(b"\xef\xbb\xbf" + code.encode(errors="replace"))
        if folder:
            sys.path.append(folder)
        specification = importlib.util.spec_from_file_location(_MODULE, self.file)
        assert specification is not None
        module = sys.modules[_MODULE] = importlib.util.module_from_spec(specification)
        if folder:  # An extension's sources are found beside the candidate's own file.
            module.__file__ = str(Path(folder, self.file.name))
        exec(compile(code, str(self.file), "exec", dont_inherit=True), vars(module))
        return module

    def _builder(self, request: Message) -> Callable[[], Any]:
        seed_all(request["seed"], self.device)
        args, kwargs = request["init"]
        return lambda: self.build(*args, **kwargs)

    def describe(self, request: Message) -> Message:
        def step() -> Message:
            return {"slots": [dataclasses.astuple(slot) for slot in construction.describe(self._builder(request))[1]]}

        return self._attempt(step, request)

    def profile(self, request: Message) -> Message:
        reply = self._attempt(lambda: profiles.run(request, self.build, self.device, self.kernels), request)
        if self.device == "cuda":
            return_device_memory()
        return reply

    def _model(self, request: Message) -> Any:
        model = construction.construct(self._builder(request), request["overrides"])
        return construction.place(model, self.device, request["cast"], request["training"], waiting.STREAMS.one)

    def stage(self, request: Message) -> Message:
        def step() -> Message:
            self.course = Course(request, lambda: self._model(request), self.device, self.kernels)
            return {}

        return self._attempt(step, request)

    def lap(self, request: Message) -> Message:
        reply = self._attempt(lambda: self.course.lap(request), request)
        return reply | {"work": int(self.interpreter.work) if self.interpreter else 0}

    def clock(self, request: Message) -> Message:
        return self._attempt(self.course.reading, request)

    def look(self, request: Message) -> Message:
        return {"status": "ok", "tampering": self.tampering.found()}

    def run(self, request: Message) -> Message:
        way = WAYS[request.get("watch", "")](request, self.device, self.kernels)
        reply = self._attempt(lambda: way.run(lambda: self._model(request)), request)
        tf32_possible = way.watcher.tf32 or self.kernels.tf32_possible()
        reply.update(way.account(), configs=self.kernels.configs, tf32_possible=tf32_possible)
        reply.update(has_kernels=self.kernels.exist, tampering=self.tampering.found())
        if request["inspect"] and reply["status"] == "ok":
            with self.channel.compiling():
                rows = triton_resources(self.kernels.launched.values(), self.arch)
                reply["resources"] = rows + extension_resources(self.kernels.libraries)
        elif request["inspect"] and self.interpreter and self.interpreter.only_compiled:
            with self.channel.compiling():
                reply["resources"] = triton_resources(self.interpreter.only_compiled, self.arch)
        if self.interpreter:
            reply["work"] = int(self.interpreter.work)
            reply["strays"] += [stray.describe() for stray in self.interpreter.stray]
        self.kernels.around = None
        if self.device == "cuda":
            fence.release()
            return_device_memory()
        return reply
