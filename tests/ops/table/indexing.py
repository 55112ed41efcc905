"""`x[key]` and `x[key] = value`."""

import numpy as np

from ops.rows import EVERY_DTYPE, FLOATS, Array, M, N, Row, indices, mask

X, CUBE, LINE = Array(N, M), Array(N, 3, M), Array(N)
ROWS_OF_X, COLUMNS_OF_X = indices(N, 5), indices(M, 5)
S = np.s_


def reading(key, *arguments, **options):
    """A row for `x[key]`. A callable key is given the arguments after `x`."""
    return Row(lambda x, *rest: x[key(*rest) if callable(key) else key], *arguments, grad=True, name="get", **options)


def writing(key, x, value, *arguments, **options):
    def assign(x, value, *rest):
        x[key(*rest) if callable(key) else key] = value
        return x

    return Row(assign, x, value, *arguments, grad=True, **options)


def shift_in_place(x):
    x[1:] = x[:-1]
    x[::-1] += x
    return x


def update_rows(table, i, g):
    table[i[0]] -= g
    row = table[i[1]]
    row *= 2
    table[i[2]][0] = 5
    table[:, i[0] % 1][:1] += 1
    table[i[1], 0] += 1
    return row + 0


def update_repeated(x, i):
    x[i] += 1
    x[np.arange(x.shape[0]), 0] -= 1
    return x


def update_selected(x, y):
    x[x > 0] *= 3
    x[y < 0] += y[y < 0] * x[y < 0] - 1
    return x


def update_selected_rows(x, y, chosen):
    x[chosen] += (x[chosen] - y[chosen, None]) * x[0]
    x[chosen] = x[chosen] * y[chosen][:, None]
    return x


def rearrange_selected(x, chosen):
    x[chosen] = x[chosen][::-1] + x[chosen].sum()
    return x


def root_of_positives(x, scale):
    x[x > 0] = np.sqrt(x[x > 0]) * scale
    return x


def log_at(log, step, value):
    log[step % log.shape[0]] = value[0]
    log[step - 3] += 1
    return log[step - 2]


def assign_one_selected(x, row, element):
    row[:] = x[np.arange(len(x)) == x[:, 0].argmax()]
    element[...] = x[0][np.arange(x.shape[1]) == x[0].argmax()]
    return row, element


ROWS = [
    reading(1, X, dtypes=EVERY_DTYPE),
    reading((-1, 2), X),
    reading((0, ...), LINE),
    reading((), Array()),
    Row(lambda x: (x[...], x[None], x.sum()[()], x.sum()[...], x.sum()[None]), Array()),
    reading(S[1:-1, ::2], X),
    reading(S[::-1, None, -3:], X),
    reading(S[4:0:-2, ..., 1], CUBE),
    reading(S[-100:100, np.int64(1) : 100 : 3], X),
    reading(S[100:-100:-1, 3:1], X),
    Row(lambda x, k: (x[k], x[:k], x[-k:], x[k : k + 2, -k], x[::k], x[: x.shape[0] // 2]), X, 2, grad=True),
    Row(lambda x, i: x[i[0] : i[1]] * 2, X, indices(N, 2), specialises=True, layout=False),
    Row(lambda x: [row * 2 for row in x], X, specialises=True, grad=True),
    reading(lambda i: i, X, indices(N, 2, 3), dtypes=EVERY_DTYPE),
    reading(lambda i: i, LINE, indices(N, 7, negative=False, dtype="uint8")),
    reading(lambda i: i, X, indices(N, dtype="int32")),
    reading(lambda i: S[:, i], CUBE, indices(3, 5)),
    reading(lambda i, j: (i, j), X, ROWS_OF_X, COLUMNS_OF_X),
    reading(lambda i, j: (i[:, None], slice(1, None), j), CUBE, ROWS_OF_X, COLUMNS_OF_X),
    reading(lambda j: S[0, :, j], CUBE, COLUMNS_OF_X),
    reading(lambda j: S[None, :, 1, j], CUBE, COLUMNS_OF_X),
    reading(lambda j: S[:, 1, ..., j], CUBE, COLUMNS_OF_X),
    reading(([0, -1, 0], [[0], [-1]]), X),
    reading([], X),
    reading(range(1, 4), X),
    Row(lambda x, j: x[range(len(x)), j], X, indices(M, N), specialises=True, grad=True),
    Row(lambda x, j: x[np.arange(x.shape[0]), j], X, indices(M, N), grad=True),
    Row(lambda x, i: (x[i[0], 0], x[[i[0], 0]], x[i[1]] + 0, x[:, i[0] * 0] + 0), X, ROWS_OF_X, grad=True),
    reading(lambda chosen: chosen, X, mask(N, M), dtypes=EVERY_DTYPE),
    reading(lambda chosen: chosen, CUBE, mask(N)),
    reading(lambda chosen: S[:, chosen], CUBE, mask(3, M)),
    reading(lambda chosen: S[chosen, :, 0], CUBE, mask(N)),
    reading(lambda chosen: S[chosen, [0]], CUBE, mask(N)),
    reading(S[:, [True, False, True]], CUBE),
    Row(lambda x: (x[True], x[False], x[..., x.sum() > 0]), LINE, zero_d=True),
    Row(lambda x: (x[x > 0][1:] - x[x > 0][:-1], x[x > 0][:2], x[x > 0][-2::-2]), LINE, grad=True, layout=False),
    writing(1, X, 7, dtypes=EVERY_DTYPE),
    writing((-1, 0), X, Array()),
    writing(..., Array(), 2.5),
    writing(S[1:, ::-2], X, Array(1, 1, 1, dtype="float64")),
    writing(S[:, 0], Array(N, 2), LINE),
    writing(S[0, :], Array(N, 2), [1, 2.5]),
    writing(lambda i: i, X, Array(5, M), ROWS_OF_X, dtypes=EVERY_DTYPE),
    writing(lambda j: S[:, j], X, Array(N, 1), COLUMNS_OF_X),
    writing(lambda j: S[0, :, j], CUBE, Array(5, 3), COLUMNS_OF_X),
    writing(lambda i, j: (i, j), X, 0, ROWS_OF_X, COLUMNS_OF_X),
    writing(lambda chosen: chosen, X, 0, mask(N, M), dtypes=EVERY_DTYPE),
    writing(lambda chosen: chosen, X, Array(M), mask(N)),
    writing(lambda chosen: S[:, chosen], X, Array(N, 1), mask(M)),
    writing(S[:, [True, False, True]], CUBE, Array(2, M)),
    writing(lambda chosen: chosen, Array(), 1, mask()),
    Row(shift_in_place, X, grad=True),
    Row(update_rows, X, indices(N, 3), Array(M), grad=True),
    Row(update_repeated, X, indices(N, 9), grad=True),
    Row(update_selected, X, X, grad=True),
    Row(update_selected_rows, X, LINE, mask(N), grad=True),
    Row(rearrange_selected, LINE, mask(N), grad=True),
    Row(root_of_positives, X, Array(), dtypes=FLOATS, grad=True),
    Row(log_at, LINE, 7, Array(2), grad=True),
    reading(6, X, raises=IndexError),
    reading((0, 0, 0), X, raises=IndexError),
    reading((..., ...), X, raises=IndexError),
    reading(1.0, X, raises=IndexError),
    reading("a", X, raises=IndexError),
    reading(S[::0], X, raises=ValueError),
    reading(S[:1.5], X, raises=TypeError),
    reading([0, -7], X, raises=IndexError),
    reading(([0, 1], [0, 1, 2]), X, raises=IndexError),
    reading(lambda i: i, X, np.array([0, 6]), raises=IndexError),
    reading(lambda i: i, Array(0, 3), np.array([0]), raises=IndexError),
    reading(lambda i: i, X, Array(2), raises=IndexError),
    reading(lambda chosen: chosen, X, mask(5), raises=IndexError),
    writing(0, X, Array(3), raises=ValueError),
    writing(0, X, 300, dtypes=["uint8"], raises=OverflowError),
    writing(0, X, float("nan"), dtypes=["int32"], raises=ValueError),
    writing(0, X, 1j, raises=TypeError),
    writing(lambda i: i, X, 0, np.array([0, -7]), raises=IndexError),
    writing(lambda chosen: chosen, LINE, Array(7), mask(N), raises=ValueError),
    writing(lambda chosen: chosen, X, Array(2, 2), mask(N, M), raises=TypeError),
    Row(lambda x, i: (x[i[0]], x[:, 1, ::-1][i[1]][1:], x[i[2]][i[0] % 3]), CUBE, ROWS_OF_X, grad=True, name="rows"),
    Row(assign_one_selected, X, Array(M), Array(), grad=True),
    Row(lambda x: x.__delitem__(0), X, raises=ValueError),
]
