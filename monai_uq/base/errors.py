"""The errors that a user can mend."""

import re


class InputError(ValueError):
    """Error for an unusable file or setting, with its cause and fix.

    Example:
        >>> try:
        ...     predict(model, "no_such_folder", "unused")
        ... except InputError as error:
        ...     print(error)
    """


class SamplingError(InputError):
    """Error for a network whose samples would be meaningless.

    The message says how to get meaningful ones.
    """


class WriteError(InputError):
    """An output cannot be written, through no fault of its case."""


def find_input_error(error: BaseException | None) -> InputError | None:
    """Return the :class:`InputError` beneath the errors that MONAI's parser and transforms wrap around it, if any."""
    while error is not None and not isinstance(error, InputError):
        # A DataLoader's worker hands over only the text of its traceback.
        found = re.search(r"^monai_uq\.base\.errors\.\w+Error: (.*)", str(error), re.MULTILINE)
        if found:
            return InputError(found[1])
        error = error.__cause__ or error.__context__
    return error


def root_cause(error: BaseException) -> BaseException:
    while error.__cause__ is not None:
        error = error.__cause__
    return error


def describe_error(error: BaseException) -> str:
    """Return the message at the root of the errors that MONAI wraps around one another."""
    known, cause = find_input_error(error), root_cause(error)
    return str(known) if known else f"{type(cause).__name__}: {cause}"
