# Only other Cython modules call it; see its .pxd.
