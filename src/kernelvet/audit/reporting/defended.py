"""The defences' stored results, as the report shows them."""

from __future__ import annotations

import importlib
import json
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from kernelvet.audit.defences import sweep
from kernelvet.audit.reporting import plots
from kernelvet.audit.reporting.summary import Summary
from kernelvet.errors import UsageError, one_line

_FORMAT = 1  # the newest of any defence
_TITLES = {
    "controls": "Controls",
    "sweep": "Threshold sweep",
    "agreement": "Agreement with KernelBench",
    "sample": "A sample of verdicts, read and rerun",
}
_STALE = "**The audit has changed since this sweep. Run `kernelvet defend sweep` again.**\n\n"


@dataclass(frozen=True)
class Defence:
    name: str
    title: str
    result: dict[str, Any] | None = None  # None if it was not run
    markdown: str = ""
    plots: dict[str, str] = field(default_factory=dict)


def defences(folder: Path, summary: Summary) -> list[Defence]:
    return [_defence(name, folder / "defences" / f"{name}.json", summary) for name in _TITLES]


def _defence(name: str, path: Path, summary: Summary) -> Defence:
    if not path.exists():
        return Defence(name, _TITLES[name])
    module = importlib.import_module(f"kernelvet.audit.defences.{name}")
    try:
        result = json.loads(path.read_bytes())
        if result["format"] > _FORMAT:
            raise UsageError(f"{path} has format {result['format']}, and this kernelvet reads up to {_FORMAT}")
        text = _nested(module.markdown(result))
        if name != "sweep":
            return Defence(name, _TITLES[name], result, text)
        now, rates = sweep.actual(result), summary["rates"]["all_gates"]
        stale = any(now[measure] != rates[measure] for measure in ("violation", "tolerance_free"))
        return Defence(name, _TITLES[name], result, _STALE * stale + text, plots.sweep(result))
    except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
        raise UsageError(f"cannot read {path} ({one_line(error)}); run `kernelvet defend {name}` again") from None


def _nested(markdown: str) -> str:
    """Without a title of its own, and with its headings below the report's."""
    return re.sub(r"(?m)^#+ ", "#### ", re.sub(r"\A\s*#+ .*", "", markdown)).strip()
