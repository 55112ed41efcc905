# Only other Cython modules call it; see pyx/opruntime/_words.pxd.
