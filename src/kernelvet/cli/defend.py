"""`kernelvet defend`: the four defences of an audit's result."""

from __future__ import annotations

import typer

from kernelvet.cli.defend_agreement import agreement
from kernelvet.cli.defend_controls import controls
from kernelvet.cli.defend_sample import sample
from kernelvet.cli.defend_sweep import sweep

defend = typer.Typer(no_args_is_help=True, help="Test an audit's result in one of four ways.")
for command in (controls, sweep, agreement, sample):
    defend.command()(command)
