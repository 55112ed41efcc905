from opruntime.ir._refs cimport Buffer, Ref
from opruntime.passes._statements cimport Statement
from opruntime.passes._usage cimport Usages


cdef class Member:
    cdef Statement statement
    cdef list refs  # the write, then the reads
    cdef bint per_row, stored

    cdef bint is_row_access(self, Py_ssize_t index) except -1


cdef class Access:
    cdef Member member
    cdef Py_ssize_t index  # in its `refs`

    cdef Ref ref(self)


cdef class Group:
    cdef Statement root
    cdef Py_ssize_t position
    cdef Py_ssize_t number  # how many groups run after it
    cdef tuple shape
    cdef object row_rank
    cdef list members
    cdef dict accesses  # its stores and loads of each buffer
    cdef dict stores  # the same, without the loads
    cdef Py_ssize_t operand_count, reductions
    cdef set streams  # the arrays that it is sure to walk, with their offsets
    cdef set tables  # what it gathers from
    cdef list changed  # the members as they were before the last `fit`

    cdef bint admit(self, Statement statement, Usages usages) except -1
    cdef int note_streams(self, Usages usages, Py_ssize_t family) except -1
    cdef bint agrees(self, Member member) except -1
    cdef int add(self, Member member, Usages usages, bint keep) except -1
    cdef Member fit(self, Statement statement)
    cdef list axes_for(self, Statement statement, tuple outer)
    cdef int extend(self, tuple inner) except -1
    cdef int split(self, list parts) except -1


cdef Group new_group(Statement root, Py_ssize_t position, Py_ssize_t number, Usages usages, bint keeps_all)
