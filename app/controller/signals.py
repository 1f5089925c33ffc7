"""A minimal observer list, so that the controller can notify views without importing Qt."""

from collections.abc import Callable


class Signal[*Arguments]:
    """Calls its listeners synchronously, in the order of connection."""

    def __init__(self) -> None:
        self._listeners: list[Callable[[*Arguments], object]] = []

    def connect(self, listener: Callable[[*Arguments], object]) -> None:
        self._listeners.append(listener)

    def emit(self, *arguments: *Arguments) -> None:
        for listener in self._listeners:
            listener(*arguments)
