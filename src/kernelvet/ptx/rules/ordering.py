"""Asynchronous work must be waited for before anything depends on it.

Each rule follows threads from the work onwards. It reports only if they come to a use of the same memory, and none of
the paths that they might take has anything on it that could be the wait.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Iterable, Iterator

from kernelvet.ptx.flow import Flow, Walk, first_thread
from kernelvet.ptx.rules import Fault
from kernelvet.ptx.rules.addresses import LOAD, MMA, STORE, Spans
from kernelvet.ptx.rules.allocation import DEALLOC
from kernelvet.ptx.rules.descriptors import shared_operands
from kernelvet.ptx.rules.mbarriers import COMMIT, WAITS, any_address, may_coincide
from kernelvet.ptx.syntax import Instruction

_BARRIERS = ("bar.sync", "bar.red", "bar.cta", "bar.warp", "barrier.")
_HAND_OVER = "tcgen05.fence::before_thread_sync"
_SHARED_STORES = ("st.shared", "stmatrix")
_PROXY_FENCE = "fence.proxy"
_MMA_USERS = (LOAD, STORE, DEALLOC)
_EVERYONE = -1


def check_kernel(flow: Flow, spans: Spans) -> Iterator[Fault]:
    yield from _unfinished_mmas(flow, spans)
    yield from _unfinished_transfers(flow, spans, STORE, "tcgen05.wait::st", "st-wait", users=(LOAD, MMA))
    yield from _unfinished_transfers(flow, spans, LOAD, "tcgen05.wait::ld", "ld-wait", users=(MMA,))
    yield from _unfenced_stores(flow)


def _union(sets: Iterable[int]) -> int:
    return functools.reduce(operator.or_, sets, 0)


def _certain_use(walk: Walk, users: tuple[str, ...]) -> Instruction | None:
    """A use that stops threads of which no path ends in any other way."""
    excused = walk.exits | _union(threads for stop, threads in walk.stops.items() if stop.name not in users)
    return next((stop for stop, threads in walk.stops.items() if threads & ~excused), None)


def _unfinished_mmas(flow: Flow, spans: Spans) -> Iterator[Fault]:
    # Another thread's commit can cover an MMA that was handed over to it.
    several_commit = len({flow.runners(commit) for commit in flow.find(COMMIT)}) > 1
    stops = flow.find(*_MMA_USERS, COMMIT, *((_HAND_OVER,) if several_commit else ()))
    for mma in _distinct_mmas(flow):
        affected = functools.partial(_touches_result, spans, mma)
        walk = flow.walk(mma.index + 1, flow.launched(mma), stops, affected)
        if use := _certain_use(walk, _MMA_USERS):
            yield Fault("mma-commit", use, f"{use.name} follows the MMA at line {mma.line} with no tcgen05.commit")
        elif not walk.stops and flow.find(LOAD):
            yield Fault("mma-commit", mma, "no tcgen05.commit follows this MMA, so nothing can wait for its result")
        elif use := _use_after_commits(flow, walk, WAITS, affected):
            # A thread can learn at a barrier that another has waited.
            if _others_wait(flow, mma) and not _use_after_commits(flow, walk, (*WAITS, *_BARRIERS), affected):
                continue
            message = f"{use.name} follows the MMA at line {mma.line} with no mbarrier wait after its tcgen05.commit"
            yield Fault("mma-wait", use, message)


def _touches_result(spans: Spans, mma: Instruction, stop: Instruction) -> int:
    return spans.overlap(spans.of(mma), spans.of(stop)) if stop.name in (LOAD, STORE) else _EVERYONE


def _use_after_commits(
    flow: Flow, to_commits: Walk, waits: tuple[str, ...], affected: Callable[[Instruction], int]
) -> Instruction | None:
    """A use that comes before any wait, whichever of the commits is taken."""
    use = None
    for commit, threads in to_commits.stops.items():
        if commit.name not in _MMA_USERS:
            walk = flow.walk(commit.index + 1, threads, flow.find(*_MMA_USERS, *waits), affected)
            if not (use := _certain_use(walk, _MMA_USERS)):
                return None
    return use


def _others_wait(flow: Flow, mma: Instruction) -> bool:
    """Whether a wait for some commit lies off the paths of a thread that issues this MMA."""
    barriers = {any_address(flow, commit) for commit in flow.find(COMMIT)}
    threads, block_at = flow.launched(mma), flow.graph.block_at
    before = flow.leading_to([block_at[mma.index]], threads)
    for wait in flow.find(*WAITS):
        flow.budget.spend(1 + len(barriers))
        own = flow.runners(wait) if block_at[wait.index] in before else flow.leads(mma, wait)
        if threads & ~own:
            place = any_address(flow, wait)
            if any(may_coincide(place, barrier) for barrier in barriers):
                return True
    return False


def _distinct_mmas(flow: Flow) -> Iterator[Instruction]:
    """Of a run of MMAs into one accumulator, only the last."""
    issued = flow.find("tcgen05.")
    for mma, following in zip(issued, [*issued[1:], None]):
        repeated = (
            following is not None
            and (following.opcode, following.guard, following.operand(0)) == (mma.opcode, mma.guard, mma.operand(0))
            and flow.graph.block_at[following.index] is flow.graph.block_at[mma.index]
        )
        if mma.name == MMA and not repeated:
            yield mma


def _unfinished_transfers(
    flow: Flow, spans: Spans, transfer: str, wait: str, rule: str, users: tuple[str, ...]
) -> Iterator[Fault]:
    for first in flow.find(transfer):

        def affected(stop: Instruction, first: Instruction = first) -> int:
            if stop.name not in users:
                return _EVERYONE
            return spans.overlap(spans.of(first), spans.of(stop, inputs=transfer == STORE))

        walk = flow.walk(first.index + 1, flow.launched(first), flow.find(wait, *users), affected)
        use = _certain_use(walk, users)
        if not walk.stops:
            use = _handed_over(flow, first, affected)
        if use:
            yield Fault(rule, use, f"{use.name} uses the columns of the {transfer} at line {first.line} with no {wait}")


def _handed_over(flow: Flow, transfer: Instruction, affected: Callable[[Instruction], int]) -> Instruction | None:
    """Another warp's MMA on the columns of a transfer that is never waited for, but is signalled as done.

    A last read of a result has nothing after it to race with, so a load counts only in a loop.
    """
    if transfer.name == LOAD and not flow.leads(transfer, transfer):
        return None
    if not any(flow.leads(transfer, arrival) for arrival in flow.find("mbarrier.arrive")):
        return None
    threads = flow.runners(transfer)
    return next((mma for mma in flow.find(MMA) if not flow.runners(mma) & threads and affected(mma) & threads), None)


def _unfenced_stores(flow: Flow) -> Iterator[Fault]:
    """Only the first 16 bytes of an operand are looked at, which the thread that issues the MMA usually stores."""
    # After a wait or a copy, the operand may be something newer than what was stored.
    stops = flow.find(MMA, _PROXY_FENCE, *WAITS, "cp.async")
    issuers = _union(flow.launched(mma) for mma in flow.find(MMA))
    reported = set()  # One fence would serve all the MMAs of a block.
    for store in flow.find(*_SHARED_STORES):
        threads = flow.runners(store) & issuers
        if not threads or not _certain_use(flow.walk(store.index + 1, threads, stops), (MMA,)):
            continue
        thread = first_thread(threads)
        walk = flow.walk(store.index + 1, 1 << thread, stops, functools.partial(_reads_stored, flow, store, thread))
        if (use := _certain_use(walk, (MMA,))) and flow.graph.block_at[use.index] not in reported:
            reported.add(flow.graph.block_at[use.index])
            message = f"the MMA reads shared memory that line {store.line} stored, with no fence.proxy.async between"
            yield Fault("proxy-fence", use, message)


def _reads_stored(flow: Flow, store: Instruction, thread: int, stop: Instruction) -> int:
    if stop.name != MMA:
        return _EVERYONE
    flow.budget.spend(20)
    place = flow.seen_by(flow.read(store.operand(0), store), thread).field(4, 14).single()
    starts = [flow.seen_by(flow.read(operand, stop), thread).field(0, 14) for _, operand in shared_operands(stop)]
    return _EVERYONE if place is not None and any(start.single() == place for start in starts) else 0
