"""The errors that a user can cause."""


class UnpoolError(Exception):
    """A bad request, file or installation. The message names the cause."""
