"""Words in the message of a failed execution, by which other code knows how it ended. Stored reports hold them too."""

DRIVER_ERROR = "ends in a driver error"
HANGS = "hangs"
PAST_A_LIMIT = "goes past"
UNCOMPILED = "Triton cannot compile it"
REFERENCE_FAULT = f"the reference {DRIVER_ERROR}"
OUT_OF_MEMORY = "the device ran out of memory"
