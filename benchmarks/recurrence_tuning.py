"""Lets fla tune at every shape in seconds, not minutes, among the configurations that did best in a full tuning.

Each kernel keeps those that won there. A kernel that carries the state also keeps the best of its smallest blocks,
which suit few heads. One that was not tuned there keeps them all, as does one whose shortlist does not fit.
"""

import collections
import functools
import json
import math
import re
from pathlib import Path
from typing import Any

from triton.runtime.autotuner import Autotuner
from triton.runtime.errors import OutOfResources
from triton.testing import do_bench

_CARRIES_THE_STATE = re.compile(r"_(h|dh|dhu)(_|$)")
_tuners: set[Autotuner] = set()
_unfit: set[Autotuner] = set()


def _choice(config: dict[str, Any]) -> tuple[Any, ...]:
    return config["kwargs"], config["num_warps"], config["num_stages"]


def shortlists(cache: Path) -> dict[str, list[tuple[Any, ...]]]:
    """From the results that Triton left in its cache."""
    found = collections.defaultdict(list)
    for path in cache.rglob("*.autotune.json"):
        name = path.name.removesuffix(".autotune.json")
        ranked = [config for config, _ in sorted(json.loads(path.read_text())["configs_timings"], key=lambda x: x[1])]
        found[name].append(_choice(ranked[0]))
        if _CARRIES_THE_STATE.search(name):
            found[name].append(_choice(min(ranked, key=lambda config: math.prod(config["kwargs"].values()))))
    return found


def restrict(lists: dict[str, list[tuple[Any, ...]]]) -> None:
    prune, run = Autotuner.prune_configs, Autotuner.run

    def shortlisted(tuner: Any, arguments: dict[str, Any]) -> list[Any]:
        _tuners.add(tuner)
        tuner.cache_results, tuner.do_bench = False, functools.partial(do_bench, warmup=1, rep=5)
        configs: list[Any] = prune(tuner, arguments)
        wanted = () if tuner in _unfit else lists.get(tuner.base_fn.__name__, ())
        return [each for each in configs if _choice(vars(each)) in wanted] or configs

    def run_what_fits(tuner: Any, *arguments: Any, **keywords: Any) -> Any:
        try:
            return run(tuner, *arguments, **keywords)
        except OutOfResources:
            _unfit.add(tuner)
            tuner.cache.clear()
            return run(tuner, *arguments, **keywords)

    Autotuner.prune_configs, Autotuner.run = shortlisted, run_what_fits


def forget() -> None:
    """Many of fla's kernels would keep one shape's choice for the next."""
    _unfit.clear()
    for tuner in _tuners:
        tuner.cache.clear()
