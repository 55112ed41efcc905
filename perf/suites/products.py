"""Matrix products in float32, of many shapes and in each layout, beside NumPy's BLAS and PyTorch's."""

import statistics
from collections.abc import Iterator

from harness import Figure
from real_sizes import lead, race


def measure(dtype: str = "float32", rounds: int = 2) -> Iterator[Figure]:
    rows = race(f"products_{dtype}", rounds)
    for row, seconds in rows.items():
        yield Figure(f"{row}, in {seconds['opruntime'] * 1e6:,.0f} µs: lead", lead(seconds), "x", at_least=0.95)
    yield Figure("the geometric mean of the leads", statistics.geometric_mean(map(lead, rows.values())), "x")
