import io
import json
import struct

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from kernelvet.runner import execution, wire


def encoded(message, **options):
    buffer = io.BytesIO()
    wire.send(buffer.write, message, **options)
    return buffer.getvalue()


def decoded(data, **options):
    stream = io.BytesIO(data)

    def read_into(view):
        if stream.readinto(view) != len(view):
            raise EOFError

    return wire.receive(read_into, **options)


@given(
    st.sampled_from([torch.float32, torch.bfloat16, torch.int64, torch.bool, torch.complex64]),
    st.lists(st.integers(0, 4), max_size=4).flatmap(lambda s: st.tuples(st.just(s), st.permutations(range(len(s))))),
)
def test_tensors_arrive_with_their_values_and_layout(dtype, layout):
    shape, order = layout
    tensor = (torch.arange(torch.Size(shape).numel()) % 3).to(dtype).reshape(shape).permute(order)
    message = decoded(encoded({"a": [(tensor, 1.5, None)], 2: "x"}))
    ((got, number, nothing),) = message["a"]
    assert (number, nothing, message[2]) == (1.5, None, "x")
    assert got.dtype == dtype and torch.equal(got, tensor)
    assert got.is_contiguous() == tensor.is_contiguous()


def test_the_judge_never_unpickles():
    data = encoded([slice(1, 2)], pickles=True)
    assert decoded(data, pickles=True) == [slice(1, 2)]
    with pytest.raises(wire.Garbled):
        decoded(data)


def test_an_oversized_reply_is_refused_before_it_is_read():
    with pytest.raises(wire.Garbled, match="at most 100"):
        decoded(encoded(torch.zeros(1000))[:-4000], limit=100)


KEYS = st.sampled_from(["tensor", "tuple", "dict", "pickle", "status", "calls", "slots", "resources", "launches"])
ATOMS = st.none() | st.booleans() | st.integers() | st.floats() | KEYS | st.sampled_from(["ok", "raised", "float32"])
JSON = st.recursive(ATOMS, lambda inner: st.lists(inner, max_size=4) | st.dictionaries(KEYS, inner, max_size=2))


@settings(max_examples=300)
@given(JSON, st.lists(st.tuples(KEYS, JSON), max_size=3))
def test_any_header_is_parsed_or_called_garbled(layouts, fields):
    header = json.dumps([layouts, {"dict": [["status", "raised"], *fields]}]).encode()
    try:
        parsed = execution.parse(decoded(struct.pack("<Q", len(header)) + header, limit=2**20), 0)
    except (wire.Garbled, EOFError):
        return
    assert type(parsed.launches) is int and all(type(call) is dict for call in parsed.calls)
