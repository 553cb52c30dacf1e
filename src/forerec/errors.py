"""The errors that forerec raises on purpose."""

import contextlib
from collections.abc import Iterator

# What code raises when a stored record lacks an entry, or holds one of the wrong type or size.
MALFORMED = (ValueError, LookupError, TypeError, AttributeError, ArithmeticError, RecursionError)


class ForerecError(Exception):
    """A failure whose message names its cause. The command line prints it without a traceback."""


class InputError(ForerecError, ValueError):
    """An argument, batch, file or setting is wrong."""


class PlanError(InputError):
    """No plan meets the constraints and budgets, or a plan does not fit the model."""


class StorageError(ForerecError, OSError):
    """Stored rows, a checkpoint, a run or an export cannot be read or written."""


class CollectiveError(ForerecError, RuntimeError):
    """A collective failed: a peer reported an error, disagreed, timed out or died."""


class UsageError(ForerecError, RuntimeError):
    """Calls came in an order, or a combination, that cannot give the right result."""


@contextlib.contextmanager
def writing(what: object, remedy: str = "Check the path and the free space") -> Iterator[None]:
    """Report a failure of the system within the block as a `StorageError` that names `what`."""
    try:
        yield
    except ForerecError:
        raise
    except OSError as error:
        raise StorageError(f"cannot write {what}: {error}. {remedy}.") from error
