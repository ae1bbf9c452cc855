"""The family's reference, its inputs and its one waiver."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from recurrence_support import DELTA_RULES, MEMBERS, oracle, relative_errors, results

from gatedscan.call import Inputs
from kernelvet import recurrence
from kernelvet.probes import values
from kernelvet.probes.inputs import Inputs as Drawer
from kernelvet.probes.probe import Call, Probe
from kernelvet.source import Source
from kernelvet.task.kernelbench import KernelBenchTask
from kernelvet.task.task import OWN


def loaded(member, packed, **sizes):
    constants = {"MEMBER": member, "PACKED": packed, "NORMALISE": packed and member in DELTA_RULES}
    return KernelBenchTask(Source("task", recurrence._task(constants | {"HEAD": torch.Size((5, 3))} | sizes)))


@given(
    st.sampled_from(MEMBERS), st.booleans(), st.integers(1, 200), st.integers(1, 2), st.integers(0, 99), st.booleans()
)
def test_the_reference_is_the_recurrence_with_its_gradients(member, packed, length, group, seed, resets):
    task = loaded(member, packed, length=length, group=group, sequences=3)
    torch.manual_seed(seed)
    *drawn, cu_seqlens = task.variant(OWN).inputs(lambda draw, tensor: None, 0)
    q, k, v, g, beta, b, w, state = (None if y is None else y.double() for y in drawn)
    if resets and g is not None:
        g = g.masked_fill(torch.rand(g.shape) < 0.05, -math.inf)
    x, model = Inputs(q, k, v, g, b if beta is None else beta, w, state), task.variant(OWN).model()

    def reference(y):
        gates = (None, y.b) if beta is None else (y.b, None)
        return model(y.q, y.k, y.v, y.g, *gates, y.w, y.state, cu_seqlens)

    wanted = results(lambda y: oracle(y, cu_seqlens, use_qk_l2norm_in_kernel=packed and member in DELTA_RULES), x)
    assert max(relative_errors(results(reference, x), wanted).values()) < 1e-9


PATTERNS = [values.scaled(1e6), values.scaled(1e-6), values.CONSTANT, values.OUTLIERS, *values.INTEGER_PATTERNS]


@pytest.mark.parametrize("packed", [False, True])
def test_whatever_is_tried_keys_are_unit_gates_at_most_0_and_offsets_valid(packed):
    drawer = Drawer(loaded("kda", packed, length=9, sequences=3), 0, OWN)
    for pattern in PATTERNS:
        _, k, _, g, beta, _, _, _, offsets = drawer.make(Probe(values=pattern), Call(OWN))
        assert (g <= 0).all() and ((beta >= 0) & (beta <= 1)).all()
        if packed:
            assert offsets[0] == 0 and offsets[-1] == 9 and (offsets.diff() >= 0).all()
        else:
            assert ((k.double().norm(dim=-1) - 1).abs() < 0.01).all()


@given(st.integers(0, 199), st.integers(0, 3), st.integers(0, 200))
def test_a_nan_may_fill_its_chunk_and_its_sequences_gradients_and_no_more(token, head, cut):
    shapes = {"output[0]": (1, 200, 4, 3), "output[1]": (2, 4, 5, 3), "gradient of q": (1, 200, 2, 5)}
    shapes |= {"gradient of beta": (1, 200, 4), "gradient of initial_state": (2, 4, 5, 3)}
    spoilt, wanted = ({name: torch.zeros(shape, dtype=torch.bool) for name, shape in shapes.items()} for _ in range(2))
    spoilt["output[0]"][0, token, head, 1] = True
    sequence, (start, end) = int(token >= cut), (cut, 200) if token >= cut else (0, cut)
    first, group = token - (token - start) % 64, slice(head // 2 * 2, head // 2 * 2 + 2)
    wanted["output[0]"][0, first : min(first + 64, end), head] = True
    wanted["gradient of q"][0, start:end, head // 2] = wanted["gradient of beta"][0, start:end, group] = True
    wanted["gradient of initial_state"][sequence, group] = True

    inputs = {"q": torch.empty(1, 200, 2, 5), "cu_seqlens": torch.tensor([0, cut, 200])}
    allowed = loaded("kda", True).variant(OWN).model().within_chunks(inputs, spoilt)
    assert all(torch.equal(allowed[name], wanted[name]) for name in shapes)
