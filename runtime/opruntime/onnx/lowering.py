"""From ONNX's graphs and functions to bodies. Whatever is unsupported is collected, to be refused all at once."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple, TypeVar

import numpy as np
import onnx
from onnx import AttributeProto, FunctionProto, GraphProto, NodeProto

from opruntime.onnx import adapters  # noqa: F401 - it fills the registry
from opruntime.onnx.adapters.quantization import QUANTIZING_OPS
from opruntime.onnx.body import Body, Step
from opruntime.onnx.files import TensorReader, dtype_for
from opruntime.onnx.limits import check_count, check_depth
from opruntime.onnx.modes import graphs_in, names_read, without_saved_mode
from opruntime.onnx.registry import OUTPUT_COUNT, Adapter, domain_key, find
from opruntime.onnx.schemas import (
    Role,
    check_node,
    constant_attribute,
    default_attributes,
    function_of,
    function_versions,
    is_dtype_attribute,
    is_obsolete,
    role_of,
    schema_for,
    type_of,
)
from opruntime.tracing.tensor import Tensor

Result = TypeVar("Result")


class _Scope(NamedTuple):
    opsets: dict[str, int]
    attributes: Mapping[str, AttributeProto]  # of the enclosing function
    names: set[str]  # that are defined so far
    roles: defaultdict[str, set[Role]]  # how each name is used
    depth: int = 0


def opsets_of(owner: onnx.ModelProto | FunctionProto) -> dict[str, int]:
    _require_text(*[opset.domain for opset in owner.opset_import])
    return {domain_key(opset.domain): opset.version for opset in owner.opset_import}


class Lowering:
    def __init__(self, reader: TensorReader, training: bool, functions: Iterable[FunctionProto] = ()) -> None:
        self._reader, self._training = reader, training
        self._functions = {(domain_key(f.domain), f.name, f.overload): f for f in functions}
        self._unsupported: dict[str, list[str]] = {}  # with where each is met
        self.quantizing: dict[str, str] = {}  # the ops of `QUANTIZING_OPS` that we run, with where each is first met
        self.generators: list[np.random.RandomState] = []  # of the nodes that have a seed
        self._node_count = 0
        self._function_sizes: dict[tuple[str, str, str], int] = {}  # in nodes, with their own calls expanded

    def attempt(self, place: str, function: Callable[..., Result], *arguments: Any) -> Result | None:
        try:
            return function(*arguments)
        except NotImplementedError as error:
            self._unsupported.setdefault(str(error), []).append(place)
            return None

    def refuse_unsupported(self) -> None:
        lines = [
            f"  {what}, in {places[0]}" + (f" and {len(places) - 1} more" if len(places) > 1 else "")
            for what, places in self._unsupported.items()
        ]
        if lines:
            advice = "An op can be added with opruntime.onnx.register."
            raise NotImplementedError("\n".join(["The model uses what is not supported:", *lines, advice]))

    def main_graph(self, model: onnx.ModelProto) -> tuple[Body, Mapping[str, set[Role]]]:
        scope = _Scope(opsets_of(model), {}, set(), defaultdict(set))
        return self._graph(model.graph, scope), scope.roles

    def _graph(self, graph: GraphProto, outer: _Scope) -> Body:
        body = Body([value.name for value in graph.input], [value.name for value in graph.output])
        tensors: list[Any] = [(tensor.name, self._reader.dense, tensor) for tensor in graph.initializer]
        tensors += [(tensor.values.name, self._reader.sparse, tensor) for tensor in graph.sparse_initializer]
        for name, read, tensor in tensors:
            body.constants[name] = self.attempt(f"the tensor {name!r}", read, tensor)  # type: ignore[assignment]
        self._fill(body, graph.node, outer._replace(names={*outer.names, *body.inputs, *body.constants}))
        return body

    def function(self, function: FunctionProto, node: NodeProto, defaults: Any, outer: _Scope) -> Body:
        """The body of `function` as `node` calls it."""
        attributes = {attribute.name: attribute for attribute in (*defaults, *node.attribute)}
        wanted = [formal if actual else "" for formal, actual in zip(function.output, node.output, strict=False)]
        body = Body(list(function.input), wanted)
        scope = _Scope(outer.opsets | opsets_of(function), attributes, {*body.inputs}, defaultdict(set), outer.depth)
        self._fill(body, function.node, scope)
        for formal, actual in zip(function.input, node.input, strict=False):
            outer.roles[actual] |= scope.roles[formal]
        return body

    def _fill(self, body: Body, nodes: Sequence[NodeProto], scope: _Scope) -> None:
        check_count("nodes, with its functions expanded", self._expanded_count(nodes, scope.depth))
        used = names_read(nodes, scope.depth) | {name for name in body.outputs if name}
        scope = scope._replace(depth=scope.depth + 1)
        for node in nodes:
            self._node_count = check_count("nodes", self._node_count + 1)  # a graph that is passed on is met again
            label = f"the {node.op_type} node {node.name or next(iter(node.output), '')!r}"
            _require_defined(label, node.input, scope)
            _require_text(node.op_type, node.domain, *node.output, *[attribute.name for attribute in node.attribute])
            resolved = _with_references_resolved(node, scope.attributes)
            if not domain_key(node.domain):
                resolved = without_saved_mode(resolved, body.constants, used)
            self.attempt(label, self._add, body, resolved, label, scope)
            scope.names.update(node.output)
        _require_defined("the list of outputs", body.outputs, scope)

    def _expanded_count(self, nodes: Sequence[NodeProto], depth: int) -> int:
        """Found without expanding anything, since a few lines of functions can stand for billions of nodes."""
        check_depth(depth)
        count = len(nodes)
        for node in nodes:
            key = _function_key(node)
            if key in self._functions and key not in self._function_sizes:
                self._function_sizes[key] = self._expanded_count(self._functions[key].node, depth + 1)
            count += self._function_sizes.get(key, 0)
            count += sum(self._expanded_count(graph.node, depth + 1) for graph in graphs_in(node))
        return count

    def _add(self, body: Body, node: NodeProto, label: str, scope: _Scope) -> None:
        domain, inputs, outputs = domain_key(node.domain), _trimmed(node.input), _trimmed(node.output)
        function = self._functions.get(_function_key(node))
        opset = scope.opsets.get(domain, 1)
        if (domain, node.op_type) == ("", "LayerNormalization"):  # ONNX Runtime's optimizer writes it in any opset
            opset = max(opset, 17)
        schema = schema_for(domain, node.op_type, opset)
        adapter = find(domain, node.op_type, opset, self._training)
        attributes = {a.name: self.attempt(label, self._attribute, a, schema, scope) for a in node.attribute}
        if function is not None and (adapter is None or adapter.is_built_in):
            called = self.function(function, node, function.attribute_proto, scope)
            body.steps.append(Step(label, called, inputs, outputs))
            return
        if schema is None and adapter is not None and adapter.is_built_in:
            raise NotImplementedError(f"{node.op_type} in opset {opset}, which does not have it")
        if schema is not None and (adapter is None or adapter.is_built_in):
            if is_obsolete(schema):
                raise NotImplementedError(f"{node.op_type} as it was in opset {opset}")
            check_node(label, node, schema, scope.opsets | {domain: opset})
            if node.op_type in QUANTIZING_OPS:
                self.quantizing.setdefault(node.op_type, label)
        for position, name in enumerate(inputs):
            scope.roles[name].add(role_of(domain, node.op_type, position))
        if adapter is not None:
            body.steps.append(_step(label, adapter, node, attributes, schema))
            if (other := find(domain, node.op_type, opset, False)) and other is not adapter:
                body.steps[-1].in_inference = _step(label, other, node, attributes, schema)
        elif (domain, node.op_type) == ("", "Constant"):
            body.constants[outputs[0]] = constant_attribute(label, attributes)
        elif find(domain, node.op_type, opset, True):
            raise NotImplementedError(f"the op {node.op_type} without training=True")
        elif schema is not None and function_versions(schema, opset):
            expansion = partial(_expand, node.SerializeToString(), scope.opsets, self._training)
            body.steps.append(Step(label, expansion, inputs, outputs))
        else:
            raise NotImplementedError(f"the op {domain + '.' * bool(domain)}{node.op_type}")

    def _attribute(self, attribute: AttributeProto, schema: Any, scope: _Scope) -> Any:
        if schema is not None and is_dtype_attribute(attribute):
            return dtype_for(attribute.i) if attribute.i else None
        if schema is not None and attribute.name == "seed":
            self.generators.append(np.random.RandomState(int(attribute.i or attribute.f) % 2**32))
            return self.generators[-1]

        def converted(item: Any) -> Any:
            if isinstance(item, list):
                return list(map(converted, item))
            if isinstance(item, GraphProto):
                return self._graph(item, scope)
            if isinstance(item, onnx.TensorProto | onnx.SparseTensorProto):
                return self._reader.dense(item) if isinstance(item, onnx.TensorProto) else self._reader.sparse(item)
            return item.decode(errors="replace") if isinstance(item, bytes) else item

        if attribute.type == AttributeProto.UNDEFINED:
            raise ValueError(f"the model is damaged: the attribute {attribute.name!r} has no type")
        return converted(onnx.helper.get_attribute_value(attribute))


def _function_key(node: NodeProto) -> tuple[str, str, str]:
    return domain_key(node.domain), node.op_type, node.overload


def _trimmed(names: Iterable[str]) -> list[str]:
    kept = list(names)
    while kept and not kept[-1]:
        kept.pop()
    return kept


def _require_text(*names: str | bytes) -> None:
    """Protobuf gives bytes for a string that is not UTF-8."""
    for name in names:
        if isinstance(name, bytes):
            raise ValueError(f"the model is damaged: the name {name!r} is not text")


def _require_defined(user: str, names: Iterable[str], scope: _Scope) -> None:
    for name in names:
        if name and name not in scope.names:
            raise ValueError(f"the model is not valid: {user} uses {name!r}, which nothing before it defines")


def _with_references_resolved(node: NodeProto, given: Mapping[str, AttributeProto]) -> NodeProto:
    """In a function, a node's attribute may stand for one of the caller's."""
    if not any(attribute.ref_attr_name for attribute in node.attribute):
        return node
    resolved = NodeProto()
    resolved.CopyFrom(node)
    del resolved.attribute[:]
    for attribute in node.attribute:
        source = given.get(attribute.ref_attr_name) if attribute.ref_attr_name else attribute
        if source is not None:
            resolved.attribute.append(source)
            resolved.attribute[-1].name = attribute.name
    return resolved


def _step(label: str, adapter: Adapter, node: NodeProto, attributes: dict[str, Any], schema: Any) -> Step:
    inputs, outputs, defaults = _trimmed(node.input), _trimmed(node.output), default_attributes(schema)
    keywords = {name: value for name, value in (defaults | attributes).items() if adapter.takes(name, value)}
    lacking = [
        f"{n}={v!r}" for n, v in attributes.items() if n not in keywords and (n not in defaults or v != defaults[n])
    ]
    if lacking:
        raise NotImplementedError(f"{node.op_type} with {' and '.join(lacking)}")
    if OUTPUT_COUNT in adapter.keywords:
        keywords[OUTPUT_COUNT] = len(outputs)
    try:
        adapter.signature.bind(*inputs, **keywords)
    except TypeError as error:
        raise ValueError(f"{label} does not fit its adapter: {error}") from None
    return Step(label, adapter.function, inputs, outputs, keywords)


def _expand(serialized: bytes, opsets: dict[str, int], training: bool, *inputs: Tensor | None) -> tuple[Any, ...]:
    """Trace an op that ONNX defines as a function. Its definition may depend on the types of its inputs."""
    node = NodeProto.FromString(serialized)
    function, defaults = function_of(node, opsets, [type_of(x) for x in inputs])
    lowering = Lowering(TensorReader(None), training)
    body = lowering.function(function, node, defaults, _Scope(opsets, {}, set(), defaultdict(set)))
    lowering.refuse_unsupported()
    return tuple(body.call({}, *inputs))
