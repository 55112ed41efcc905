"""Corners of Python's own rules, in which a jitted step has to do just what the plain one does."""

import pytest

from support.twin_runs import compare

# Each has what `python_world.py` defines. `change(call)`, if it has one, runs before each call.
CASES = """
# extend takes each item before the generator makes the next
def step(x):
    unique, more = [], [0]
    unique.extend(k for k in (1, 1, 2) if k not in unique)
    more += (more[-1] + 1 for _ in range(3))
    return unique, more

# update takes each item before the generator makes the next
def step(x):
    table, group = {}, set()
    table.update((k, len(table)) for k in "abc")
    group.update(len(group) for _ in range(3))
    return table, group

# extend keeps what it took before an error
def step(x):
    found = []
    try:
        found.extend(checked(k) for k in range(5))
    except ValueError:
        return found

# a set's test stops at the first answer
def step(x):
    return {1}.isdisjoint(walk([0, 5, 6], history))

# max gives the list itself
def step(x):
    a, b = [1], [2]
    max(a, b).append(3)
    return a, b

# max gives the array itself
def step(x):
    a, b = np.zeros(1), np.ones(1)
    max(a, b)[0] += x[0]
    return a, b

# max asks for each key before the next item
def step(x):
    return max(walk([1, 2], history), key=lambda k: history.append(-k) or k)

# a sample holds the lists themselves
pool = [[1], [2]]
def step(x):
    dice.sample(pool, 1)[0].append(3)

# a sample holds the arrays themselves
def step(x):
    pool = [np.zeros(2), np.ones(2)]
    dice.choices(pool)[0][0] += x[0]
    return pool

# a deep copy keeps what is shared
a, b, c, d = [1], [2], np.ones(2), np.ones(2)
def change(call):
    global b, d
    if call == 3:
        b = [1]
    if call == 5:
        b = a
    if call == 7:
        b, d = [1], c
def step(x):
    return copy.deepcopy([a, b, c, d])

# a method that declines is called once
class Shy:
    def __eq__(self, other):
        history.append("eq")
        return NotImplemented
    def __add__(self, other):
        print("add")
        return NotImplemented
def step(x):
    history.append((Shy() == 1, Shy() != Shy()))
    return Shy() + 1

# an array takes over from a method that declines
class Shy:
    def __add__(self, other):
        history.append("add")
        return NotImplemented
    def __radd__(self, other):
        return 5
def step(x):
    return Shy() + x

# a list's own in-place operator comes before a subclass's plain one
class Items(list):
    def __add__(self, other):
        return "sum"
def step(x):
    items = Items()
    items += [1]
    return items

# not-equal is the built-in base's
class Loose(dict):
    def __eq__(self, other):
        return True
class Same:
    def __eq__(self, other):
        return True
class Other:
    def __ne__(self, other):
        return "other"
def step(x):
    return Loose(a=1) != Loose(a=2), x != Same(), Same() != Other()

# a special method that is no function gets no self
class Count:
    def __call__(self, *arguments):
        return len(arguments)
class Odd:
    __call__ = __getitem__ = __getattr__ = __add__ = __len__ = __setattr__ = Count()
def step(x):
    odd = Odd()
    return odd(), odd[1], odd.missing, odd + 1, len(odd)

# what a special method returns is checked
class Wrong:
    def __bool__(self): return np.True_
    def __len__(self): return -1
    def __str__(self): return 1
    def __repr__(self): return 1
    def __format__(self, spec): return 1
    def __int__(self): return 1.5
    def __float__(self): return 1
    def __hash__(self): return 2**70
class Sized:
    def __len__(self): return np.int64(2)
def step(x):
    for function in (bool, len, str, repr, format, int, float, hash):
        try:
            history.append(function(Wrong()))
        except (TypeError, ValueError) as error:
            history.append(type(error))
    return len(Sized())

# tracing asks an object nothing of its own accord
class Watched:
    __call__ = print
    def __getattribute__(self, name):
        history.append(name)
        return object.__getattribute__(self, name)
def step(x):
    watched, unused = Watched(), Watched()
    watched()
    watched()
    return x + 1

# sum refuses strings
def step(x):
    return sum(["a", "b"], "")

# sum adds floats as Python does
def step(x):
    return sum([0.1, 0.2, 0.3, True, 1e16, 1.0, -1e16]), sum([float(x[0]) + 1e16, 1.0, 1, -10**16])

# an exception has its cause and its context
def step(x):
    try:
        try:
            config["z"]
        except KeyError as error:
            raise ValueError from error
    except ValueError as error:
        return error.__cause__ is None, error.__context__ is None

# an exception has Python's own words
def step(x):
    try:
        Node.missing
    except AttributeError as error:
        return error.args, error.name

# a generator's end has its value
def step(x):
    def ending():
        return 3
        yield
    try:
        next(ending())
    except StopIteration as end:
        return end.value

# a generator has a generator's attributes
def step(x):
    items = (k for k in range(3))
    return hasattr(items, "send"), hasattr(items, "frame"), getattr(items, "__name__", None)

# a dict may not grow in a loop over it
def step(x):
    table = {"a": 1, "b": 2}
    for key in table:
        table[key + "c"] = 1
        print(key)

# a dict from outside may not shrink in a loop over it
def step(x):
    config.update(a=1, b=2, c=3)
    print()
    for key in config:
        del config[key]
        print(key)

# a deque may not change in a loop over it
def step(x):
    items = deque([1, 2])
    for k in items:
        items.rotate()
    return items

# a list that shrinks and grows under its iterator
def step(x):
    items = [1, 2, 3]
    source = iter(items)
    next(source), next(source), items.clear(), print(), items.extend([4, 5, 6])
    return list(source)

# unpacking takes one item too many and no more
def step(x):
    a, b = itertools.count()

# unpacking has Python's own words
def step(x):
    a, b = [1, 2, 3]

# a partial keeps its attributes
def step(x):
    return functools.update_wrapper(functools.partial(checked, 1), checked).__name__, named()
def named():
    function = functools.partial(checked, 1)
    function.note = 3
    return function

# a namespace comes back with its dict
def step(x):
    made = SimpleNamespace(a=1)
    return vars(made), made

# a module of a class of its own is read on each call
class Settings(ModuleType):
    pass
options = Settings("options")
def change(call):
    options.rate = call
def step(x):
    return x * options.rate

# super finds a method that a class in between has gained
class Leaf(Node):
    def bump(self):
        return super().bump()
def change(call):
    if call == 4:
        Node.bump = lambda self: -1
def step(x):
    return Leaf(1).bump()

# a set refuses a list at once
def step(x):
    try:
        seen.add([1])
    except TypeError:
        x += 1
    history.append(1)

# a list's index is an integer
def step(x):
    try:
        list((1,))[7.0]
    except IndexError:
        return 1

# a NumPy integer repeats a list
def step(x):
    n = x.argmax()
    return n * [1, 2], [1, 2] * n, n * (1,), n * "ab"

# a long list of numbers is converted as NumPy does it
big, mixed = [300] * 9, [2**53 + 1] * 9 + [0.5]
def step(x):
    history.append(np.array(mixed, dtype=np.int64))
    return np.array(big, dtype=np.uint8)

# a scalar type leaves an array of its own dtype as it is
def step(x):
    np.float64(x)[0] += 1

# an error closes the generator of the loop that it leaves
def step(x):
    for _ in itertools.accumulate(guarded([1, 2], history)):
        try:
            ordered.move_to_end("b")
        except ValueError:
            pass

# a view has its base
def step(x):
    view = x[1:]
    history.append((view.base is x, x.base is None, (x + 1).base is None))
    print()
    return view.base is x

# a subclass's operator makes the subclass
class Table(OrderedDict):
    pass
table = Table(a=1)
def step(x):
    return table | {"b": 2}

# filter is one
def step(x):
    return filter(None, numbers)

# an array lives as long as its variable
def step(x):
    y = x + 1
    reference = weakref.ref(y)
    print()
    return reference() is None

# a draw that fails is caught where it is
def step(x):
    try:
        return rng.integers(int(x[0]) % 3), rng.random()
    except ValueError:
        return rng.random()

# an error in a generator's arithmetic is Python's
def step(x):
    return sum(math.log(float(e)) + 1 / float(e - 3) for e in x - 1)

# an unused item is still looked up
def step(x):
    try:
        x[x.astype(int)]
    except IndexError:
        return "out of range"

# a function that the step makes has its annotations
def step(x):
    def inner(a: int = 1) -> float:
        pass
    return inner.__annotations__, functools.wraps(inner)(lambda: 0).__annotations__

# arithmetic on an array of objects puts new arrays into it
vector = np.array([np.ones(3), np.ones((2, 2))], dtype=object)
part, same = vector[1:], vector
def step(x):
    global vector
    first = vector[0]
    slopes = np.array([x, x[:2]], dtype=object)
    vector -= 0.5 * -slopes ** 2 / (1 + vector)
    slopes += 1
    return first, same[0], [a + b for a, b in zip(vector, slopes)], part[0], repr(slopes), slopes.shape, slopes

# arrays of one length make a matrix of objects
def step(x):
    return np.array([x, x], dtype=object).shape, len(np.array([x, x[1:]], dtype=object) * np.float64(2))

# getters take several keys and dotted names
import operator
shape_of = operator.attrgetter("T.shape", "ndim")
def step(x):
    last = operator.itemgetter(-1, 0)
    return shape_of(x), last(x), sorted([[2, 1], [1, 2]], key=last), operator.attrgetter("size")(x), repr(last)

# a view with gaps keeps them after a call for the host
def step(x):
    y = (grid + 1)[::2, :2]
    z = (grid + 1).T
    print()
    y.reshape(-1)[0] = 100
    y.ravel()[1] = 100
    z.reshape(-1)[0] = 100
    return y, z, y.flags.c_contiguous

# a column keeps its stride
def step(x):
    y = (grid + 1)[:, 0]
    print()
    y.ravel()[0] = 100
    return y, y.strides

# a read-only view stays so
def step(x):
    y = np.broadcast_to(x + 1, (2, 3))
    d = np.diagonal(grid + 1)
    print()
    history.append((y.strides, y.flags.writeable, d.flags.writeable))
    return y, d

# a loop over a dict sees a key that replaces another
def step(x):
    d = {"a": 1, "b": 2}
    for k in d:
        history.append(k)
        if k == "a":
            del d["b"]
            d["c"] = 3
    return d

# an ordered dict may not be reordered in a loop over it
def step(x):
    d = OrderedDict(a=1, b=2, c=3)
    for k in d:
        d.move_to_end(k)
    return d

# a set is printed in its own order
big = set(range(100)); big -= set(range(100)) - {3, 64, 70, 9}
def step(x):
    return str(big), list(big), list(big | {1}), list(big.copy()), list(set(big)), f"{big}"

# a cause that is a class is instantiated
class C(Exception):
    def __init__(s): history.append(1)
def step(x):
    try:
        raise ValueError from C
    except ValueError:
        return 1

# a cause is an exception
def step(x):
    try:
        raise ValueError from 3
    except ValueError:
        return 1
    except TypeError:
        return 2

# subclasses of scalars keep their methods
class I(int):
    def __add__(s, o): return tick()
class F(np.float64):
    def __neg__(s): return tick()
class S(str):
    def upper(s): return tick()
i, f, s = I(1), F(1), S("a")
def step(x):
    return i + 1, 1 + i, x * i, -f, s.upper(), f"{s}", numbers[i], config[s], x[i], type(f), f

# a subclass of dict is asked where Python asks it
class DD(dict):
    __getattr__ = dict.__getitem__
    __setattr__ = dict.__setitem__
class D2(dict):
    def __getitem__(s, k): return tick()
    def __iter__(s): return iter("a")
    def __len__(s): return 0
dd, d2 = DD(a=1), D2(a=1, b=2)
def step(x):
    dd.a += 1
    return (
        dd.a, dd['a'], dict(d2), {**d2}, d2.get('a'), bool(d2), list(d2.values()), (lambda **k: k)(**d2),
        d2.copy(), d2 | {},
    )

# a built-in method is no Python method
def step(x):
    m = model.bump
    return (
        m == model.bump, m is m, m is model.bump, type(x.sum).__name__, callable(x.sum),
        isinstance(numbers.append, type(m)), numbers.append.__name__,
    )

# two objects come to share one dict
other.__dict__ = model.__dict__
def change(call):
    if call == 3: other.__dict__ = dict(vars(model))
    if call == 6: other.__dict__ = vars(model)
def step(x):
    model.count += 1
    return other.count

# two generators turn out to be one
r2 = np.random.default_rng(5)
def change(call):
    global r2
    if call == 4: r2 = rng
def step(x):
    return rng.random(), r2.random(), rng.random(), dice.gauss(), legacy.randn()

# finally overrides a jump and a result
def step(x):
    for i in range(3):
        try:
            try:
                checked(int(x[0]))
                continue
            finally:
                print(i)
                if i == 1: break
        except ValueError:
            pass
    try:
        return 1
    finally:
        return x

# a descriptor with no setter still comes first
class D:
    def __set_name__(s, o, n): s.n = n
    def __get__(s, o, t): return tick() if o is not None else t
    def __delete__(s, o): history.append("del")
class H:
    d = D()
h = H()
def step(x):
    vars(h)["d"] = 0
    del h.d
    try: h.d = 1
    except AttributeError: history.append("no")
    return h.d, H.d

# a class's operators are its metaclass's
class M(type):
    def __getattr__(c, n):
        if n[0] == "_": raise AttributeError(n)
        return tick()
    def __len__(c): return tick()
    def __eq__(c, o): return True
    __hash__ = type.__hash__
    def __bool__(c): return False
    def __instancecheck__(c, o): return tick() % 2
class W(metaclass=M): pass
def step(x):
    return W.a, len(W), W == 1, bool(W), isinstance(1, W), [W] == [int], W in [1], str(W), W != W

# a subclass of list is asked where Python asks it
class L(list):
    def __iter__(s): return iter([tick()])
    def __getitem__(s, i): return -1
l = L([1, 2])
def step(x):
    a, = l
    return (
        a, list(l), [*l], tuple(l), [0] + l, np.array(l), sum(l), l == [1, 2], 2 in l, list(reversed(l)),
        (lambda *a: a)(*l), sorted(l), '%s' % l,
    )

# iterators that share a source go on doing so
def step(x):
    it = iter([1, 2, 3, 4, 5, 6])
    z, e = zip(it, it), enumerate(it, 3)
    next(z); print(next(e))
    return next(it), list(z)

# a write shows through a view of another dtype
iv = weights.view(np.int64)
def step(x):
    weights[0] += 1
    return iv[0] + 0

# an int that changes is an int
def step(x):
    n = tick()
    return (
        n / 1, n // True, n ** (-1), n & True, n * 1j, abs(-n), n.real, n.imag, divmod(n, 2.0), round(n, -1),
        round(n / 3, None), +n, n is None, isinstance(n, bool), [0] * n, 'a' * n, np.int8(100) + n, 2 ** (n * 20),
        np.arange(n).dtype,
    )

# a key that is deleted and stored again goes last
held = {"a": 1, "b": 2, "c": 3}
def step(x):
    first = next(iter(held))
    del held[first]
    seen = len(held), list(held.items())
    held["new"] = x[0]
    held[first] = 4
    seen += (list(held.values()), len(held), held.pop("new"))
    return seen, [key for key in held], (0.5, 1, 2) * x, round(x.sum() / 3, 2)

# a sort key finds the list empty, and may not fill it
def step(x):
    found = [3, 1, 2]
    found.sort(key=lambda k: history.append(len(found)) or k)
    found.sort(key=lambda k: found.append(k) or -k)

# an int that is too large for a float
def step(x):
    history.append(1)
    return float(x.sum()) + 10 ** (100 * tick())

# a list from outside as a stack
tape, other_name = [weights], []
def change(call):
    global other_name
    other_name = tape if call > 5 else []
def step(x):
    tape.extend([x + 1, x + 2, x + 3])
    tape.insert(1, x * 2)
    tape[-1] = tape[::-1][1] + tape.pop()
    seen = len(other_name), tape.index(tape[0]), [part + 1 for part in tape]
    tape.remove(tape[0]); tape[:1] = [weights]
    del tape[1:]
    return seen, tape.__iadd__([]) is tape

# a list from outside that is refilled
def step(x):
    layers[:] = [layer + x for layer in layers]
    numbers.clear(); numbers.extend([2, tick(), 1]); numbers.sort()
    return layers[1], numbers[-1], iter(numbers)

# match statements
def kind_of(item):
    match item:
        case [first, *rest] if first: return first, rest
        case {"a": int(k) | float(k), **others}: return k, others
        case Point(0, y=y) | Pair(_, y): return y
        case Node(count=1, absent=_): return "never"
        case np.ndarray(shape=(n,)): return n * item
        case Mode.TRAIN | "a" | None: return "constant"
        case Node(count): return count
def step(x):
    history.append([kind_of(item) for item in (numbers, (x[0], x), config, Point(0, 2), x, mode, label, 3)])
    return kind_of(model)

# a broadcast has a shape, and can still be walked
def step(x):
    both = np.broadcast(grid, x, 1)
    return both.shape, both.size, np.broadcast(x, x).numiter, list(np.broadcast(x, 2))
"""
INVALID = """np.clip(x, 1) | np.clip(x, a_max=1) | x.clip(a_min=1) | {**[(1, 2)]} | config.get("z", default=1)
next(iter([]), default=1) | getattr(model, "z", default=1) | max(1, 2, default=0) | max([1], size=0) | abs(x, x)
issubclass(int, int, "") | dict.fromkeys("a", item=1) | [1].pop(index=0) | sorted(iterable=[1]) | [x].remove(x[:0].size)
np.broadcast(x, x[:2]).shape | np.broadcast_shapes(*(part.shape for part in (x, x[:2])))"""
ARGUMENTS = """
def arguments(call):
    globals().get("change", int)(call)
    return (np.array([call, 1.0, 2]),)
"""


@pytest.mark.parametrize("case", CASES.split("\n# ")[1:], ids=lambda case: case.partition("\n")[0])
def test_the_jitted_step_does_what_the_plain_one_does(case):
    assert compare(f"# {case}{ARGUMENTS}", calls=9).difference is None


@pytest.mark.parametrize("expression", INVALID.replace("\n", " | ").split(" | "))
def test_what_python_refuses_is_refused(expression):
    outcome = compare(f"def step(x):\n    history.append(1)\n    return {expression}{ARGUMENTS}", calls=3)
    assert outcome.difference is None and outcome.raises == 3
