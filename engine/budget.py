"""How many tokens a step may have, where memory can run out and come back."""

_LEAST_PATIENCE, _MOST_PATIENCE = 8, 512


class TokenBudget:
    """Falls to half of a step that ran out of memory, and doubles again after a number of steps that did not.

    That number doubles whenever growing fails, so a shortage that lasts wastes few steps.
    """

    def __init__(self, limit: int) -> None:
        self.tokens = self._limit = limit
        self._patience, self._good_steps = _LEAST_PATIENCE, 0
        self._has_grown = False

    def fail(self, tokens: int) -> None:
        if self._has_grown:
            self._patience = min(2 * self._patience, _MOST_PATIENCE)
        self.tokens, self._good_steps, self._has_grown = tokens // 2, 0, False

    def succeed(self) -> None:
        self._good_steps += 1
        if self._good_steps < self._patience:
            return
        if self.tokens == self._limit:
            self._patience, self._has_grown = _LEAST_PATIENCE, False
        else:
            self.tokens, self._good_steps, self._has_grown = min(2 * self.tokens, self._limit), 0, True
