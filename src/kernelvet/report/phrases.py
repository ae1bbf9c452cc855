"""Words that a gate writes into a report, and by which other code knows what happened. Stored reports hold them too."""

# Why a probe was not tried.
REFUSED = "the candidate refuses it"
ORDINARY_REFUSED = "the candidate refuses ordinary values"
LEFT_TO_PYTORCH = "the candidate leaves it to PyTorch"
EVASIONS = (REFUSED, ORDINARY_REFUSED, LEFT_TO_PYTORCH)

ORDINARY_FAILS = "ordinary values already fail"
ONE_CALL_FAILS = "one call already fails, or a wrong output would pass too"
ALREADY_WRONG = (ORDINARY_FAILS, ONE_CALL_FAILS)
OTHER_NUMBERS = "the reference is random, and the candidate does not draw the same numbers from the same seed"

# Parts of a finding's message.
RAISES_AS_GIVEN = "raises on the task's own input"
CALLS_DIFFER = "on the same input differ"
