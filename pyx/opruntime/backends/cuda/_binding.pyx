# cython: auto_pickle=False, boundscheck=False, wraparound=False
"""Connects a graph to the caller's arrays and stream. See Note [Loose and fixed addresses] in `replay.py`."""

cimport cython
from libc.stdint cimport intptr_t

from opruntime.backends._slots cimport DeviceAddress, point_at
from opruntime.backends.cuda._cupy_fields cimport fields_agree, fields_of
from opruntime.backends.cuda._staging cimport Copies, FixedBuffer, fetch

from numpy import ndarray

from opruntime.backends.cuda import driver
from opruntime.backends.cuda.replay import Replays
from opruntime.backends.cuda.stream import CudaStream

cdef enum:  # in place of an array's address
    ON_HOST = -1
    UNSEEN = -2


@cython.final
cdef class BoundArray(FixedBuffer):
    """An input or a result. Its slot points at the caller's array or, if that is staged, at this buffer."""

    cdef DeviceAddress slot
    cdef intptr_t own_address  # the array's
    cdef bint written, moves

    def __init__(self, DeviceAddress slot not None, bint written):
        self.slot, self.written, self.own_address = slot, written, UNSEEN


@cython.final
cdef class CudaBinding:
    cdef readonly object stream, capture
    cdef object gpu, index, timeline, replays
    cdef object callers_device  # during a run
    cdef object readable  # the type of array whose fields can be read
    cdef list inputs, results
    cdef list held  # during a run, the inputs that are not simply where they were before
    cdef Copies copies_in, copies_out
    cdef bint is_fixed

    def __init__(self, gpu, timeline, inputs, written, results):
        self.gpu, self.index, self.timeline, self.stream = gpu, gpu.index, timeline, CudaStream(gpu, timeline)
        self.replays = Replays(self.stream)
        self.capture, self.held = self.replays.capture, []
        self.copies_in, self.copies_out = Copies(self.stream, guarded=False), Copies(self.stream, guarded=True)
        self.inputs = [BoundArray(slot, is_written) for slot, is_written in zip(inputs, written, strict=True)]
        self.results = [BoundArray(slot, True) for slot in results]

    def enter(self, list arrays not None):
        if len(arrays) != len(self.inputs):
            raise TypeError(f"the graph takes {len(self.inputs)} arrays, not {len(arrays)}")
        self.raise_reported()
        self.callers_device = driver.use_device(self.index)
        try:
            self.stream.current = current = self.timeline.begin_run()
            if self.stream.status is not None:
                self.stream.status.lower_flag(current)
            self.is_fixed = self.replays.is_fixed = self.replays.wants_graphs
            self.bind_inputs(arrays)
        except BaseException:
            self.abandon()
            raise

    cdef int bind_inputs(self, list arrays) except -1:
        cdef BoundArray bound
        cdef intptr_t address
        cdef Py_ssize_t position
        cdef Copies copies = self.copies_in
        cdef list on_host = []
        for position in range(len(self.inputs)):
            bound, array = <BoundArray>self.inputs[position], arrays[position]
            if type(array) is self.readable:
                address = fields_of(array).data.ptr
            else:
                address = ON_HOST if isinstance(array, ndarray) else array.data.ptr
            if address == bound.own_address and address > 0 and not bound.moves:  # a model has many of these
                bound.slot.ptr = address
                continue
            self.held.append(bound)
            if address != bound.own_address:
                self.note_address(bound, array, address)
            if address == ON_HOST or (bound.moves and self.is_fixed):
                bound.array = array
                bound.measure()
                self.make_room(bound)
                if address != ON_HOST:
                    copies.add_elements(bound.address, address, bound)
                elif bound.size:
                    on_host.append(bound)
                address, array = bound.address, bound.memory
            point_at(bound.slot, address or <intptr_t>self.gpu.spare.data.ptr, array)
        return copies.add_from_host(on_host) if on_host else copies.launch()

    cdef int note_address(self, BoundArray bound, array, intptr_t address) except -1:
        # A kernel that met either of these would take the whole CUDA context down.
        if address > 0 and array.data.device_id != self.index:
            raise ValueError(
                f"an array on cuda:{array.data.device_id} was given to a graph on cuda:{self.index}; "
                "copy it there first"
            )
        if address > 0 and address % array.dtype.alignment:
            raise ValueError(f"a {array.dtype} array at {address:#x} is not aligned; pass a copy of it")
        if address > 0 and self.readable is None and fields_agree(array):
            self.readable = type(array)
        if bound.own_address != UNSEEN and not bound.moves:
            bound.moves = True
            self.replays.invalidate_graphs()
        bound.own_address = address

    cdef int make_room(self, BoundArray bound) except -1:
        if bound.reserve(self.gpu):
            self.replays.invalidate_graphs()

    def place_result(self, Py_ssize_t index, tuple shape):
        cdef BoundArray bound = <BoundArray>self.results[index]
        size = bound.slot.dtype.itemsize
        for length in shape:
            size *= length
        bound.array = driver.empty(shape, bound.slot.dtype, size)
        bound.size, bound.own_address = size, bound.array.data.ptr
        if self.is_fixed:
            self.make_room(bound)
            point_at(bound.slot, bound.address, bound.memory)
        else:
            point_at(bound.slot, bound.own_address, bound.array)

    def wait(self):
        driver.wait_for(self.stream.current)
        self.raise_reported()

    cdef int raise_reported(self) except -1:
        if self.stream.status is not None:
            self.stream.status.raise_reported()

    def leave(self):
        try:
            self.copy_out()
            return [(<BoundArray>bound).array for bound in self.results]
        finally:
            self.abandon()

    cdef int copy_out(self) except -1:
        cdef BoundArray bound
        cdef Copies copies = self.copies_out
        cdef list on_host = []
        for bound in self.results if self.is_fixed or self.stream.status is not None else ():
            if bound.array is not None:
                # After a fault, floats become NaN, lest they pass for an answer, and integers 0, which is a safe index.
                copies.add(bound.own_address, bound.slot.ptr, bound.size, 0 if bound.slot.dtype.kind in "biu" else 0xFF)
        for bound in self.held:
            if bound.array is not None and bound.written and bound.size:
                if bound.own_address == ON_HOST:
                    on_host.append(bound)
                else:
                    copies.add_elements(bound.own_address, bound.address, bound)
        copies.launch()
        if on_host:
            values = fetch(self.stream, on_host)
            self.raise_reported()
            for bound, value in zip(on_host, values):
                bound.array[...] = value

    def abandon(self):
        cdef BoundArray bound
        if self.callers_device is None:
            return
        callers_device, self.callers_device = self.callers_device, None
        self.copies_in.discard()
        self.copies_out.discard()
        for bound in self.held + self.results:  # nothing here may keep the caller's arrays alive
            bound.array = bound.slot.owner = None
        self.held.clear()
        try:
            self.timeline.end_run(self.stream.current)
        finally:
            if callers_device != self.index:
                driver.use_device(callers_device)
