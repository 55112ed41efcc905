"""The addresses of NumPy's own inner loops and routines, for the CPU's kernels to call."""

cimport numpy as cnp

cnp.import_array()

# NumPy's own declarations for Cython hide these fields from version 2.5 on.
cdef extern from "numpy/ufuncobject.h":
    ctypedef struct PyUFuncObject:
        int nargs, ntypes
        const char* types
        cnp.PyUFuncGenericFunction* functions
        void** data


cdef extern from "numpy/arrayobject.h":
    ctypedef struct PyArray_ArrFuncs:
        void* argmax
        void* argmin
        void* sort[3]
        void* argsort[3]

    PyArray_ArrFuncs* PyDataType_GetArrFuncs(cnp.PyArray_Descr*)


def row_routines(cnp.dtype dtype not None):
    """What NumPy calls on each contiguous row of this dtype."""
    cdef PyArray_ArrFuncs* table = PyDataType_GetArrFuncs(<cnp.PyArray_Descr*>dtype)
    return {
        "argmax": <size_t>table.argmax,
        "argmin": <size_t>table.argmin,
        "sort": <size_t>table.sort[<int>cnp.NPY_QUICKSORT],
        "stable_sort": <size_t>table.sort[<int>cnp.NPY_MERGESORT],
        "unstable_argsort": <size_t>table.argsort[<int>cnp.NPY_QUICKSORT],
    }


def inner_loop(cnp.ufunc ufunc not None, tuple dtypes not None):
    """The loop for these dtypes of arguments and result, and the extra argument that it takes."""
    cdef PyUFuncObject* table = <PyUFuncObject*>ufunc
    cdef int index, place
    cdef cnp.dtype dtype
    for index in range(table.ntypes if len(dtypes) == table.nargs else 0):
        for place, dtype in enumerate(dtypes):
            if not cnp.PyArray_EquivTypenums(table.types[index * table.nargs + place], dtype.num):
                break
        else:
            if table.functions[index] != NULL:
                return <size_t>table.functions[index], <size_t>table.data[index] if table.data != NULL else 0
    raise TypeError(f"{ufunc.__name__}: NumPy has no loop for {', '.join(map(str, dtypes))}")
