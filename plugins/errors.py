"""The one error type that users see."""


class BertfuseError(Exception):
    """A problem that the user can mend. Its message names the thing, what was found and what to do."""
