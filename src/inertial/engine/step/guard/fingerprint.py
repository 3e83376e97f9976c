"""One compiled call that compares all that a step is about to use with what was planned for.

Asking torch from Python takes longer than a small model's whole update, above all with the cold
caches of a real training loop. This asks through Python's C interface and DLPack's, which torch
publishes for the purpose. It reads none of torch's own structures.

The identity, class, layout and address of a parameter's tensors are mixed into a 64-bit
fingerprint. A change to any one word changes it for certain. Changes to several cancel with a
chance of about 2⁻⁶⁴.
"""

import ctypes
from functools import cache
from typing import Any

import torch

from inertial.engine import native, private
from inertial.engine.native import call, compile_function, helper, python_api, scratch, words
from inertial.engine.params import DTensor

# What a check can find, as bits.
CHANGED = 1  # the plan no longer holds
MOVED = 2  # a weight has a new address, or a gradient lies where a weight or its state was
ARRIVED = 4  # a parameter has its first gradient
PRESENCE = 8  # other parameters have gradients than in the last step

# A slot's flags.
TRAINS = 1  # it has a task that takes a gradient
IDLES = 2  # its task runs even without one
REPEATED = 4  # its parameter has an earlier slot too
FRESH = 8  # its fingerprints are to be taken, not compared
OPAQUE = 16  # its gradient has no plain memory

# A slot's row. NAMES is the address of a tuple of the state's keys that matter.
PARAM, FLAGS, NAMES, GRAD_BYTES, GRAD_PRINT, STATE_PRINT, ROW = range(7)
# The header of a call: the findings so far, the slots to check, `WrittenMemory`, the
# addresses of the tables, and two constants.
FOUND, SLOT_COUNT, SLOTS, SPAN_COUNT, SPAN_STARTS, SPAN_STOPS = range(6)
ROWS, GRAD_ADDRESSES, WEIGHT_ADDRESSES, _DESCRIBE, _SHARD_OF = range(6, 11)

_DATA, _DEVICE, _RANK_AND_DTYPE, _SHAPE, _STRIDES, _BYTE_OFFSET = range(6)  # DLTensor's words
_LIST_ITEM, _APPEND, _TUPLE_ITEM, _TUPLE_SIZE, _LOOK_UP, _NEXT_ITEM, _IS_SUBTYPE, _TYPE_OF = map(
    python_api,
    (
        *("PyList_GetItem", "PyList_Append", "PyTuple_GetItem", "PyTuple_Size"),
        *("PyDict_GetItemWithError", "PyDict_Next", "PyType_IsSubtype", "PyObject_Type"),
    ),
)
_CALL, _AS_INTEGER, _RELEASE, _HAS_FAILED, _CLEAR_ERROR = map(
    python_api,
    ("PyObject_CallOneArg", "PyLong_AsLongLong", "Py_DecRef", "PyErr_Occurred", "PyErr_Clear"),
)
_METHODS = (
    *(torch.Tensor.untyped_storage, torch.UntypedStorage.nbytes),
    *(torch.Tensor.storage_offset, torch.Tensor.is_neg),
    getattr(torch.Tensor.is_sparse, "__get__"),  # noqa: B009  (typed as the bool that it gives)
)
_STORAGE_OF, _NBYTES, _OFFSET, _IS_NEG, _IS_SPARSE = map(id, _METHODS)
_NONE, _TENSOR, _DTENSOR = map(id, (None, torch.Tensor, DTensor))
_LOW_BITS = 0xFFFFFFFF  # of a C function's `int`


def _describe_function() -> int:
    """`dltensor_from_py_object_no_sync`, the sixth word of DLPack 1's exchange table, or 0."""
    if (capsule := private.find("dlpack_table")) is None:
        return 0
    signature = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    table = signature(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, b"dlpack_exchange_api")
    is_version_1 = ctypes.c_uint32.from_address(table).value == 1
    return ctypes.c_int64.from_address(table + 5 * 8).value if is_version_1 else 0


@helper
def _mix(fingerprint: int, word: int) -> int:
    mixed = (fingerprint ^ word) * 0x2545F4914F6CDD1D
    return mixed ^ (mixed >> 32 & _LOW_BITS)


@helper
def _ask(method: int, owner: int) -> int:
    """`int(method(owner))`. That may run Python code, and so a signal's handler, so an error stays
    set for our caller to raise."""
    result = 0 if call(_HAS_FAILED, (0,)) else call(_CALL, (method, owner))
    number = call(_AS_INTEGER, (result,)) if result else -1
    call(_RELEASE, (result,))
    return int(number)


@helper
def _describe(header_address: int, thing: int, flags: int, pins: int, answer: int) -> int:
    """Mix an object's class, and its layout if it is a tensor, into the first word of `answer`.

    Returns its address: 1 if it has no memory, and -1 if DLPack cannot describe it. The second word
    gets the bytes in an element. If `pins` is given, the tensor is added to it and its id mixed in.
    """
    header, kind, place = words(header_address), call(_TYPE_OF, (thing,)), scratch()
    call(_RELEASE, (kind,))
    mixed, address = _mix(words(answer)[0], kind), -1
    if kind == _TENSOR or call(_IS_SUBTYPE, (kind, _TENSOR)) & 1:
        if pins:
            call(_APPEND, (pins, thing))
            if kind != _TENSOR and call(_IS_SUBTYPE, (kind, _DTENSOR)) & 1:
                mixed, thing = _mix(mixed, thing), call(_CALL, (header[_SHARD_OF], thing))
                call(_RELEASE, (thing,))
            mixed = _mix(mixed, thing)
        # DLPack takes most of a millisecond to refuse a sparse tensor.
        if flags & OPAQUE and _ask(_IS_SPARSE, thing):
            pass
        elif call(header[_DESCRIBE], (thing, place)) & _LOW_BITS:
            call(_CLEAR_ERROR, (0,))
        else:
            view = words(place)
            mixed = _mix(mixed, _mix(_mix(0, view[_DEVICE]), view[_RANK_AND_DTYPE]))
            for dim in range(view[_RANK_AND_DTYPE] & _LOW_BITS):
                mixed = _mix(
                    mixed, _mix(_mix(0, words(view[_SHAPE])[dim]), words(view[_STRIDES])[dim])
                )
            address = view[_DATA] + view[_BYTE_OFFSET] if view[_DATA] else 1
            words(answer)[1] = view[_RANK_AND_DTYPE] >> 43 & 0x1F  # bits / 8
    words(answer)[0] = mixed
    return address


@helper
def _examine(header_address: int, grad: int, address: int, size: int, itemsize: int) -> int:
    """The finding for a gradient at a new address.

    It is CHANGED unless the gradient `is_ordinary` and `fits_storage`, and MOVED if it overlaps
    memory that the step writes.
    """
    if address <= 1:
        return CHANGED
    storage = call(_CALL, (_STORAGE_OF, grad))
    room = _ask(_NBYTES, storage)
    call(_RELEASE, (storage,))
    if _ask(_OFFSET, grad) * itemsize + size > room or _ask(_IS_NEG, grad):
        return CHANGED  # as after any error, since the last answer is then -1
    header = words(header_address)
    low, high = 0, header[SPAN_COUNT]
    while low < high:  # how many written spans begin before its end
        middle = (low + high) >> 1
        if words(header[SPAN_STARTS])[middle] < address + size:
            low = middle + 1
        else:
            high = middle
    return MOVED if low and words(header[SPAN_STOPS])[low - 1] > address else 0


def _check(address: int, params: int, grads: int, states: int, pins: int) -> None:
    """Compare each slot's tensors with its row, add the findings to the header at `address`, and
    write down where its gradient and weight are. The other arguments are Python objects' ids."""
    header, answer, cursor = words(address), scratch(), scratch()
    grad_addresses = words(header[GRAD_ADDRESSES])
    weight_addresses = words(header[WEIGHT_ADDRESSES])
    words(cursor)[0] = 0
    for visit in range(header[SLOT_COUNT]):
        slot = words(header[SLOTS])[visit]
        row = words(header[ROWS] + 8 * ROW * slot)
        param, grad = call(_LIST_ITEM, (params, slot)), call(_LIST_ITEM, (grads, slot))
        flags = row[FLAGS]
        if param != row[PARAM]:
            header[FOUND] |= CHANGED

        # The gradient may come, go and move, but must keep its layout.
        has_grad = grad != _NONE and not flags & REPEATED
        if has_grad != (grad_addresses[slot] != 0):
            header[FOUND] |= PRESENCE
        if not has_grad:
            grad_addresses[slot] = 0
        elif not flags & TRAINS:
            grad_addresses[slot] = 1  # there is one; the new task will say where
            header[FOUND] |= ARRIVED
        else:
            words(answer)[0] = 0
            found = _describe(address, grad, flags, 0, answer)
            if flags & FRESH:
                row[GRAD_PRINT] = words(answer)[0]
            elif row[GRAD_PRINT] != words(answer)[0]:
                header[FOUND] |= CHANGED
            elif found != grad_addresses[slot] and row[GRAD_BYTES]:
                header[FOUND] |= _examine(address, grad, found, row[GRAD_BYTES], words(answer)[1])
            grad_addresses[slot] = found
        if not (flags & IDLES or (has_grad and flags & TRAINS)):
            continue  # this step leaves it alone
        if header[FOUND] & CHANGED:
            return

        # Find its state. Hashing a tensor is slow, and states are usually in the parameters' order,
        # so try the dict's next item first. `cursor` holds the place in it, a key and its value.
        position = words(cursor)[0]
        has_next = call(_NEXT_ITEM, (states, cursor, cursor + 8, cursor + 16)) & 1
        if has_next and words(cursor)[1] == param:
            state = words(cursor)[2]
        else:
            state, words(cursor)[0] = call(_LOOK_UP, (states, param)), position
            if call(_HAS_FAILED, (0,)):
                header[FOUND] |= CHANGED
                return

        # One fingerprint covers the state with its addresses, and the weight without: it may move.
        words(answer)[0] = 0
        if state and flags & OPAQUE:  # Python code may run before we are done with it
            call(_APPEND, (pins, state))
        for at in range(call(_TUPLE_SIZE, (row[NAMES],)) * (state != 0)):
            value = call(_LOOK_UP, (state, call(_TUPLE_ITEM, (row[NAMES], at))))
            if value:
                found = _describe(address, value, flags, pins, answer)
                words(answer)[0] = _mix(words(answer)[0], _mix(_mix(at, value), found))
        found = _describe(address, param, flags, pins, answer)
        if flags & FRESH:
            row[STATE_PRINT], row[FLAGS] = words(answer)[0], flags & ~FRESH
        elif row[STATE_PRINT] != words(answer)[0] or (flags & OPAQUE and call(_HAS_FAILED, (0,))):
            header[FOUND] |= CHANGED
            return
        elif found != weight_addresses[slot]:
            header[FOUND] |= MOVED
        weight_addresses[slot] = found


@cache
def compiled_check() -> Any:
    """`check(header_address, params, grads, states, pins)`, or None where it cannot be had.

    Its `constants` end the header.
    """
    shard = private.find("shard")
    if not (native.CAN_COMPILE and (describe := _describe_function())):
        return None
    compiled = compile_function(_check, _mix, _ask, _describe, _examine)
    # PYFUNCTYPE keeps the interpreter lock, which these calls need, and raises what they leave set.
    signature = ctypes.PYFUNCTYPE(None, ctypes.c_int64, *[ctypes.py_object] * 4)
    function: Any = signature(compiled.address)
    function.needs = compiled, shard and shard.__get__
    function.constants = describe, id(function.needs[1])
    return function
