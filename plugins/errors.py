"""The one error type that users see."""


class BertfuseError(Exception):
    """A problem that the user can mend. Its message names the thing, what was found and what to do."""


def first_line(error: Exception) -> str:
    """Of another library's error, to quote in ours."""
    return str(error).strip().splitlines()[0] if str(error).strip() else type(error).__name__


def require_format(what: object, found: object, newest: int) -> None:
    """Of a stored file. A version that is no version means damage, which the reader reports in its own words."""
    if not (isinstance(found, int | float) and found >= 1):
        raise ValueError(f"its format is {found!r}")
    if found > newest:
        raise BertfuseError(f"{what} has format {found}, this release reads {newest}: upgrade bertfuse")
