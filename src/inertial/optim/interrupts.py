"""Changes that Ctrl-C, or any other exception from a signal handler, must not leave half made."""

from collections.abc import Callable


def finish(action: Callable[[], object]) -> None:
    """Run `action`. If an exception cuts it short, run it again before passing that on.

    It must be safe to repeat, so work out every new value first, and only assign in it.
    """
    try:
        action()
    except BaseException:
        action()
        raise
