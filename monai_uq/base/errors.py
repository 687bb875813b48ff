"""The errors that a user can mend."""


class InputError(ValueError):
    """A file, folder or setting cannot be used. The message names it, the cause and the fix."""


class SamplingError(InputError):
    """The network cannot give meaningful samples. The message says how to get them."""


class WriteError(InputError):
    """An output cannot be written, through no fault of its case."""
