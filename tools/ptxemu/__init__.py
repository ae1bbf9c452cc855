"""Runs the PTX of Gluon kernels for sm_90a and sm_100a on a CPU, and reports hazards."""

from ptxemu.errors import Hazard, Unsupported
from ptxemu.scheduler import SCHEDULES
from ptxemu.session import ARCHS, Session, compile_only, emulate

__all__ = ["ARCHS", "SCHEDULES", "Hazard", "Session", "Unsupported", "compile_only", "emulate"]
