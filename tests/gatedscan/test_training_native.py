"""Three optimiser steps of a real model through the native backward, against the same through the PyTorch path."""

import dataclasses
import re

import pytest
import torch
from native_support import backward_passes, emulated, large, needs_gluon, skip_unless_native_serves
from recurrence_support import MEMBERS, relative_errors

import gatedscan
from gatedscan import portable
from gatedscan.training.options import Options
from gatedscan.training.tasks import Text
from gatedscan.training.trainer import Trainer

pytestmark = needs_gluon
# Three chunks, the last one ragged.
SIZES = {"batch": 1, "length": 150, "width": 32, "depth": 1, "heads": 1, "head_size": 128, "dtype": "bfloat16"}
BOUND = 0.03


def train(member, backend, steps=3, device="cpu"):
    """Each step's loss and gradients, and how far all the weights have moved. Each run follows its own path."""
    options = Options.choose(member, device=device, steps=steps, learning_rate=1e-3, **SIZES)
    trainer = Trainer(dataclasses.replace(options, backend=backend), Text(None, options.length))
    weights, found = dict(trainer.model.named_parameters()), {}
    start = torch.cat([weight.detach().flatten() for weight in weights.values()])
    for step in range(steps):
        found[step, "loss"] = torch.tensor(trainer.step())
        for name, weight in weights.items():
            name = name.removeprefix("blocks.0.").removeprefix("layer.").removesuffix(".weight")
            parts = zip("qkv", weight.grad.chunk(3)) if name == "qkv" else [(name, weight.grad)]
            found |= {(step, part): gradient.cpu() for part, gradient in parts}
    moved = torch.cat([weight.detach().flatten() for weight in weights.values()]) - start
    return found, moved.cpu()


@pytest.mark.full
@pytest.mark.parametrize("member", MEMBERS)
def test_three_steps_through_the_blackwell_code(member, record_property):
    wanted, wanted_move = train(member, "auto")
    with emulated(100) as session:
        found, move = train(member, "native")
    assert gatedscan.last_backend() == "native"
    listings = [kernel.asm["ptx"] for kernel in large(session.kernels)]
    assert backward_passes(session.kernels) == 3
    assert all(re.search(r"sm_100.*tcgen05\.mma", ptx, re.DOTALL) for ptx in listings)

    errors = relative_errors(found, wanted)
    losses = [errors.pop((step, "loss")) for step in range(3)]
    apart = ((move - wanted_move).norm() / wanted_move.norm()).item()
    record_property("errors", {"loss": max(losses), "gradient": max(errors.values()), "move": apart})
    assert max(losses) < 1e-3 and max(errors.values()) < BOUND, errors
    assert apart < 0.1  # Adam takes a whole step on the sign of a gradient that is all rounding.


@pytest.mark.full
@pytest.mark.parametrize(
    ("member", "index", "weight"),
    [("gdn2", index, weight) for index, weight in enumerate(["q", "k", "v", "decay", "gates.b", "gates.w"])]
    + [("gated_delta_rule", 3, "decay"), ("gated_delta_rule", 4, "gates.beta")],
)
def test_one_gradient_that_is_a_twentieth_too_large_breaks_the_bound(member, index, weight, monkeypatch):
    def faulty(*arguments, backward=portable.Stages.backward):
        gradients = backward(*arguments)
        gradients[index] *= 1.05
        return gradients

    wanted, _ = train(member, "auto", steps=1)
    monkeypatch.setattr(portable.Stages, "backward", faulty)
    with emulated(100):
        found, _ = train(member, "native", steps=1)
    assert relative_errors(found, wanted)[0, weight] > BOUND


@pytest.mark.gpu
@pytest.mark.parametrize("member", MEMBERS)
def test_three_steps_on_a_gpu(member):
    """The CPU's other bf16 products round differently too, so the bound is wider."""
    skip_unless_native_serves()
    first, second = (train(member, "native", device="cuda") for _ in range(2))
    assert gatedscan.last_backend() == "native"
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    assert max(relative_errors(first[0], train(member, "auto")[0]).values()) < 3 * BOUND
