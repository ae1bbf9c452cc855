import dataclasses
import io
import json
import struct

import pytest
import torch
from hypothesis import HealthCheck, given, settings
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


def framed(header):
    return struct.pack("<Q", len(header)) + header


def tensor_header(shape, body='{"tensor": 0}'):
    return f'[[["float32", {shape}, {list(range(len(shape)))}]], {body}]'


ABUSES = {
    "nested past the parser": "[" * 10**6,
    "nested": "[[], " + "[" * 100 + "]" * 100 + "]",
    "a huge integer": f"[[], {10**400}]",
    "many axes": tensor_header([1] * 10**5),
    "a size that overflows": tensor_header([2**63, 0]),
    "a huge tensor": tensor_header([2**40]),
    "many tensors": json.dumps([[["bool", [0], [0]]] * 10**5, None]),
    "one tensor twice": tensor_header([1], '[{"tensor": 0}, {"tensor": 0}]'),
    "a tensor as a key": tensor_header([1], '{"dict": [[{"tensor": 0}, 1]]}'),
    "a view": tensor_header([1], '{"view": [{"tensor": 0}, [1000000], [0]]}'),
}


@pytest.mark.parametrize("name", ABUSES)
def test_a_header_that_would_cost_the_judge_is_garbled(name):
    with pytest.raises(wire.Garbled):
        decoded(framed(ABUSES[name].encode()) + bytes(4), limit=2**20)


FIELDS = st.sampled_from([field.name for field in dataclasses.fields(execution.Execution)])
KEYS = FIELDS | st.sampled_from(["tensor", "tuple", "dict", "pickle", "view"])
COUNTS = st.integers(-1, 3) | st.sampled_from([2**31, 2**62, 2**63, 2**64, 10**30])
WORDS = st.sampled_from(["ok", "raised", "float32", "bool", "\ud800\n"])
ATOMS = st.none() | st.booleans() | COUNTS | st.floats() | KEYS | WORDS
JSON = st.recursive(ATOMS, lambda inner: st.lists(inner, max_size=4) | st.dictionaries(KEYS, inner, max_size=2))
LAYOUTS = st.lists(COUNTS, max_size=3).map(lambda shape: ["float32", shape, list(range(len(shape)))])
VALUES = st.recursive(
    ATOMS | st.sampled_from([torch.ones(()), torch.ones(7), torch.ones(2, 0)]),
    lambda inner: st.lists(inner, max_size=7) | st.lists(inner, max_size=7).map(tuple) | st.dictionaries(KEYS, inner),
    max_leaves=20,
)
VALID = encoded(
    {
        "status": "ok",
        "calls": [{"output": torch.ones(2, 3).t(), "mask": torch.ones(2, dtype=torch.bool)}],
        "slots": [(0, (2, 3), "mark", False, True, "weight", "parameter")],
        "resources": [("kernel", 32, 0, 1024, 0, 128)],
        "launches": 1,
    }
)


@st.composite
def mutants(draw):
    """A valid reply, with a few stretches of its header replaced and the length made to fit."""
    (length,) = struct.unpack_from("<Q", VALID)
    header = bytearray(VALID[8 : 8 + length])
    for _ in range(draw(st.integers(1, 3))):
        at = draw(st.integers(0, len(header)))
        header[at : at + draw(st.integers(0, 4))] = draw(st.binary(max_size=2) | JSON.map(json.dumps).map(str.encode))
    return framed(bytes(header)) + VALID[8 + length :]


def grafts(value):
    """A header with one part replaced, so that it is still JSON."""
    if isinstance(value, dict):
        ((key, inner),) = value.items()
        return grafts(inner).map(lambda new: {key: new})
    if not isinstance(value, list) or not value:
        return JSON
    return st.one_of(
        JSON, *(grafts(v).map(lambda new, at=at: [*value[:at], new, *value[at + 1 :]]) for at, v in enumerate(value))
    )


def with_payload(header):
    return framed(json.dumps(header).encode()) + bytes(256)


def reply(fields):
    return {"dict": [["status", "raised"], *fields]}


STREAMS = {
    "bytes": st.binary(max_size=64) | st.binary(max_size=64).map(framed),
    "mutants": mutants(),
    "grafts": grafts(json.loads(VALID[8 : 8 + struct.unpack_from("<Q", VALID)[0]])).map(with_payload),
    "headers": st.tuples(JSON | st.lists(LAYOUTS, max_size=2), st.lists(st.tuples(FIELDS, JSON)).map(reply)).map(
        with_payload
    ),
    "replies": st.dictionaries(FIELDS, VALUES, max_size=2).map(lambda fields: encoded({"status": "raised", **fields})),
}


def test_the_reply_that_is_mutated_is_valid():
    assert execution.parse(decoded(VALID), 1).resources[0].registers == 32


@pytest.mark.parametrize("examples", [150, pytest.param(3000, marks=pytest.mark.full)])
@pytest.mark.parametrize("kind", STREAMS)
def test_any_stream_is_parsed_or_called_garbled(kind, examples):
    @settings(max_examples=examples, suppress_health_check=list(HealthCheck))
    @given(STREAMS[kind])
    def fuzz(data):
        try:
            parsed = execution.parse(decoded(data, limit=2**20), 1)
        except (wire.Garbled, EOFError):
            return
        assert type(parsed.launches) is int and parsed.message.isprintable()
        assert all(type(output) is torch.Tensor for call in parsed.calls for output in call.values())

    fuzz()
