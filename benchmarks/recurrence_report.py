"""The table and the plot for the rows that recurrence_times.py writes.

    python benchmarks/recurrence_report.py times.jsonl [--plot speed.png]

A time is the geometric mean over the decays. A later row replaces an earlier one.
"""

import argparse
import json
from pathlib import Path
from statistics import geometric_mean

from gatedscan.nn.members import MEMBERS
from gatedscan.training.plot import drawing

MAIN = {"batch": "(4, 8192, 32)", "long": "(1, 32768, 32)", "packed": "Packed"}
OTHERS = {"small": "(2, 2048, 16)", "narrow": "(1, 65536, 4)", "olmo": "K 96, V 192"}
OTHERS |= {"decoding": "Decoding", "graph": "In a graph"}
LIBRARIES = {"gatedscan": "gatedscan", "fla": "fla", "flash_qla": "FlashQLA", "floor": "floor"}


class Times:
    def __init__(self, path: Path) -> None:
        rows = map(json.loads, path.read_text().splitlines())
        self._rows = {(row["member"], row["library"], row["case"], row["decay"]): row for row in rows}

    def figure(self, name: str, *key: str) -> float | None:
        found = [row[name] for at, row in self._rows.items() if at[:3] == key and name in row]
        return geometric_mean(found) if found else None

    def ms(self, member: str, library: str, case: str) -> float | None:
        if library == "floor":
            return self.figure("floor_ms", member, "gatedscan", case)
        if case == "graph":
            return self.figure("graph_ms", member, library, "decoding")
        return self.figure("forward_ms" if case == "decoding" else "both_ms", member, library, case)

    def against_fla(self, member: str, library: str) -> str:
        """Over the main shapes that both ran."""
        pairs = ((self.ms(member, "fla", case), self.ms(member, library, case)) for case in MAIN)
        ratios = [theirs / ours for theirs, ours in pairs if theirs and ours]
        if not ratios or library in ("fla", "floor"):
            return ""
        return f"**{geometric_mean(ratios):.2f}x**" + f" ({len(ratios)} of {len(MAIN)})" * (len(ratios) < len(MAIN))

    def libraries(self, member: str) -> list[str]:
        return [library for library in LIBRARIES if any(self.ms(member, library, case) for case in MAIN | OTHERS)]


def table(times: Times) -> str:
    def cells(member: str, library: str, cases: dict[str, str]) -> list[str]:
        found = (times.ms(member, library, case) for case in cases)
        return ["" if ms is None else f"{ms:.{2 if ms >= 0.2 else 3}f}" for ms in found]

    lines = [["Member", "", *MAIN.values(), "Against fla", "Peak MiB", *OTHERS.values()]]
    lines.append(["---"] * 2 + ["--:"] * (len(lines[0]) - 2))
    for member in MEMBERS:
        for number, library in enumerate(times.libraries(member)):
            peak = times.figure("peak_mib", member, library, "batch")
            names = ["" if number else MEMBERS[member].names[0], LIBRARIES[library]]
            summary = [times.against_fla(member, library), f"{peak:,.0f}" if peak else ""]
            lines.append([*names, *cells(member, library, MAIN), *summary, *cells(member, library, OTHERS)])
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def plot(times: Times, path: Path) -> None:
    with drawing(path, 10, 3.4) as figure:
        for axes, (case, title) in zip(figure.subplots(1, len(MAIN), sharex=True, sharey=True), MAIN.items()):
            for row, member in enumerate(MEMBERS):
                shown = times.libraries(member)
                for place, library in enumerate(shown):
                    y, ms = row + 0.8 * ((place + 0.5) / len(shown) - 0.5), times.ms(member, library, case)
                    colour = "0.6" if library == "floor" else f"C{list(LIBRARIES).index(library)}"
                    axes.barh(y, ms or 0, 0.75 / len(shown), color=colour, label=LIBRARIES[library])
                    axes.text((ms or 0) + 0.2, y, f"{ms:.1f}" if ms else "not measured", va="center", fontsize=6)
            axes.set(title=title, xlabel="Forward and backward, ms", ylim=(len(MEMBERS) - 0.5, -0.5))
            axes.set_yticks(range(len(MEMBERS)), [each.names[0] for each in MEMBERS.values()])
        handles, labels = axes.get_legend_handles_labels()
        keys = dict(zip(labels, handles))
        axes.legend(keys.values(), keys, loc="upper right")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("rows", type=Path)
    parser.add_argument("--plot", type=Path)
    args = parser.parse_args()
    try:
        times = Times(args.rows)
    except (OSError, ValueError, KeyError, TypeError) as error:
        parser.error(f"{args.rows} does not hold rows of recurrence_times.py: {type(error).__name__}: {error}")
    print(table(times))
    if args.plot:
        plot(times, args.plot)


if __name__ == "__main__":
    main()
