"""How a replay is refused or cut short."""


class Unreplayable(Exception):
    """The code cannot be replayed safely. The message is a sentence for the user."""


class Stop(BaseException):
    """Unwinds the replayed code. It is no `Exception`, so that ordinary handlers let it pass."""


class OutOfTime(Exception):
    """The time budget ran out before a replay could start."""
