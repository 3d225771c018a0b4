"""Errors that a user can act on."""


class BurnishError(Exception):
    """Bad input or an unfit machine. The message names the cause and the remedy, and is shown with no traceback."""


class BuildError(BurnishError):
    """A kernel did not compile, or does not fit the device."""


class GuardError(BurnishError):
    """A call lies outside what the plan was made for, and the user asked for an error in place of the fallback."""
