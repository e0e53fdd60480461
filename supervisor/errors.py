class FatalError(Exception):
    """The server cannot start or go on. The text is for the operator: the cause and the way out."""
