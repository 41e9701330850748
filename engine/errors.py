"""What can go wrong in the engine."""


class EngineError(Exception):
    """The engine cannot run this model, or not on this device, or not in this much memory."""


class RequestError(Exception):
    """One request failed. The others go on."""

    def __init__(self, code: str, message: str) -> None:
        super().__init__(code, message)
        self.code = code
        self.message = message

    def __str__(self) -> str:
        return self.message


class OutgrownError(RequestError):
    """An answer needs more slots than the tree can ever give it. The engine runs it elsewhere, or says why not."""

    def __init__(self, needed: int) -> None:
        super().__init__("kv_memory", f"the request needs KV memory for {needed:,} tokens")
        self.needed = needed
