"""The one error type that users see."""


class BertfuseError(Exception):
    """A problem that the user can mend. Its message names the thing, what was found and what to do."""


def first_line(error: Exception) -> str:
    """Of another library's error, to quote in ours."""
    return str(error).strip().splitlines()[0] if str(error).strip() else type(error).__name__
