"""The oracle against closed forms, and the PyTorch path against the oracle."""

import math

import pytest
import torch
from recurrence_support import MEMBERS, assert_right, make, oracle

from gatedscan.call import Inputs


def test_without_erasing_the_oracle_is_attention_under_a_decay_mask():
    x = make("gla", T=20, dtype=torch.float64, state=False)
    q, k, v, total = (y[0, :, 0] for y in (x.q, x.k, x.v, x.g.cumsum(1)))
    wanted = ((q * total.exp()) @ (k / total.exp()).T).tril() @ v * 0.5
    torch.testing.assert_close(oracle(x, scale=0.5)[0][0, :, 0], wanted)


def test_the_oracle_takes_one_step_as_worked_by_hand():
    def row(*values):
        return torch.tensor(values, dtype=torch.float64).view(1, 1, 1, -1)

    # S = [8, 4] decays to [4, 1]; u = 0.5 * 10 - (4 * 1 * 1 + 1 * 0.5 * 2) = 0. With v = 14, u = 2 and S = [6, 5].
    x = Inputs(row(1, -1), row(1, 2), row(14), row(math.log(0.5), math.log(0.25)), row(1, 0.5), row(0.5), row(8, 4).mT)
    output, final = oracle(x, scale=3)
    assert (output.item(), final.flatten().tolist()) == (pytest.approx(3), pytest.approx([6, 5]))


def test_beta_of_one_replaces_what_a_key_held():
    x = make("gated_delta_rule", T=9, dtype=torch.float64)
    keys = torch.nn.functional.normalize(x.k, dim=-1)
    torch.testing.assert_close(oracle(x._replace(q=keys, k=keys, b=torch.ones_like(x.b)), scale=1)[0], x.v)


@pytest.mark.parametrize("member", MEMBERS)
def test_the_chunked_algebra_is_exact_in_float64(member):
    assert_right(member, make(member, B=2, H=2, HV=4, K=5, V=3, dtype=torch.float64))
