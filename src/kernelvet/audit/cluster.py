"""Workers on a Ray cluster. Each actor holds one local worker, so that no kernel runs in a process of Ray's."""

from __future__ import annotations

import contextlib
import logging
import math
import os
import signal
import socket
import threading
from collections.abc import Sequence
from typing import Any

from kernelvet import __version__
from kernelvet.audit import machine
from kernelvet.audit.crew import JUDGING, Lost, Unavailable
from kernelvet.audit.item import Item, Settings
from kernelvet.audit.pool import LocalWorker, Pool
from kernelvet.audit.row import Row
from kernelvet.errors import UsageError, one_line

_CONNECT_SECONDS, _MEASURE_SECONDS, _START_SECONDS = 10, 120, 900


class Cluster:
    def __init__(self, address: str, judging: str = JUDGING) -> None:
        try:
            import ray
        except ImportError:
            raise UsageError("--ray needs Ray: pip install 'kernelvet[ray]'") from None
        self.ray, self.judging = ray, judging
        self.closed = threading.Event()
        self._workers: list[_RayWorker] = []
        on_sigterm = signal.getsignal(signal.SIGTERM)
        try:
            host, _, port = address.removeprefix("ray://").rpartition(":")
            if address != "auto":  # Ray would go on trying for minutes.
                socket.create_connection((host.strip("[]"), int(port)), _CONNECT_SECONDS).close()
            ray.init(address, logging_level=logging.ERROR, log_to_driver=False)
        except ValueError as error:
            raise UsageError(f"--ray is {address!r}; give HOST:PORT or auto ({one_line(error)})") from None
        except (OSError, RuntimeError, OverflowError, ray.exceptions.RayError) as error:
            raise UsageError(f"cannot join a Ray cluster at {address}: {one_line(error)}") from None
        finally:
            if on_sigterm is not None and threading.current_thread() is threading.main_thread():
                signal.signal(signal.SIGTERM, on_sigterm)  # Ray sets a handler of its own.

    def has_gpu(self) -> bool:
        return bool(self.ray.cluster_resources().get("GPU"))

    def workers(self, settings: Settings, jobs: int | None, readable: Sequence[str]) -> list[_RayWorker]:
        needed = ("CPU", "GPU") if settings.device == "cuda" else ("CPU",)
        nodes = [node for node in self.ray.nodes() if node["Alive"] and all(map(node["Resources"].get, needed))]
        if not nodes:
            raise UsageError(f"no node of the Ray cluster has a {' and a '.join(needed)} to offer")
        measure = self.ray.remote(_measure)
        asked = [measure.options(num_cpus=0, scheduling_strategy=_near(node["NodeID"])).remote() for node in nodes]
        try:
            measured = self.ray.get(asked, timeout=_MEASURE_SECONDS)
        except self.ray.exceptions.RayError as error:
            cause = one_line(getattr(error, "cause", error))
            raise UsageError(f"a Ray node cannot run kernelvet, which must be installed on each: {cause}") from None
        ranked = []
        for node, (version, memory, free) in zip(nodes, measured):
            if version != __version__:
                raise UsageError(f"{node['NodeManagerAddress']} has kernelvet {version}, and this is {__version__}")
            gpus = int(node["Resources"]["GPU"]) if settings.device == "cuda" else 0
            alike = dict.fromkeys(map(str, range(gpus)), min(free, default=0))  # Ray chooses among them.
            count = len(machine.share(int(node["Resources"]["CPU"]), memory, alike, None, settings.gates))
            share = math.floor(1e4 / math.ceil(count / gpus)) / 1e4 if gpus else 0
            arguments = (settings, machine.keepable(memory, count), list(readable), self.judging)
            ranked += [(rank, _RayWorker(self, node["NodeID"], share, arguments)) for rank in range(count)]
        self._workers = [worker for _, worker in sorted(ranked, key=lambda pair: pair[0])][:jobs]
        return self._workers

    def close(self) -> None:
        self.closed.set()
        for worker in self._workers:
            worker.kill()
        self.ray.shutdown()


def _near(node: str) -> Any:
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

    return NodeAffinitySchedulingStrategy(node, soft=True)


def _measure() -> tuple[str, int, list[int]]:
    every_gpu = {name: value for name, value in os.environ.items() if name != "CUDA_VISIBLE_DEVICES"}
    with contextlib.closing(machine.Gpus(every_gpu)) as gpus:
        return __version__, machine.memory(), list(gpus.free().values())


class _Actor:
    def __init__(self, settings: Settings, memory: int, readable: list[str], judging: str) -> None:
        self._worker = LocalWorker(Pool(settings.sandbox, judging), settings, "", memory, readable)

    def call(self, method: str, *arguments: Any) -> Any:
        """Ray would wrap an exception that was raised."""
        try:
            return getattr(self._worker, method)(*arguments)
        except (Lost, Unavailable, UsageError) as error:
            return error

    def about(self) -> tuple[str, str]:
        import ray

        return f"{ray.get_runtime_context().get_node_id()} {ray.get_gpu_ids()}", self._worker.remark


class _RayWorker:
    def __init__(self, cluster: Cluster, node: str, gpu_share: float, arguments: tuple[Any, ...]) -> None:
        self.place, self.remark = node, ""
        self._cluster, self._node, self._gpu_share, self._arguments = cluster, node, gpu_share, arguments
        self._using = threading.RLock()
        self._actor: Any = None
        self._interrupted = False

    def start(self) -> None:
        self._interrupted = False
        self.place, self.remark = self._ask("about", seconds=_START_SECONDS)
        self._ask("call", "start")
        self.place, self.remark = self._ask("about")

    def judge(self, item: Item, earlier: Row | None, alone: bool) -> Row | None:
        return self._ask("call", "judge", item, earlier, alone)

    def rest(self) -> None:
        self._ask("call", "rest")

    def interrupt(self) -> None:
        self._interrupted = True

    def _ask(self, method: str, *arguments: Any, seconds: float = math.inf) -> Any:
        ray = self._cluster.ray
        with self._using:
            try:
                if self._cluster.closed.is_set():
                    raise Unavailable("the workers were shut down")
                if self._actor is None:
                    needs = {"num_cpus": 1, "num_gpus": self._gpu_share, "scheduling_strategy": _near(self._node)}
                    self._actor = ray.remote(_Actor).options(max_concurrency=2, **needs).remote(*self._arguments)
                asked = getattr(self._actor, method).remote(*arguments)
                while not ray.wait([asked], timeout=0.2)[0]:
                    if self._cluster.closed.is_set() or (seconds := seconds - 0.2) < 0:
                        self.kill()
                        raise Unavailable("Ray found no room for a worker")
                    if self._interrupted:  # Waited for, so that it cannot reach the worker's next process.
                        ray.get(self._actor.call.remote("interrupt"), timeout=_CONNECT_SECONDS)
                answer = ray.get(asked)
            except ray.exceptions.RayError as error:
                self.kill()
                raise Unavailable(one_line(error)) from None
        if isinstance(answer, Exception):
            raise answer
        return answer

    def kill(self) -> None:
        with self._using:
            if self._actor is not None:
                self._cluster.ray.kill(self._actor)
                self._actor = None
