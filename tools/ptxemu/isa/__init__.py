"""The instructions. Importing a module here registers its decoders."""

from ptxemu.isa import (  # noqa: F401
    control,
    convert,
    floating,
    integer,
    loads,
    mbarrier,
    moves,
    tcgen05,
    tma,
    warp,
    wgmma,
)
