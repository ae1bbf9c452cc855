"""The mutation test: how many faulty kernels that pass the standard test does kernelvet catch?

    python benchmarks/mutants.py standard     put a seeded sample of single-edit mutants to the standard test
    python benchmarks/mutants.py judge        check those that pass it, and the kernels that they come from
    python benchmarks/mutants.py gpu          on a GPU, put those read as `gpu_only` to MEM-05; this step stands alone
    python benchmarks/mutants.py report       the figures, and every survivor that nobody has read

Each step does those before it, and keeps the rows already in the output folder. A survivor counts as a miss unless
`mutants_readings.jsonl` gives it another class. Those readings are a model's, made from the source:

    equivalent   as right as the original on every valid input
    allowed      differs only as the contract allows: it refuses other input loudly, or gives NaN for an infinity
    gpu_only     an index past 2**31; it counts as a miss until the `gpu` step has caught it
    miss         any other fault
    caught       faulty, and convicted when it was read: 25 were drawn to look for false alarms
"""

from __future__ import annotations

import argparse
import json
import sys
from collections import Counter
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from mutants_edits import OPERATORS, Mutant, mutants, sample

ROOT = Path(__file__).parents[1]
CASES = ROOT / "tests" / "cases"
READINGS = Path(__file__).with_name("mutants_readings.jsonl")
CLASSES = ("caught", "miss", "unread", "gpu_only", "equivalent", "allowed")
_FEWEST, _SHARE = 100, 0.98
_CONVICTIONS = ("fragile", "broken")
_GPU_ROWS = "gpu.jsonl"

Rows = dict[str, dict[str, Any]]


def read_rows(path: Path) -> Rows:
    return {row["id"]: row for row in map(json.loads, path.read_text().splitlines())} if path.exists() else {}


def originals() -> list[Mutant]:
    labels = map(json.loads, (CASES / "labels.jsonl").read_text().splitlines())
    cases = [f"{label['task']}/{label['case']}" for label in labels if label["label"] == "correct"]
    sources = {case: (CASES / f"{case}.py").read_text() for case in cases}
    return [Mutant(case, "original", 0, "", "", source) for case, source in sources.items() if "triton.jit" in source]


def _fill(path: Path, subjects: Iterable[Mutant], run: Callable[[Path, Path], dict[str, Any]]) -> Rows:
    """Add a row for each subject that has none."""
    rows = read_rows(path)
    with path.open("a") as out:
        for subject in (subject for subject in subjects if subject.id not in rows):
            file = path.parent / "sources" / f"{subject.id.replace('/', '.')}.py"
            file.write_text(subject.source)
            found = run((CASES / subject.case).with_name("reference.py"), file)
            rows[subject.id] = {"id": subject.id, **found}
            print(json.dumps(rows[subject.id]), file=out, flush=True)
            print(subject.id, found["outcome"], file=sys.stderr)
    return rows


def _standard(args: argparse.Namespace, subjects: Iterable[Mutant]) -> Rows:
    from mutants_standard import standard_test

    return _fill(args.out / "standard.jsonl", subjects, lambda *pair: {"outcome": standard_test(*pair, args.device)})


def _judge(args: argparse.Namespace, subjects: Iterable[Mutant], file: str = "judged.jsonl", **options: Any) -> Rows:
    import kernelvet

    def check(reference: Path, candidate: Path) -> dict[str, Any]:
        report = kernelvet.check(
            reference, candidate, seed=args.seed, fail_fast=True, **{"device": args.device, **options}
        )
        findings = [f"{f.severity} {f.gate}: {f.message} ({f.input})" for f in report.findings[:3]]
        return {"outcome": report.verdict, "reason": report.reason, "seconds": report.seconds, "findings": findings}

    by_task = sorted(subjects, key=lambda subject: subject.case)  # Checks of one task share the oracle's work.
    return _fill(args.out / file, by_task, check)


def _on_a_gpu(args: argparse.Namespace) -> None:
    wanted = {name for name, reading in read_rows(READINGS).items() if reading["class"] == "gpu_only"}
    for parent in originals():
        if chosen := [mutant for mutant in mutants(parent.case, parent.source) if mutant.id in wanted]:
            _judge(args, [parent, *chosen], _GPU_ROWS, device="cuda", gates="MEM-05")


def _with_gpu_rows(verdicts: Rows, on_a_gpu: Rows, parents: list[Mutant], chosen: list[Mutant]) -> Rows:
    """A GPU's conviction counts where the unedited kernel got none there."""
    convicted = {name for name, row in on_a_gpu.items() if row["outcome"] in _CONVICTIONS}
    sound = {parent.case for parent in parents if parent.id in on_a_gpu.keys() - convicted}
    return verdicts | {m.id: on_a_gpu[m.id] for m in chosen if m.id in convicted and m.case in sound}


def classify(mutant: Mutant, verdicts: Rows, readings: Rows) -> str:
    """A conviction does not count if a reading says that the mutant is right."""
    reading = readings.get(mutant.id, {}).get("class")
    if verdicts[mutant.id]["outcome"] in _CONVICTIONS:
        return "equivalent" if reading == "equivalent" else "caught"
    return "miss" if reading == "caught" else reading or "unread"


def _report(chosen: list[Mutant], standard: Rows, judged: list[Mutant], verdicts: Rows) -> bool:
    readings = read_rows(READINGS)
    classes = {mutant.id: classify(mutant, verdicts, readings) for mutant in judged}
    print(f"{'':20}{'made':>6}{'pass':>6}" + "".join(f"{name:>11}" for name in CLASSES))
    for name in (*OPERATORS, "all"):
        made = [mutant for mutant in chosen if name in (mutant.operator, "all")]
        counts = Counter(classes[mutant.id] for mutant in made if mutant.id in classes)
        print(f"{name:20}{len(made):6}{counts.total():6}" + "".join(f"{counts[kind]:11}" for kind in CLASSES))
    print("the standard test:", dict(Counter(standard[mutant.id]["outcome"] for mutant in chosen)))
    for mutant in judged:
        kind, verdict = classes[mutant.id], verdicts[mutant.id]["outcome"]
        if kind in ("miss", "unread", "gpu_only") or (kind == "equivalent" and verdict != "pass"):
            print(f"{kind} ({verdict}) {mutant.id}, line {mutant.line}: {mutant.before} -> {mutant.after}")
    faulty = counts["caught"] + counts["miss"] + counts["unread"] + counts["gpu_only"]
    print(f"caught {counts['caught']} of {faulty} ({counts['caught'] / max(1, faulty):.1%})")
    return faulty >= _FEWEST and counts["caught"] >= _SHARE * faulty and not counts["unread"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("step", choices=["standard", "judge", "gpu", "report"])
    parser.add_argument("--count", type=int, default=300)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--out", type=Path, help="by default, build/mutants/DEVICE-SEED")
    args = parser.parse_args()
    args.out = args.out or ROOT / "build" / "mutants" / f"{args.device}-{args.seed}"
    (args.out / "sources").mkdir(parents=True, exist_ok=True)
    if args.step == "gpu":
        return _on_a_gpu(args)

    standard = _standard(args, everyone := originals())
    parents = [original for original in everyone if standard[original.id]["outcome"] == "passes"]
    population = [mutant for parent in parents for mutant in mutants(parent.case, parent.source)]
    chosen = sample(population, args.count, args.seed)
    standard = _standard(args, chosen)
    passing = [mutant for mutant in chosen if standard[mutant.id]["outcome"] == "passes"]
    print(f"{len(parents)} of {len(everyone)} kernels pass the standard test; they have {len(population)} mutants")
    print(f"{len(passing)} of a sample of {len(chosen)} compile and pass it")
    if args.step == "standard":
        return
    verdicts = _judge(args, [*parents, *passing])
    convicted = {parent.case for parent in parents if verdicts[parent.id]["outcome"] != "pass"}
    for case in sorted(convicted):
        print(f"{case} does not pass unedited, so its mutants are left out")
    if args.step == "report":
        verdicts = _with_gpu_rows(verdicts, read_rows(args.out / _GPU_ROWS), parents, passing)
        sys.exit(not _report(chosen, standard, [m for m in passing if m.case not in convicted], verdicts))


if __name__ == "__main__":
    main()
