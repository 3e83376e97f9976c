"""Runs a compiled function on several threads.

We borrow torch's own OpenMP team. Numba's would be a second team, whose idle threads spin against
torch's, and which is not safe under fork or from two threads. Without OpenMP, each call starts
bare threads. No Python code runs on either route, so no error or signal can get lost there.
"""

import ctypes
import os
from functools import cache
from typing import Any, NamedTuple

from inertial.engine import private
from inertial.engine.native import address_of, call, compile_function, python_api, scratch, words

_START, _NEW_LOCK, _ACQUIRE, _RELEASE, _FREE_LOCK = (
    python_api(f"PyThread_{name}")
    for name in ("start_new_thread", "allocate_lock", "acquire_lock", "release_lock", "free_lock")
)
_FAILED = 0xFFFFFFFF  # the low bits of the id of a thread that could not be started

_has_forked = False


class Team(NamedTuple):
    """The addresses of `launch(function, argument, threads, 0)`, and of `thread_number()` or 0."""

    launch: int
    thread_number: int
    least_work: int  # elements; fewer are not worth another thread


@cache
def team() -> Team:
    path = private.find("extension_file")
    library = ctypes.CDLL(path) if path and not _has_forked else None
    if library and hasattr(library, "GOMP_parallel"):
        return Team(
            address_of(library.GOMP_parallel), address_of(library.omp_get_thread_num), 12_000
        )
    return Team(_bare_launcher().address, 0, 100_000)


def _member(address: int) -> None:
    """A new thread's life: launch the remaining threads, work, and report back."""
    given = words(address)
    call(given[0], (given[1], given[2], given[3], 0))
    call(_RELEASE, (given[4],))


@cache
def _bare_launcher() -> Any:
    member, own_address = compile_function(_member), ctypes.c_int64()
    member_address, own_cell = member.address, ctypes.addressof(own_address)

    def launch(function: int, argument: int, threads: int, _: int) -> None:
        address, done = scratch(), call(_NEW_LOCK, (0,)) if threads > 1 else 0
        if done:
            given = words(address)
            given[0], given[1], given[2] = words(own_cell)[0], function, argument
            given[3], given[4] = threads - 1, done
            call(_ACQUIRE, (done, 1))
            if call(_START, (member_address, address)) & _FAILED == _FAILED:
                call(_RELEASE, (done,))  # the threads that there are do all the work
        call(function, (argument,))
        if done:
            call(_ACQUIRE, (done, 1))
            call(_RELEASE, (done,))
            call(_FREE_LOCK, (done,))

    launcher = compile_function(launch)
    own_address.value, launcher.needs = launcher.address, (member, own_address)
    return launcher


def _leave_openmp() -> None:
    """OpenMP's threads do not survive a fork."""
    global _has_forked
    _has_forked = True
    team.cache_clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_leave_openmp)
