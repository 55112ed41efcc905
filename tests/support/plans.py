"""Checks a memory plan through the public runtime info alone, with none of the planner's own bookkeeping."""

from itertools import combinations


def slots_of(node):
    info = node.runtime_info
    return [
        *map(info.input_device_address, range(info.input_count)),
        *map(info.output_device_address, range(info.output_count)),
        *map(info.workspace_device_address, range(info.workspace_count)),
    ]


def arena_lifetimes(graph):
    """{slot: (first node, last node)} for the slots that are neither inputs nor results."""
    outside = {slot for node in graph.inputs for slot in slots_of(node)}
    outside |= {node.runtime_info.output_device_address(index) for node, index in graph.outputs if node.runtime_info}
    lifetimes = {}
    for time, node in enumerate(graph.execution_order):
        for slot in slots_of(node):
            if slot not in outside:
                lifetimes[slot] = (lifetimes.get(slot, (time,))[0], time)
    return lifetimes


def collisions(spans):
    """The pairs among (address, size, first node, last node) that are live together and share a byte."""
    return [
        (a, b)
        for a, b in combinations(spans, 2)
        if a[2] <= b[3] and b[2] <= a[3] and max(a[0], b[0]) < min(a[0] + a[1], b[0] + b[1])
    ]


def assert_sound_plan(graph):
    spans = [(slot.ptr, slot.size, *times) for slot, times in arena_lifetimes(graph).items()]
    assert not collisions(spans)


def peak_live_bytes(graph):
    lifetimes = arena_lifetimes(graph)
    times = range(len(graph.execution_order))
    return max(sum(slot.size for slot, (first, last) in lifetimes.items() if first <= t <= last) for t in times)
