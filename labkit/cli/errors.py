class CommandError(Exception):
    """A fault that the user can put right. It is shown as one message, without a traceback."""
