"""The mechanisms that confine a runner, and what they add up to."""

from __future__ import annotations

from collections.abc import Collection

# Where two cannot be had together, the earlier one is kept.
LAYERS = ("privileges", "limits", "mounts", "pids", "network", "ipc", "landlock", "seccomp")
PROTECTIONS = ("network", "files", "home", "environment", "judge", "processes", "caches", "privileges", "limits")


def protections(layers: Collection[str], signals_scoped: bool) -> list[str]:
    """`signals_scoped`: this kernel's Landlock also stops signals."""
    landlock, pids = "landlock" in layers, "pids" in layers
    files = landlock or ("mounts" in layers and pids)  # /proc leads to the files of the processes that it shows.
    apart = pids or (landlock and signals_scoped)
    holds = {
        "network": "network" in layers or "seccomp" in layers,
        "environment": pids or landlock,  # Otherwise /proc shows the judge's.
        **dict.fromkeys(("files", "home", "caches"), files),
        **dict.fromkeys(("judge", "processes"), apart),
        "privileges": True,
    }
    if "privileges" not in layers:  # Capabilities can undo the other layers.
        holds = {}
    return [name for name in PROTECTIONS if holds.get(name) or (name == "limits" and name in layers)]
