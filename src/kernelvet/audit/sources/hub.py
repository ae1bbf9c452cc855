"""A data set on Hugging Face, streamed through `datasets`: every split, in turn."""

from __future__ import annotations

from collections.abc import Iterator

from kernelvet.audit.sources.tables import Record, Table, Wanted
from kernelvet.errors import UsageError, one_line


def hub_table(name: str) -> Table:
    try:
        from datasets import load_dataset
    except ImportError:
        raise UsageError(
            f"{name} is no file or folder. To read it from Hugging Face, run: pip install 'kernelvet[datasets]'"
        ) from None
    try:
        splits = load_dataset(name, streaming=True)
    except Exception as error:
        raise UsageError(
            f"{name} is no file or folder, and does not load from Hugging Face ({one_line(error)}); "
            "a downloaded copy works too"
        ) from None

    def records(wanted: Wanted) -> Iterator[Record]:
        for split in sorted(splits):
            number = 0
            try:
                for number, row in enumerate(splits[split], 1):
                    yield f"{split}/row-{number}", row
            except Exception as error:  # The connection's fault, so no row is marked bad.
                raise UsageError(
                    f"{name} broke off after {number} rows of {split} ({one_line(error)}); run the command again"
                ) from None

    def count() -> int | None:
        sizes = [getattr((rows.info.splits or {}).get(split), "num_examples", 0) for split, rows in splits.items()]
        return sum(sizes) if all(sizes) else None

    return Table(records, count)
