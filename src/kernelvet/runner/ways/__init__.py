"""The ways in which a runner can call a model. A probe's `watch` names one."""

from kernelvet.runner.ways.eager import Eager
from kernelvet.runner.ways.far import Far
from kernelvet.runner.ways.fenced import Fenced
from kernelvet.runner.ways.huge import Huge
from kernelvet.runner.ways.ordinary import Way
from kernelvet.runner.ways.spoiled import Spoiled
from kernelvet.runner.ways.streamed import Streamed
from kernelvet.runner.ways.timed import Timed

WAYS: dict[str, type[Way]] = {
    "": Way,
    "end fence": Fenced,
    "start fence": Fenced,
    "huge": Huge,
    "huge, summed": Huge,
    "far": Far,
    "eager": Eager,
    "spoiled": Spoiled,
    "spoiled earlier": Spoiled,
    "stream": Streamed,
    "held back": Streamed,
    "timer": Timed,
    "settled": Timed,
}
