"""What the runner's own machinery raises through a candidate's code."""


class CannotJudge(BaseException):
    """This machine cannot run the call faithfully, which is no fault of the candidate.

    It is not an `Exception`, so that a candidate's `except Exception` fallback does not swallow it.
    """


class TooSlow(CannotJudge):
    """Interpreting the call would take more work than the probe allows."""


class DeviceFault(RuntimeError):
    """A GPU would have ended this launch with a driver error."""
