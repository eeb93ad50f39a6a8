"""What `verify` and `compare` raise when they cannot make their check."""


class InputError(ValueError):
    """The check could not be made: a file, an input or an option is wrong."""


def one_line(error: BaseException) -> str:
    """Another library's message, fit to end a sentence of ours."""
    lines = str(error).strip().splitlines() or [type(error).__name__]
    return lines[0][:300].rstrip(". ")
