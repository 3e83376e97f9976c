"""How precise the values of the user's function are."""

from math import sqrt


class Rounding:
    """Precision is taken from the dtype until `measure.noise` has found the function noisier."""

    def __init__(self, eps: float) -> None:
        self.set_eps(eps)
        self._noise, self._noisy_value = 0.0, 0.0

    def set_eps(self, eps: float) -> None:
        self.eps: float = eps
        self._generous: float = eps ** (2 / 3)

    def note(self, noise: float, value: float) -> None:
        """Values near `value` were seen to scatter by `noise`."""
        self._noise, self._noisy_value = noise, abs(value)

    def error(self, value: float) -> float:
        """The likely error in `value`."""
        size, noise = abs(value), self._noise
        if size < self._noisy_value:  # as for a sum of squares
            noise *= sqrt((size + noise) / (self._noisy_value + noise))
        return max(self.eps * size, noise)

    def allowance(self, value: float) -> float:
        """A generous bound on that error: a change that is larger is real."""
        allowance = self._generous * abs(value)
        return max(allowance, 10 * self.error(value)) if self._noise else allowance
