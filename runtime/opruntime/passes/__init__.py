"""From a pure graph to kernel specifications: simplify, assign buffers, fuse."""
