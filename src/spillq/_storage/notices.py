"""The warnings that a session keeps for its next poll."""

from spillq._clock import Throttle


class Notices:
    """Each is given once, however often its cause is met."""

    def __init__(self) -> None:
        self._throttle = Throttle()
        self._untold: list[str] = []

    def add(self, message: str) -> None:
        if self._throttle.allows(message):
            self._untold.append(message)

    def take(self) -> list[str]:
        untold, self._untold = self._untold, []
        return untold
