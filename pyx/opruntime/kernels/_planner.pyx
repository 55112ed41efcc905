"""Lays buffers into one block so that two which are live at the same time never share a byte."""

cimport cython
from libc.stdint cimport INT64_MAX, int64_t, intptr_t

from opruntime.backends._slots cimport DeviceAddress, SizeTable

import numpy as np

cdef enum:
    ALIGNMENT = 64
    # Large buffers often have sizes that are powers of two. Staggered, they do not compete for cache sets.
    STAGGER_FROM = 16384
    STAGGER = 256
    # Placing first the largest, or those that die last, packs best, but takes quadratic time.
    MOST_PLACED_BY_PRIORITY = 4096

cdef int64_t LARGEST_BUFFER = 1 << 46


@cython.final
@cython.boundscheck(False)
@cython.wraparound(False)
cdef class MemoryPlanner:
    """For `buffers` of (slot, element count, first node, last node), in the order of their first nodes."""

    cdef list slots
    cdef SizeTable sizes
    cdef Py_ssize_t count
    cdef int64_t most_live  # bytes at any time, which no plan can go below
    cdef int64_t[::1] position, first, last, by_last, extent, offset, trial, starts, ends

    def __init__(self, list buffers, SizeTable sizes not None):
        self.sizes = sizes
        self.count = len(buffers)
        self.slots = [<DeviceAddress?>buffer[0] for buffer in buffers]
        table = np.zeros((9, self.count + 1), np.int64)
        self.position, self.first, self.last, self.by_last, self.extent = table[:5]
        self.offset, self.trial, self.starts, self.ends = table[5:]
        for index, (_, elements, first, last) in enumerate(buffers):
            self.position[index] = -1 if type(elements) is int else sizes.position(elements)
            self.first[index], self.last[index] = first, last
        table[3, :self.count] = table[2, :self.count].argsort(kind="stable")

    def lay_out(self):
        """Give each slot its size and offset for the current sizes, and return the bytes needed."""
        cdef Py_ssize_t index
        cdef DeviceAddress slot
        cdef int64_t total, tighter
        for index in range(self.count):
            slot = self.slots[index]
            if self.position[index] >= 0:
                slot.size = self.sizes.at(self.position[index]) * slot.dtype.itemsize
            if not 0 <= slot.size < LARGEST_BUFFER:
                raise MemoryError(f"cannot allocate {slot.size} bytes for an intermediate array")
            self.extent[index] = (slot.size + ALIGNMENT - 1) // ALIGNMENT * ALIGNMENT
            if slot.size >= STAGGER_FROM:
                self.extent[index] += STAGGER
        total = self.place_in_time_order()
        for attempt in range(2 if 2 < self.count <= MOST_PLACED_BY_PRIORITY else 0):
            if total == self.most_live:
                break
            tighter = self.place_by_priority(self.last if attempt else self.extent)
            if tighter < total:
                total, self.offset, self.trial = tighter, self.trial, self.offset
        for index in range(self.count):
            (<DeviceAddress>self.slots[index]).arena_offset = self.offset[index]
        return total

    def place(self, intptr_t base, object owner):
        cdef DeviceAddress slot
        for slot in self.slots:
            slot.ptr = base + slot.arena_offset if base else 0
            slot.owner = owner

    cdef int64_t place_in_time_order(self) noexcept:
        """Best fit among the holes `starts`..`ends`, which are sorted. The last hole has no end."""
        cdef Py_ssize_t holes = 1, freed = 0, index, hole, best
        cdef int64_t total = 0, live = 0
        self.starts[0], self.ends[0], self.most_live = 0, INT64_MAX, 0
        for index in range(self.count):
            while self.last[self.by_last[freed]] < self.first[index]:
                holes = self.release(self.by_last[freed], holes)
                live -= self.extent[self.by_last[freed]]
                freed += 1
            live += self.extent[index]
            self.most_live = max(self.most_live, live)
            best = holes - 1
            for hole in range(holes - 1):
                if self.extent[index] <= self.ends[hole] - self.starts[hole] < self.ends[best] - self.starts[best]:
                    best = hole
            self.offset[index] = self.starts[best]
            self.starts[best] += self.extent[index]
            total = max(total, self.starts[best])
            if self.starts[best] == self.ends[best]:
                holes = self.remove_hole(best, holes)
        return total

    cdef Py_ssize_t release(self, Py_ssize_t index, Py_ssize_t holes) noexcept:
        cdef int64_t start = self.offset[index], end = start + self.extent[index]
        cdef Py_ssize_t hole = 0, later
        if start == end:
            return holes
        while self.starts[hole] < end:
            hole += 1
        if self.starts[hole] == end:
            self.starts[hole] = start
        else:
            for later in range(holes, hole, -1):
                self.starts[later], self.ends[later] = self.starts[later - 1], self.ends[later - 1]
            self.starts[hole], self.ends[hole] = start, end
            holes += 1
        if hole and self.ends[hole - 1] == start:
            self.ends[hole - 1] = self.ends[hole]
            return self.remove_hole(hole, holes)
        return holes

    cdef Py_ssize_t remove_hole(self, Py_ssize_t hole, Py_ssize_t holes) noexcept:
        cdef Py_ssize_t later
        for later in range(hole, holes - 1):
            self.starts[later], self.ends[later] = self.starts[later + 1], self.ends[later + 1]
        return holes - 1

    cdef void sort_by(self, int64_t[::1] priority, int64_t[::1] order) noexcept:
        cdef Py_ssize_t index, scan
        for index in range(self.count):
            scan = index
            while scan and priority[order[scan - 1]] < priority[index]:
                order[scan] = order[scan - 1]
                scan -= 1
            order[scan] = index

    cdef int64_t place_by_priority(self, int64_t[::1] priority) noexcept:
        """Each goes, in `trial`, to the lowest gap among those placed that are live with it."""
        cdef int64_t[::1] order = self.ends, placed = self.starts  # `placed` is sorted by offset
        cdef Py_ssize_t nth, scan, index, other
        cdef int64_t offset, total = 0
        self.sort_by(priority, order)
        for nth in range(self.count):
            index = order[nth]
            offset = 0
            for scan in range(nth):
                other = placed[scan]
                if self.trial[other] >= offset + self.extent[index]:
                    break
                if self.first[other] <= self.last[index] and self.first[index] <= self.last[other]:
                    offset = max(offset, self.trial[other] + self.extent[other])
            self.trial[index] = offset
            total = max(total, offset + self.extent[index])
            scan = nth
            while scan and self.trial[placed[scan - 1]] > offset:
                placed[scan] = placed[scan - 1]
                scan -= 1
            placed[scan] = index
        return total
