"""What the `onnx` package knows about each op: its attributes, its inputs, and its definition as a function."""

import enum
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np
import onnx
from onnx import AttributeProto, FunctionProto, NodeProto, TypeProto
from onnx.defs import OpSchema

from opruntime.onnx.files import CODES
from opruntime.onnx.registry import domain_key

NEWEST_OPSET = onnx.defs.onnx_opset_version()
_OLDEST_OPSET = 7  # before it, broadcasting and the training modes were attributes
_DTYPE_ATTRIBUTES = frozenset(
    {"to", "dtype", "output_dtype", "output_datatype", "output_type", "precision", "stash_type"}
)


class Role(enum.Enum):
    """What an op does with one of its inputs."""

    OPERAND = enum.auto()
    SETTING = enum.auto()  # such as the scales of Resize, which nobody means to train
    USUALLY_FIXED = enum.auto()  # such as an LSTM's initial state, which some models learn
    STATISTIC = enum.auto()  # training updates it, but not by its gradient
    COPY = enum.auto()


_ROLES = {
    ("BatchNormalization", 3): Role.STATISTIC,
    ("BatchNormalization", 4): Role.STATISTIC,
    ("Identity", 0): Role.COPY,
    ("Pow", 1): Role.SETTING,
    **dict.fromkeys([("RNN", 5), ("GRU", 5), ("LSTM", 5), ("LSTM", 6), ("Upsample", 1)], Role.USUALLY_FIXED),
    **dict.fromkeys([("AffineGrid", 0), ("GridSample", 1), ("DFT", 0), ("STFT", 0)], Role.USUALLY_FIXED),
}


@lru_cache(maxsize=2048)
def schema_for(domain: str, op_type: str, opset: int) -> OpSchema | None:
    try:
        return onnx.defs.get_schema(op_type, opset, domain)
    except (onnx.defs.SchemaError, TypeError):
        return None


def is_obsolete(schema: OpSchema) -> bool:
    later = None if schema.domain else schema_for("", schema.name, _OLDEST_OPSET)
    return later is not None and schema.since_version < later.since_version


@lru_cache(maxsize=2048)
def role_of(domain: str, op_type: str, position: int) -> Role:
    schema = schema_for(domain, op_type, NEWEST_OPSET)  # the older ones do not say
    if schema is None or position >= len(schema.inputs):
        return Role.OPERAND
    is_setting = schema.inputs[position].differentiation_category == OpSchema.DifferentiationCategory.NonDifferentiable
    return _ROLES.get((op_type, position), Role.SETTING if is_setting else Role.OPERAND)


def is_dtype_attribute(attribute: AttributeProto) -> bool:
    return attribute.name in _DTYPE_ATTRIBUTES and attribute.type == AttributeProto.INT


def _defaults(schema: OpSchema) -> list[AttributeProto]:
    return [attribute.default_value for attribute in schema.attributes.values() if attribute.default_value.name]


@lru_cache(maxsize=2048)
def default_attributes(schema: OpSchema | None) -> dict[str, Any]:
    def converted(attribute: AttributeProto) -> Any:
        value = onnx.helper.get_attribute_value(attribute)
        if is_dtype_attribute(attribute):
            return np.dtype(onnx.helper.tensor_dtype_to_np_dtype(value)) if value else None
        if attribute.type == AttributeProto.STRINGS:
            return [item.decode() for item in value]
        return value.decode() if isinstance(value, bytes) else value

    return {attribute.name: converted(attribute) for attribute in _defaults(schema)} if schema else {}


def check_node(label: str, node: NodeProto, schema: OpSchema, opsets: dict[str, int]) -> None:
    """The checker cannot take a node out of its graph if it holds a subgraph or external data."""
    is_self_contained = not any(
        a.HasField("g") or a.HasField("t") or a.HasField("sparse_tensor") for a in node.attribute
    )
    if schema.min_output and not any(node.output):
        raise ValueError(f"the model is not valid: {label} has the outputs {list(node.output)}")
    if is_self_contained and not schema.deprecated and node.domain == schema.domain:
        context = onnx.checker.C.CheckerContext()
        context.ir_version, context.opset_imports = onnx.IR_VERSION, opsets
        try:
            onnx.checker.check_node(node, context)
        except onnx.checker.ValidationError as error:
            raise ValueError(f"the model is not valid: {label}: {str(error).splitlines()[0]}") from None


def constant_attribute(label: str, attributes: dict[str, Any]) -> Any:
    """The array of a Constant node."""
    if len(attributes) != 1:
        raise ValueError(f"the model is not valid: {label} has the attributes {list(attributes)}")
    ((name, value),) = attributes.items()
    if name.startswith("value_string"):
        raise NotImplementedError("the dtype string")
    if value is None or isinstance(value, np.ndarray):  # None has been noted as unsupported
        return value
    return np.array(value, np.float32 if "float" in name else np.int64)


def function_versions(schema: Any, opset: int) -> list[int]:
    """The opsets for which ONNX defines the op as a function, the best for `opset` last."""
    versions = sorted({*schema.function_opset_versions, *schema.context_dependent_function_opset_versions})
    return [version for version in versions if version <= opset] or versions[:1]


def type_of(item: Any) -> TypeProto:
    """Of a tensor, or of an input that is absent."""
    if item is None:
        return TypeProto()
    return onnx.helper.make_tensor_type_proto(CODES[item.dtype], [n if type(n) is int else None for n in item.shape])


def function_of(
    node: NodeProto, opsets: dict[str, int], types: Sequence[TypeProto]
) -> tuple[FunctionProto, list[AttributeProto]]:
    """ONNX's definition of the node's op, and the defaults of its attributes."""
    opset = opsets.get(domain_key(node.domain), 1)
    schema: Any = schema_for(domain_key(node.domain), node.op_type, opset)
    version = function_versions(schema, opset)[-1]
    if version in schema.function_opset_versions:
        serialized = schema.get_function_with_opset_version(version)
    else:
        padded = [each.SerializeToString() for each in types] + [b""] * (len(node.input) - len(types))
        serialized = schema.get_context_dependent_function_with_opset_version(version, node.SerializeToString(), padded)
    function = FunctionProto.FromString(serialized)
    if not function.node:
        raise ValueError(f"ONNX does not define {node.op_type} for these inputs and attributes")
    return function, _defaults(schema)
