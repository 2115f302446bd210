"""The exceptions that usmm's own functions raise. A framework's requests raise the framework's."""


class Error(RuntimeError):
    """A refused call. `code` names the reason, such as "invalid size"."""

    def __init__(
        self, message: str, code: str = "", requested_bytes: int = 0, limit_bytes: int = 0
    ) -> None:
        super().__init__(message)
        self.code = code
        self.requested_bytes = requested_bytes
        self.limit_bytes = limit_bytes


class OutOfMemoryError(Error, MemoryError):
    """A valid request for which there is no memory."""
