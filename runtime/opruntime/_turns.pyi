# Only other Cython modules call it; see pyx/opruntime/_turns.pxd.
