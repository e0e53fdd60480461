"""The one error that configuration raises."""


class ConfigError(Exception):
    """A setting is invalid. The text is the whole message, on one line."""

    def __init__(self, message: str) -> None:
        # Names and paths come from users, and the message goes to logs and error replies.
        super().__init__("".join(char if char.isprintable() else " " for char in message))
