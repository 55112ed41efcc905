"""The addresses of NumPy's own inner loops, for the CPU's fused loops to call."""

cimport numpy as cnp

cnp.import_array()


def inner_loop(cnp.ufunc ufunc not None, tuple dtypes not None):
    """The loop for these dtypes of arguments and result, and the extra argument that it takes."""
    cdef int index, place
    cdef cnp.dtype dtype
    for index in range(ufunc.ntypes if len(dtypes) == ufunc.nargs else 0):
        for place, dtype in enumerate(dtypes):
            if not cnp.PyArray_EquivTypenums(ufunc.types[index * ufunc.nargs + place], dtype.num):
                break
        else:
            if ufunc.functions[index] != NULL:
                return <size_t>ufunc.functions[index], <size_t>ufunc.data[index] if ufunc.data != NULL else 0
    raise TypeError(f"{ufunc.__name__}: NumPy has no loop for {', '.join(map(str, dtypes))}")
