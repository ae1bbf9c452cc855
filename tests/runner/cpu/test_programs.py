"""Programs that take different paths, share memory or wait for each other."""

import pytest
import torch
import triton
import triton.language as tl
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from triton.tools.tensor_descriptor import TensorDescriptor

seeded = settings(
    derandomize=True, deadline=None, max_examples=20, suppress_health_check=[HealthCheck.function_scoped_fixture]
)


@triton.jit(noinline=True)
def collatz(n):
    if n % 2 == 0:
        return n // 2
    return 3 * n + 1


@triton.jit
def wander(x_ptr, out_ptr):
    pid = tl.program_id(0)
    n = tl.load(x_ptr + pid)
    if n < 0:
        return
    total = tl.zeros((4,), tl.int32)
    for i in range(pid % 3, n, 2):
        if i % 3 == 0:
            total += tl.arange(0, 4)
        else:
            for j in range(i, 0, -4):
                total += j
    while n > 1:
        n = collatz(n)
        total += 1
        tl.atomic_add(out_ptr + pid * 5 + 4, 1)
    tl.store(out_ptr + pid * 5 + tl.arange(0, 4), total)


def wandered(pid, n):
    if n < 0:
        return [0] * 5
    trips, steps = range(pid % 3, n, 2), 0
    while n > 1:
        n, steps = 3 * n + 1 if n % 2 else n // 2, steps + 1
    return [steps + sum(sum(range(i, 0, -4)) if i % 3 else lane for i in trips) for lane in range(4)] + [steps]


@seeded
@given(st.lists(st.integers(-3, 20), min_size=1, max_size=12))
def test_each_program_takes_its_own_path(device, starts):
    out = torch.zeros(len(starts), 5, dtype=torch.int32, device=device)
    wander[(len(starts),)](torch.tensor(starts, dtype=torch.int32, device=device), out)
    assert out.tolist() == [wandered(pid, n) for pid, n in enumerate(starts)]


@triton.jit
def number(out_ptr, BLOCK: tl.constexpr):
    flat = (tl.program_id(2) * tl.num_programs(1) + tl.program_id(1)) * tl.num_programs(0) + tl.program_id(0)
    i = flat * BLOCK + tl.arange(0, BLOCK)
    tl.store(out_ptr + i, i)


def test_a_grid_of_several_batches_runs_every_program(device):
    out = torch.zeros(5 * 7 * 3 * 2048, dtype=torch.int32, device=device)
    number[(5, 7, 3)](out, 2048)
    assert torch.equal(out.cpu(), torch.arange(len(out), dtype=torch.int32))


@triton.jit
def scatter(index_ptr, x_ptr, out_ptr, OP: tl.constexpr):
    i = tl.program_id(0) * 8 + tl.arange(0, 8)
    index, x = tl.load(index_ptr + i), tl.load(x_ptr + i)
    if OP == "sum":
        tl.atomic_add(out_ptr + index, x, mask=index >= 0)
    else:
        tl.atomic_max(out_ptr + index, x, mask=index >= 0)


@pytest.mark.parametrize(
    ("op", "dtype"), [("sum", torch.float32), ("sum", torch.float16), ("amax", torch.float32), ("amax", torch.int32)]
)
@seeded
@given(pairs=st.lists(st.tuples(st.integers(-1, 3), st.integers(-9, 9)), min_size=24, max_size=24))
def test_atomics_with_repeated_addresses(device, op, dtype, pairs):
    index, x = torch.tensor(pairs).T.contiguous()
    out = torch.full((4,), -5, dtype=dtype, device=device)
    scatter[(3,)](index.to(device), x.to(device, dtype), out, op)
    assert out.tolist() == torch.full((4,), -5).scatter_reduce(0, index[index >= 0], x[index >= 0], op).tolist()


@triton.jit
def take_ticket(counter_ptr, out_ptr):
    tl.store(out_ptr + tl.program_id(0), tl.atomic_add(counter_ptr, 1))


def test_an_atomic_returns_each_old_value_once(device):
    counter, out = torch.zeros(51, dtype=torch.int32, device=device).split([1, 50])
    take_ticket[(50,)](counter, out)
    assert (counter.item(), sorted(out.tolist())) == (50, list(range(50)))


@triton.jit
def locked_increment(lock_ptr, total_ptr):
    while tl.atomic_cas(lock_ptr, 0, 1) == 1:
        pass
    tl.store(total_ptr, tl.load(total_ptr, volatile=True) + 1)
    tl.debug_barrier()
    tl.atomic_xchg(lock_ptr, 0)


def test_a_spin_lock_excludes(device):
    lock, total = torch.zeros(2, dtype=torch.int32, device=device).split(1)
    locked_increment[(20,)](lock, total)
    assert total.item() == 20


@triton.jit
def through_pointers(pair, out_ptr):
    i = tl.arange(0, 4)
    source = pair[0] if tl.program_id(0) == 0 else pair[1]
    moved = (source.to(tl.int64) + 4).to(tl.pointer_type(tl.float32))
    tl.store(out_ptr + tl.program_id(0) * 4 + i, tl.load(moved.to(tl.pointer_type(tl.int16)) + i, mask=i < 3))


def test_pointers_can_be_chosen_and_cast(device):
    a, b = (torch.arange(start, start + 8, dtype=torch.int16, device=device) for start in (0, 10))
    out = torch.full((8,), -1, dtype=torch.int16, device=device)
    through_pointers[(2,)]((a.view(torch.float32), b.view(torch.float32)), out)
    assert out.tolist() == [2, 3, 4, 0, 12, 13, 14, 0]


@triton.jit
def copy_descriptor(source, target):
    target.store([0, 0], source.load([0, 0]))


def test_a_descriptor_pads_with_zeros(device):
    x, out = torch.ones(5, 12, device=device), torch.full((8, 16), 7.0, device=device)
    copy_descriptor[(1,)](TensorDescriptor.from_tensor(x, [8, 16]), TensorDescriptor.from_tensor(out, [8, 16]))
    assert torch.equal(out, torch.nn.functional.pad(x, (0, 4, 0, 3)))


@triton.jit
def copy_block(x_ptr, out_ptr):
    block = tl.advance(tl.make_block_ptr(x_ptr, (6,), (1,), (0,), (4,), (0,)), (4,))
    tl.store(out_ptr + tl.arange(0, 4), tl.load(block, boundary_check=(0,), padding_option="zero"))


@pytest.mark.skipif(not hasattr(tl, "advance"), reason="this Triton has no block pointers")
def test_a_block_pointer_pads_with_zeros(device):
    out = torch.ones(4, device=device)
    copy_block[(1,)](torch.arange(6.0, device=device), out)
    assert out.tolist() == [4, 5, 0, 0]
