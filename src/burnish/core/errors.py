"""Errors that a user can act on."""


class BurnishError(Exception):
    """Bad input or an unfit machine. The message names the cause and the remedy, and is shown with no traceback."""


class BuildError(BurnishError):
    """A kernel did not compile, or does not fit the device."""


class GuardError(BurnishError):
    """A call lies outside what the plan was made for, and the user asked for an error in place of the fallback."""


class QualityError(BurnishError):
    """Low-bit weights cost more in quality than the user allows."""


class FallbackWarning(UserWarning):
    """The user gets PyTorch where they may have expected Burnish's kernels."""


def first_line(error: BaseException) -> str:
    """Another library's error, short enough to quote in a sentence."""
    lines = str(error).strip().splitlines()
    return f"{type(error).__name__}: {lines[0][:300].rstrip('.')}" if lines else type(error).__name__


def is_out_of_memory(cause: BaseException | str) -> bool:
    """By its words: the CPU's allocator raises a plain RuntimeError, and another process's error arrives as text."""
    phrases = ("out of memory", "can't allocate memory", "too little memory", "memory ran out", "alloc_failed")
    return isinstance(cause, MemoryError) or any(phrase in str(cause).lower() for phrase in phrases)
