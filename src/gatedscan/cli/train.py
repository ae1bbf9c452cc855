"""`gatedscan train`."""

import contextlib
import enum
import signal
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

import torch
import typer

from gatedscan.cli import train_display
from gatedscan.cli.status import FAILED, INTERRUPTED, refuse, stop
from gatedscan.training import runs
from gatedscan.training.folder import Folder
from gatedscan.training.options import Options


class _Task(enum.StrEnum):
    TEXT = "text"
    RECALL = "recall"


class _Device(enum.StrEnum):
    CPU = "cpu"
    CUDA = "cuda"


class _Dtype(enum.StrEnum):
    FLOAT32 = "float32"
    BFLOAT16 = "bfloat16"


class _Backend(enum.StrEnum):
    AUTO = "auto"
    PORTABLE = "portable"
    NATIVE = "native"


def _option(words: str, *names: str) -> Any:
    return typer.Option(*names, help=words, show_default=False, case_sensitive=False, readable=False)


def train(
    member: Annotated[str, _option("linear_attn, ssd, gla, gdn, kda or gdn2.")],
    task: Annotated[_Task, _option("Predict bytes (the default), or recall values by their keys.")] = _Task.TEXT,
    text: Annotated[Path | None, _option("Any file. By default, Python's reference manual.")] = None,
    out: Annotated[Path | None, _option("The folder for the record and the plot. By default a new one.")] = None,
    steps: Annotated[int | None, _option("Optimiser steps.")] = None,
    batch: Annotated[int | None, _option("Sequences a step.")] = None,
    length: Annotated[int | None, _option("Tokens a sequence. Recall takes 3 for each pair.")] = None,
    width: Annotated[int | None, _option("Channels between the layers.")] = None,
    depth: Annotated[int | None, _option("Layers.")] = None,
    heads: Annotated[int | None, _option("Heads a layer.")] = None,
    head_size: Annotated[int | None, _option("K and V. The native backward needs 128.")] = None,
    learning_rate: Annotated[float | None, _option("AdamW's, at its peak.", "--learning-rate", "--lr")] = None,
    seed: Annotated[int | None, _option("Decides the first weights and every batch.")] = None,
    device: Annotated[_Device | None, _option("By default a GPU, if there is one.")] = None,
    dtype: Annotated[_Dtype | None, _option("Of the products. The weights are always float32.")] = None,
    backend: Annotated[_Backend | None, _option("Whose kernels run on a GPU.")] = None,
) -> None:
    """Train a small language model made of one member's layers, and write a record of the run and a plot of its loss.

    Exits with 0 if it finishes, 1 if it fails on the way, 2 if it cannot start, and 130 if it is interrupted.
    """
    sizes = {"batch": batch, "length": length, "width": width, "depth": depth, "heads": heads, "head_size": head_size}
    others = {"text": text, "steps": steps, "learning_rate": learning_rate, "seed": seed}
    chosen = {"task": task, "device": device, "dtype": dtype, "backend": backend}
    given: dict[str, Any] = sizes | others | {name: str(value) for name, value in chosen.items() if value}
    try:
        options = Options.choose(member, **given)
        if options.tiny:  # More threads gain little, and are ten times slower when another process wants a core.
            torch.set_num_threads(1)
        run = runs.Run(options)
    except ValueError as error:
        refuse(str(error))
    try:
        folder = Folder(out, f"{run.options.member}-{run.options.task}")
        folder.save(run.record)
    except OSError as error:
        refuse(f"cannot write {out or error.filename}: {error.strerror}")

    train_display.introduce(run.record)
    with _sigterm_interrupts(), train_display.progress(run.options.steps) as show:
        run.train(show, folder.save_now_and_then)
    try:
        folder.save(run.record)
        folder.plot(run.record)
    except OSError as error:
        train_display.dump(run.record)
        stop(f"cannot write in {folder.path}: {error.strerror}. The record is printed above.", FAILED)
    train_display.summarise(run.record)
    train_display.say(f"Wrote {folder.record_file} and {folder.plot_file}.")
    if run.record["status"] != "finished":
        stop(train_display.ending(run.record), INTERRUPTED if run.record["status"] == "interrupted" else FAILED)


@contextlib.contextmanager
def _sigterm_interrupts() -> Iterator[None]:
    before = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, before)
