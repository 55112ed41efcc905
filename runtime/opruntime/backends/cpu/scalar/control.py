"""Turns the jumps of an execution order into a scalar program's loops and branches, around its kernels."""

from collections.abc import Mapping, Sequence

from opruntime.backends.base import KernelMod
from opruntime.backends.cpu._tape import ATTEND_TO_SIGNALS
from opruntime.backends.cpu.scalar.builder import ALWAYS, INT, Op, Relation, Test
from opruntime.backends.cpu.scalar.elements import accesses, indices_of, is_spelled_out, spell_out
from opruntime.backends.cpu.scalar.forwarding import forward_stores
from opruntime.backends.cpu.scalar.memory import Element, Memory, offset_of
from opruntime.backends.cpu.scalar.short_loops import are_short, run_short, short_loops
from opruntime.backends.cpu.scalar.vectors import vectorise
from opruntime.ir.kernel import Buffer, KernelSpec, Ref
from opruntime.ir.symbolic import Size, Symbol, expressions_in, hint

Part = tuple[KernelSpec, KernelMod]

# An iteration burns fuel, and signals are attended to when that runs out. The tank holds up to 64 calls' worth.
_FUEL_OF_CALL, _STEPS_PER_FUEL = 1024, 16


def translate(
    parts: Sequence[Part], cells: Mapping[Symbol, Ref], overflow: int, *, attends_to_signals: bool, has_vectors: bool
) -> Memory:
    """`parts` run from a loop's first jump to its last."""
    translator = _Translator(parts, cells, overflow)
    translator.attends_to_signals, translator.has_vectors = attends_to_signals, has_vectors
    code = translator.code
    translator.run(0, len(parts))
    carried = {ref.buffer for ref in parts[0][0].outputs} - code.mirrored
    for (buffer, offset), value in code.elements.items():
        if buffer in carried:
            code.store(buffer, offset, value)
    return code


class _Translator:
    attends_to_signals = has_vectors = True

    def __init__(self, parts: Sequence[Part], cells: Mapping[Symbol, Ref], overflow: int) -> None:
        self.parts = parts
        self.spelled = {spec for spec, _ in parts if is_spelled_out(spec)}
        self.labels = {spec.attributes[0]: at for at, (spec, _) in enumerate(parts) if spec.op == "jump"}
        self.code = code = Memory(*self._promotable(cells), cells, overflow)
        self.fuel = code.computed(Op.MOVE, INT, code.constant(_FUEL_OF_CALL))
        code.words += [0, 0, 0]  # the `Watch` of _tape.pyx
        self.calls = 0

    def _promotable(self, cells: Mapping[Symbol, Ref]) -> tuple[set[Buffer], set[Buffer]]:
        """The buffers that are written at fixed places alone, and those that something reads from memory."""
        met, unknown, read_from_memory = {ref.buffer for ref in cells.values()}, set[Buffer](), set[Buffer]()
        for spec, _ in self.parts:
            if spec in self.spelled:
                for ref, writes, is_indexed in accesses(spec):
                    met.add(ref.buffer)
                    if is_indexed or expressions_in((ref.strides, ref.offset)):
                        (unknown if writes else read_from_memory).add(ref.buffer)
            elif spec.op == "jump":
                met.update(ref.buffer for ref in spec.inputs)
            else:
                read_from_memory.update(
                    ref.buffer for at, ref in enumerate(spec.inputs) if not _is_saved_index(spec, at)
                )
                unknown.update(ref.buffer for ref in spec.outputs)
        return {buffer for buffer in met - unknown if type(buffer.count) is int}, read_from_memory

    def run(self, at: int, end: int) -> None:
        while at < end:
            spec, kernel = self.parts[at]
            if spec.op == "jump":
                middle = self.labels[spec.attributes[1]]
                last = self.labels[self.parts[middle][0].attributes[1]]
                if last == at:
                    self._loop(spec.inputs[0], at + 1, middle)
                else:
                    self._branch(spec.inputs[0], at + 1, middle, last)
                at = max(middle, last)
            elif spec in self.spelled:
                spell_out(self.code, spec)
            elif spec.op == "save":
                self._save(spec, kernel)
            else:
                self._run_or_call(spec, kernel)
            at += 1

    def _written(self, start: int, end: int) -> list[Element]:
        """The promoted elements that these parts write."""
        found = [access for spec, _ in self.parts[start:end] if spec in self.spelled for access in accesses(spec)]
        refs = [ref for ref, writes, _ in found if writes and ref.buffer in self.code.promoted]
        return [*{(ref.buffer, hint(offset_of(ref, index))): None for ref in refs for index in indices_of(ref.shape)}]

    def _loop(self, condition: Ref, start: int, end: int) -> None:
        code, calls = self.code, self.calls
        top, after = code.label(), code.label()
        enters = code.test_of(code.read(condition, ()))
        firsts = {key: code.element(key) for key in self._written(start, end)}
        with code.scope(is_loop=True) as body:
            carried = {key: code.variable(key[0].dtype) for key in firsts}
            code.elements.update(carried)
            self.run(start, end)
            own, repeats = set(carried.values()), code.test_of(code.read(condition, ()))
            if repeats.a in own or repeats.b in own:  # it is tested once those have their next values
                repeats = code.test_of(code.computed(Op.MOVE, condition.dtype, code.read(condition, ())))
            lasts = {variable: code.elements[key] for key, variable in carried.items()}
            others = [spec for spec, _ in self.parts[start:end] if spec not in self.spelled]
            written = [ref.buffer for spec in others if spec.op != "jump" for ref in spec.outputs]
            loads = forward_stores(code, body, lasts, set(map(code.number_of, written)))
            if self.has_vectors and not loads and all(spec.op == "save" for spec in others):
                vectorise(code, body, lasts, repeats, [code.address(journal, 0) for journal in dict.fromkeys(written)])
            lasts = {to: code.computed(Op.MOVE, code.dtypes[x], x) if x in own else x for to, x in lasts.items()}
            for variable, last in lasts.items():
                code.add(Op.MOVE, variable, last)
            if self.attends_to_signals:
                self._burn(1 + len(body.steps) // _STEPS_PER_FUEL + _FUEL_OF_CALL * (self.calls > calls))
            code.jump(repeats, top)
        self.calls = calls
        for key, variable in carried.items():
            code.add(Op.MOVE, variable, firsts[key])
            code.elements[key], code.depths[variable] = variable, len(code.scopes) - 1
        with code.unless(enters, is_rare=True):
            code.jump(ALWAYS, after)
        code.scopes[-1].steps += loads
        code.place(top)
        code.scopes[-1].steps += body.steps
        code.place(after)

    def _burn(self, amount: int) -> None:
        code, fuel = self.code, self.fuel
        zero, one, unit = code.constant(0), code.constant(1), code.constant(_FUEL_OF_CALL)
        code.add(Op.SUBTRACT, fuel, fuel, code.constant(amount))
        with code.unless(Test(Relation.LESS, zero, fuel), is_rare=True):
            code.add(Op.CALL, number=ATTEND_TO_SIGNALS, detail=0)
            code.add(Op.WORD, fuel, number=2)
            code.add(Op.ADD, fuel, fuel, one)
            code.add(Op.MULTIPLY, fuel, fuel, unit)

    def _branch(self, condition: Ref, start: int, middle: int, end: int) -> None:
        code = self.code
        test, sides = code.test_of(code.read(condition, ())), []
        before = code.elements | {key: code.element(key) for key in self._written(start, end)}
        merged = {key: code.variable(key[0].dtype) for key in self._written(start, end)}
        for first, last in ((start, middle), (middle + 1, end)):
            code.elements = dict(before)
            with code.scope(is_loop=False) as side:
                self.run(first, last)
                for key, variable in merged.items():
                    code.add(Op.MOVE, variable, code.elements[key])
            sides.append(side)
        code.elements = before | merged
        code.either(test, *sides)

    def _save(self, spec: KernelSpec, kernel: KernelMod) -> None:
        """A journal that holds all of its array says so in its first word. Until then the indices go to memory."""
        code, calls = self.code, self.calls
        holds_all = code.test_of(code.read(spec.outputs[0], (0,)))
        with code.scope(is_loop=False) as saving:
            for ref in spec.inputs[2:]:
                if ref.buffer in code.promoted and ref.buffer not in code.mirrored:
                    code.store(ref.buffer, 0, code.read(ref, ()))
            self._call(kernel)
        with code.unless(holds_all, is_rare=True):
            code.scopes[-1].steps += saving.steps
        self.calls = calls

    def _run_or_call(self, spec: KernelSpec, kernel: KernelMod) -> None:
        code, loops = self.code, short_loops(spec)
        test = are_short(code, loops) if loops else None
        if test is None or code.verdict(test) is False:
            return self._call(kernel)
        if code.verdict(test):
            return run_short(code, loops)
        with code.scope(is_loop=False) as short:
            run_short(code, loops)
        with code.scope(is_loop=False) as long:
            self._call(kernel)
        return code.either(test, short, long)

    def _call(self, kernel: KernelMod) -> None:
        """Words that depend on late sizes are worked out here."""
        code, starts = self.code, []
        self.calls += 1
        for _, words in kernel.launches:
            starts.append(len(code.words))
            late = {len(code.words) + at: word for at, word in enumerate(words) if code.is_late(_number_in(word))}
            code.words += [0 if len(code.words) + at in late else word for at, word in enumerate(words)]
            for place, word in late.items():
                value = code.address(word.buffer, word.offset) if isinstance(word, Ref) else code.size(word)
                code.add(Op.SET_WORD, a=value, number=place)
        with code.unless(Test(Relation.EQUAL, code.size(kernel.work), code.constant(0)), is_rare=False):
            for (function, _), start in zip(kernel.launches, starts, strict=True):
                code.add(Op.CALL, number=function, detail=start)


def _is_saved_index(spec: KernelSpec, position: int) -> bool:
    return spec.op == "save" and position > 1 and not spec.inputs[position].shape and not spec.inputs[position].offset


def _number_in(word: Size | Ref) -> Size:
    return word.offset if isinstance(word, Ref) else word
