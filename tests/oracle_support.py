import torch

from kernelvet.oracle.compare import judge
from kernelvet.oracle.expectation import Expectation
from kernelvet.oracle.noise import Model
from kernelvet.oracle.trace import record
from kernelvet.tensors import named_outputs


def expectation(reference, *inputs, patterned=False):
    """With the float64 result standing in for the reference's own, so that only the noise model can pass anything."""
    with torch.no_grad():
        trace = record(lambda: named_outputs(reference(*(tensor.clone() for tensor in inputs))))

    def exact(jitter):
        return trace.native if trace.opaque or built.unfollowed else built.band(Model(), 0).centre

    built = Expectation(trace, patterned, exact)
    return built


def compare(reference, got, *inputs, patterned=False, nan_input=False):
    expected = expectation(reference, *inputs, patterned=patterned)
    return judge(expected, named_outputs(got), Model(), nan_input=nan_input, tf32_possible=True)


def randn(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))
