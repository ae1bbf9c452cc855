"""The errors that `kernelvet.check` raises. A fault of the candidate is never one: it is a finding."""


class KernelvetError(Exception):
    """The check could not start. The message is one line that names the cause."""


class UsageError(KernelvetError):
    """An argument is wrong: a missing file, swapped files, an unknown gate."""


class UnusableReference(KernelvetError):
    """The reference does not load, or does not run on its own inputs."""


def one_line(error: BaseException, limit: int = 300) -> str:
    """Name an exception in one line."""
    lines = [line.strip() for line in str(error).splitlines() if line.strip()]
    text = f"{type(error).__name__}: {lines[0]}" if lines else type(error).__name__
    return text if len(text) <= limit else text[: limit - 3] + "..."
