"""Launches the native kernels in place of the portable stages."""

from typing import Any

import torch
from torch import Tensor

from gatedscan import portable
from gatedscan.call import Inputs
from gatedscan.native import descriptors
from gatedscan.native.kernels.channel_gradients import native_channel_gradients
from gatedscan.native.kernels.channel_matrices import native_channel_matrices
from gatedscan.native.kernels.forward_scan import native_scan
from gatedscan.native.kernels.gradients import native_gradients
from gatedscan.native.kernels.matrices import native_matrices
from gatedscan.native.kernels.reverse_scan import native_reverse_scan
from gatedscan.native.plan import swept
from gatedscan.native.sweeps import Sweeps
from gatedscan.portable import plan
from gatedscan.portable.kernels import factors
from gatedscan.portable.launch import Launcher

_SMALL = {"num_warps": 4, "num_stages": 1}


def passes(x: Inputs, scan_block: int) -> portable.Passes:
    return Sweeps() if swept(x) else Stages(scan_block)


class Stages(portable.Stages):
    works_in_place = True

    def __init__(self, scan_block: int) -> None:
        self.scan_block = scan_block

    def prepare(self, launch: Launcher, pairs: Tensor | None) -> None:
        programs = launch.matrices_shape[0] * launch.named["HV"]
        if launch.x.decays_by_channel:
            launch.run(native_channel_matrices, programs, _SMALL, pairs=pairs)
        elif pairs is None:
            super().prepare(launch, pairs)
        else:
            super().prepare(launch, None)
            launch.run(native_matrices, programs, _SMALL, pairs=pairs)

    def scan(self, launch: Launcher, **tensors: Any) -> None:
        x, named, block = launch.x, launch.named, self.scan_block
        # Where nothing is erased, the portable scan is as quick as memory.
        if x.b is None or (x.w is not None and x.w.dtype != torch.bfloat16):
            return super().scan(launch, **tensors)
        output, states = tensors.pop("output"), tensors.pop("states")
        result = tensors["U"] if output is None else output
        tensors.update(
            Q=None if output is None else descriptors.tokens(named["Q"], named["K"], named["Q_stride"]),
            v=descriptors.tokens(named["v"], block, named["v_stride"]),
            w=descriptors.tokens(named["w"], block),
            result=descriptors.tokens(result, block),
            states=None if states is None else descriptors.matrices(states, block),
        )
        self._over_states(launch, native_scan, tensors)
        descriptors.deliver(tensors["result"], result)

    def reverse_scan(self, launch: Launcher, **tensors: Any) -> None:
        named, block, d_r = launch.named, self.scan_block, tensors["dR"]
        tensors.update(
            Q=descriptors.tokens(named["Q"], named["K"], named["Q_stride"]),
            d_output=descriptors.tokens(named["d_output"], block),
            dR=descriptors.tokens(d_r, block),
            d_states=descriptors.matrices(tensors["d_states"], block),
        )
        self._over_states(launch, native_reverse_scan, tensors)
        descriptors.deliver(tensors["dR"], d_r)

    def _over_states(self, launch: Launcher, kernel: Any, tensors: dict[str, Any]) -> None:
        named, block = launch.named, self.scan_block
        tensors.update(
            E=descriptors.tokens(named["E"], named["K"]),
            Kd=descriptors.tokens(named["Kd"], named["K"], named["Kd_stride"]),
            pairs=descriptors.matrices(named["pairs"], named["C"]),
            fade=descriptors.vectors(named["fade"]),
        )
        programs = named["N"] * named["HV"] * named["V"] // block
        _run(launch, kernel, programs, block // 16, _scan_rows(launch.x), BV=block, **tensors)

    def gradients(self, launch: Launcher, **tensors: Any) -> None:
        x, named = launch.x, launch.named
        keys, values, places = named["K"], named["V"], tensors["states"].shape[:2].numel()
        tensors.update(
            q=descriptors.tokens(named["q"], keys, named["q_stride"]),
            k=descriptors.tokens(named["k"], keys, named["k_stride"]),
            U=descriptors.tokens(tensors["U"], values, tensors["U_stride"]),
            dR=descriptors.tokens(tensors["dR"], values),
            d_output=descriptors.tokens(named["d_output"], values),
            states=descriptors.matrices(tensors["states"], values),
            d_states=descriptors.matrices(tensors["d_states"], values),
            lost=tensors["states"],
            d_lost=tensors["d_states"],
        )
        sent = {"dq": tensors["dq"], "dk": tensors["dk"]}
        if x.w is not None:
            tensors["b"], sent["db"] = descriptors.tokens(named["b"], keys), tensors["db"]
        tensors.update({name: descriptors.tokens(result, keys) for name, result in sent.items()})
        kernel = native_channel_gradients if x.decays_by_channel else native_gradients
        programs = min(places, plan.gpu(x.q.device).multiprocessors)
        _run(launch, kernel, programs, 8, _chunk_rows(x), places=places, **tensors)
        for name, result in sent.items():
            descriptors.deliver(tensors[name], result)


def _run(launch: Launcher, kernel: Any, programs: int, warps: int, rows: list[Any], **arguments: Any) -> None:
    arguments.update(
        table=descriptors.vectors(launch.named["table"]),
        ROWS=sum(1 << row.value for row in rows),
        BLACKWELL=plan.gpu(launch.x.q.device).tensor_memory,
    )
    # Unless it is told that every register is free, ptxas may spill to fit more programs than shared memory allows.
    launch.run(kernel, programs, {"num_warps": warps, "num_stages": 1, "maxnreg": 255}, **arguments)


def _beta_row(x: Inputs) -> list[Any]:
    return [factors.BETA] if x.b is not None and x.w is None else []


def _scan_rows(x: Inputs) -> list[Any]:
    if x.decays_by_channel:
        return _beta_row(x)
    return [factors.TO_Q, factors.TO_KD, factors.TO_E, factors.BETA]


def _chunk_rows(x: Inputs) -> list[Any]:
    decay = [] if x.g is None or x.decays_by_channel else [factors.G_HIGH, factors.G_LOW, factors.UNTIL]
    return [factors.Q_NORM, factors.K_NORM, *_beta_row(x), *decay]
