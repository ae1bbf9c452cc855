"""gatedscan's error beside fla's, in bf16 on a GPU, on ordinary and hard inputs.

    python benchmarks/recurrence_errors.py [--members kda gdn2] [--out errors.jsonl]

An error is the relative L2 distance from float64, over the first heads of 32. The float64 result is the chunked PyTorch
path's, which the tests hold to the token-by-token oracle. Where fla refuses SSD, its GLA stands in, with one gate for
all channels. Exits with 1 if an ordinary error of ours is over 5e-3, or a hard one over 1.5 times fla's.
"""

import argparse
import json
import math
import sys
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from recurrence_peers import MEMBERS, Tensors, installed, leaves, operator, ordinary, refusal, setting, step
from torch import Tensor

from gatedscan import chunked
from gatedscan.call import Inputs, Settings

_HEADS, _SIZE, _LENGTH, _LONG = 32, 128, 1024, 32768
_ORDINARY_LIMIT, _RATIO_LIMIT = 5e-3, 1.5


def cases(member: str) -> Iterator[tuple[str, Tensors]]:
    x, long = (ordinary(member, 1, length, _HEADS, _SIZE) for length in (_LENGTH, _LONG))
    yield "ordinary", x
    yield f"no decay, T = {_LONG}", {name: y * 0 if name == "g" else y for name, y in long.items()}
    if "g" in x:
        yield "gates of -20", x | {"g": torch.full_like(x["g"], -20)}
    if erase := next((name for name in ("beta", "b") if name in x), None):
        keys = F.normalize(x["k"][:, :1].float() + 0.02 * x["k"], dim=-1).bfloat16()
        for beta in (0.99, 1.98):
            alike = x | {"k": keys, erase: torch.full_like(x[erase], beta)}
            yield f"alike keys, beta {beta}", alike
            yield f"alike keys, beta {beta}, little decay", alike | {"g": x["g"] / 100}


def exact(beta: Tensor | None = None, **inputs: Tensor) -> Tensor:
    x = Inputs(**inputs) if beta is None else Inputs(**inputs, b=beta)
    return chunked.forward(x, Settings(None, _SIZE**-0.5))[0]


def ssd_as_gla(g: Tensor, **inputs: Tensor) -> Tensor:
    return operator("fla", "gla")(g=g[..., None].expand_as(inputs["k"]).contiguous(), **inputs)


def errors(function: Callable[..., Tensor], x: Tensors, d_output: Tensor, truth: Sequence[Tensor]) -> dict[str, float]:
    names, found = ["o", *(f"d{name}" for name in x)], step(function, leaves(x), d_output)
    gaps = ((got[:, :, : wanted.shape[2]] - wanted).norm() / wanted.norm() for got, wanted in zip(found, truth))
    return {name: float(f"{gap:.3g}") for name, gap in zip(names, gaps)}


def rows(member: str) -> Iterator[dict[str, Any]]:
    torch.manual_seed(0)
    for case, x in cases(member):
        d_output, heads = torch.randn_like(x["v"]), 2 if x["v"].shape[1] == _LONG else 16
        wide = leaves({name: y[:, :, :heads].double() for name, y in x.items()})
        truth = step(exact, wide, d_output[:, :, :heads].double())
        row = {"member": member, "case": case, "gatedscan": errors(operator("gatedscan", member), x, d_output, truth)}
        try:
            row["fla"] = errors(operator("fla", member), x, d_output, truth)
        except RuntimeError as error:
            if member != "simple_gla":
                raise
            row |= {"fla": errors(ssd_as_gla, x, d_output, truth), "fla_as_gla": refusal(error)}
        yield row


def within_limits(row: dict[str, Any]) -> bool:
    ours, theirs = row["gatedscan"], row["fla"]
    if row["case"] == "ordinary":
        return all(error <= _ORDINARY_LIMIT for error in ours.values())
    # Where fla gives NaN, any finite error is better.
    return all(math.isfinite(error) and not error > _RATIO_LIMIT * theirs[name] for name, error in ours.items())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--members", nargs="+", choices=MEMBERS, default=list(MEMBERS))
    parser.add_argument("--out", type=Path, help="append a line of JSON for each row")
    args = parser.parse_args()
    if not torch.cuda.is_available() or "fla" not in installed(MEMBERS[0]):
        parser.error("this needs a CUDA device and fla")
    failed = False
    for row in (row for member in args.members for row in rows(member)):
        pairs = " ".join(f"{name} {error:.1e}/{row['fla'][name]:.1e}" for name, error in row["gatedscan"].items())
        print(f"{'ok' if within_limits(row) else 'OVER':5}{row['member']:17}{row['case']:36}{pairs}", flush=True)
        failed |= not within_limits(row)
        if args.out:
            with args.out.open("a") as out:
                print(json.dumps({"format": 1, **row, **setting()}), file=out)
    sys.exit(failed)


if __name__ == "__main__":
    main()
