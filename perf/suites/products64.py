"""The sweep of `products` in float64."""

from functools import partial

from suites import products

measure = partial(products.measure, "float64", rounds=1)
