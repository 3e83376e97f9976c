"""The "numba" backend: one compiled call sweeps all the tensors, on all of torch's threads."""

from array import array
from functools import cache
from typing import Any

import numpy as np
import torch

from inertial.engine.backends import table
from inertial.engine.backends.cpu.simd import compile_ops
from inertial.engine.backends.cpu.threads import team
from inertial.engine.backends.sweep import Job, Share, Sweep, Workspace
from inertial.engine.backends.table import COEFFICIENTS_AT, GRAD, OPTIONS_AT, SIZE, SUMS_AT, WEIGHT
from inertial.engine.native import call, compile_function, floats, take_ticket, words
from inertial.engine.params import Grads, States
from inertial.engine.tracing import Cut, Kernel

CHUNK = 8192  # elements that a thread takes at a time, whatever the number of threads

# A job's entry: its functions, its length and that of its chunks in `table.units`, and how many
# sums it adds to which address. Its row of the table follows, and then room for its coefficients.
_PREPARE, _UPDATE, _UNITS, _STRIDE, _SUM_COUNT, _SUMS, _ROW = range(7)
# A chunk: its entry, its start, the elements in the chunks before it, and then its own sums.
_ENTRY, _START, _WORK_BEFORE, _OWN_SUMS = range(4)
# The header of a call. A cache line for each thread follows, with its next chunk and its end.
_SLOTS, _ENTRIES, _GRADS, _WEIGHTS, _CHUNKS, _CHUNK_BYTES, _MOST_THREADS = range(7)
_LAUNCH, _THREAD_NUMBER, _LEAST_WORK, _THREADS, _TICKET = range(7, 12)
_LINE = 16


class NumbaSweep(Sweep):
    def __init__(self, workspace: Workspace) -> None:
        super().__init__(workspace)
        self._entries: dict[int, array[int]] = {}
        # For each slot, the address of its entry with a gradient, and then without.
        self._entry_addresses = np.zeros(2 * len(workspace.addresses.grads), np.int64)
        self._chunks = np.zeros((0, _OWN_SUMS), np.int64)
        self._chunk_count = 0
        self._share, self._no_share = array("d"), array("d")
        self._threads: object = None
        self._run = _driver()

    def add(self, jobs: list[Job]) -> None:
        sum_count = max(job.stage.sum_count for job in jobs)
        if jobs[0].stage.turn.cut is Cut.GLOBAL_SUM and not self._share:
            self._share, self._no_share = (array("d", [0.0] * sum_count) for _ in range(2))
        for job in jobs:
            entry = self._entry(job)
            place = 2 * job.task.slot + job.stage.idle
            self._entries[place], self._entry_addresses[place] = entry, entry.buffer_info()[0]
            self._chunk_count += -(-entry[_UNITS] // entry[_STRIDE])
        room, width = self._chunks.shape
        if self._chunk_count > room or _OWN_SUMS + sum_count > width:
            shape = max(self._chunk_count, 2 * room), max(width, _OWN_SUMS + sum_count)
            self._chunks, self._threads = np.empty(shape, np.int64), None

    def run(self, grads: Grads, states: States) -> Share:
        count = torch.get_num_threads()
        if (threads := count > 1 and (count, team())) != self._threads:
            self._write_header(count)
            self._threads = threads
        self._share[:] = self._no_share  # the driver clears it only if there is a job to do
        self._run(self._header_address)
        return self._share.tolist()

    def _entry(self, job: Job) -> "array[int]":
        stage, kernel = job.stage, job.stage.kernel
        row = table.make_row(job, self.workspace)
        units = table.units(kernel, row)
        stride = -(-units // -(-row[SIZE] // CHUNK)) if units != row[SIZE] else CHUNK
        own_sums = stage.turn.cut is Cut.TENSOR_SUM
        sums = row[SUMS_AT] + 8 * stage.slots.start if own_sums else self._share.buffer_info()[0]
        header = [*_functions(kernel), units, stride, stage.sum_count, sums]
        entry = array("q", header + row + [0] * kernel.coefficient_count)
        entry[_ROW + OPTIONS_AT] = job.task.options.address
        entry[_ROW + COEFFICIENTS_AT] = entry.buffer_info()[0] + 8 * (_ROW + len(row))
        return entry

    def _write_header(self, threads: int) -> None:
        arrays = self._entry_addresses, *self.workspace.addresses, self._chunks
        self._header = np.zeros((threads + 1, _LINE), np.int64)
        self._header[0, :_THREADS] = (
            len(self.workspace.addresses.grads),
            *(x.ctypes.data for x in arrays),
            8 * self._chunks.shape[1],
            threads,
            *(team() if threads > 1 else (0, 0, 1)),
        )
        self._header_address = self._header.ctypes.data


@cache
def _functions(kernel: Kernel) -> tuple[int, int]:
    columns = table.columns(kernel)
    prepare, update = (compile_ops(ops, columns).address for ops in (kernel.prepare, kernel.update))
    return prepare, update


def _work(address: int) -> None:
    """Do this thread's chunks, then help with the others'. Any number of threads will finish."""
    header = words(address)
    if header[_THREAD_NUMBER] and header[_THREADS] > 1:
        home = call(header[_THREAD_NUMBER], (0,)) & 0xFFFF
    else:
        home = take_ticket(address + 8 * _TICKET)
    for turn in range(header[_THREADS]):
        line = address + 8 * _LINE * (1 + (home + turn) % header[_THREADS])
        while True:
            at = take_ticket(line)
            if at >= words(line)[1]:
                break
            place = header[_CHUNKS] + header[_CHUNK_BYTES] * at
            chunk = words(place)
            entry, start, sums = words(chunk[_ENTRY]), chunk[_START], place + 8 * _OWN_SUMS
            for which in range(entry[_SUM_COUNT]):
                words(sums)[which] = 0
            stop = start + entry[_STRIDE]
            if stop > entry[_UNITS]:
                stop = entry[_UNITS]
            call(entry[_UPDATE], (chunk[_ENTRY] + 8 * _ROW, start, stop, sums))


@cache
def _driver() -> Any:
    worker = compile_function(_work)
    work_address = worker.address

    def run(address: int) -> None:
        header = words(address)
        chunks, chunk_bytes, count, work = header[_CHUNKS], header[_CHUNK_BYTES], 0, 0

        # Prepare each job that suits its gradient, and cut it into chunks. Only news is written,
        # so that the rest stays in the other threads' caches.
        for slot in range(header[_SLOTS]):
            grad = words(header[_GRADS])[slot]
            place = words(header[_ENTRIES])[2 * slot + (grad == 0)]
            if not place:
                continue
            entry = words(place)
            weight = words(header[_WEIGHTS])[slot]
            if entry[_ROW + GRAD] != grad or entry[_ROW + WEIGHT] != weight:
                entry[_ROW + GRAD], entry[_ROW + WEIGHT] = grad, weight
            call(entry[_PREPARE], (place + 8 * _ROW, 0, 0, 0))
            start = 0
            while start < entry[_UNITS]:
                chunk = words(chunks + chunk_bytes * count)
                before = work + start * (entry[_ROW + SIZE] // entry[_UNITS])
                if (
                    chunk[_ENTRY] != place
                    or chunk[_START] != start
                    or chunk[_WORK_BEFORE] != before
                ):
                    chunk[_ENTRY], chunk[_START], chunk[_WORK_BEFORE] = place, start, before
                start, count = start + entry[_STRIDE], count + 1
            work += entry[_ROW + SIZE]
            for at in range(entry[_SUM_COUNT]):
                words(entry[_SUMS])[at] = 0

        # A thread gets the same stretch at every step, and so finds it in its own cache.
        threads = header[_MOST_THREADS]
        if threads * header[_LEAST_WORK] > work:
            threads = work // header[_LEAST_WORK] + (work < header[_LEAST_WORK])
        header[_THREADS], at = threads, 0
        for thread in range(1, threads + 1):
            header[_LINE * thread] = at
            while (
                at < count
                and words(chunks + chunk_bytes * at)[_WORK_BEFORE] * threads < work * thread
            ):
                at += 1
            header[_LINE * thread + 1] = at
        if threads > 1:
            call(header[_LAUNCH], (work_address, address, threads, 0))
        else:
            call(work_address, (address,))

        # In the chunks' order, so that no sum depends on which thread did what.
        for at in range(count if chunk_bytes > 8 * _OWN_SUMS else 0):
            place = chunks + chunk_bytes * at
            entry = words(words(place)[_ENTRY])
            for which in range(entry[_SUM_COUNT]):
                floats(entry[_SUMS])[which] += floats(place)[_OWN_SUMS + which]

    driver = compile_function(run)
    launch = driver.ctypes
    launch.compiled = worker, driver
    return launch
