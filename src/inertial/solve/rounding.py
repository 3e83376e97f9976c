"""How precise the values of the user's function are."""

from math import sqrt


class Rounding:
    """Precision is taken from the dtype until `measure.noise` has found the function noisier."""

    def __init__(self, eps: float) -> None:
        self.set_eps(eps)
        #: Noise as a share of the value, or else as an amount, with the value at which it was seen.
        self._share = self._noise = self._noisy_value = 0.0

    @property
    def is_noisy(self) -> bool:
        """Whether there is noise that may not fall in step with the value."""
        return self._noise > 0

    def set_eps(self, eps: float) -> None:
        self.eps: float = eps
        self._generous: float = eps ** (2 / 3)

    def note(self, noise: float, value: float) -> None:
        """Values near `value` were seen to scatter by `noise`."""
        is_relative = 0 < noise <= 1e3 * self.eps * abs(value)
        self._share, self._noise = (noise / abs(value), 0.0) if is_relative else (0.0, noise)
        self._noisy_value = abs(value)

    def error(self, value: float) -> float:
        """The likely error in `value`."""
        size, noise = abs(value), self._noise
        if size < self._noisy_value > 100 * noise:  # as for a sum of squares
            noise *= sqrt(size / self._noisy_value)
        return max(self.eps * size, self._share * size, noise)

    def allowance(self, value: float) -> float:
        """A generous bound on that error: a change that is larger is real."""
        allowance = self._generous * abs(value)
        return max(allowance, 10 * self.error(value)) if self._noise or self._share else allowance
