"""From a built graph to a checked model on disk."""

import os
import tempfile
from collections.abc import Iterator
from importlib.metadata import PackageNotFoundError, version
from itertools import count

import numpy as np
import onnx
from onnx import helper, numpy_helper

from opruntime.onnx.exporting.terms import Body, Term, ValueInfo
from opruntime.training.atomic import file_to_replace

OPSET, IR_VERSION = 18, 8
MOST_EMBEDDED_BYTES = 2**31 - 2**26  # a protobuf message holds 2 GiB, the nodes included
_LARGEST_ALWAYS_EMBEDDED = 1024  # bytes; shape inference reads the small tensors
_PAGE = 4096  # runtimes map external tensors that start on a page


def save(body: Body, name: str, path: str) -> None:
    """A reader finds the old model at `path` or the whole new one."""
    read = _prune(body)
    _name_terms(body, read)
    weights = [term for term in read if term.array is not None]
    graph = _graph_proto(body, name)
    opsets = [helper.make_opsetid("", OPSET)]
    model = helper.make_model(graph, opset_imports=opsets, ir_version=IR_VERSION, **_producer())
    folder, filename = os.path.split(file_to_replace(path))
    if not os.path.isdir(folder):
        raise FileNotFoundError(f"cannot write {path}: the folder {folder} does not exist")
    with tempfile.TemporaryDirectory(dir=folder, prefix=".export-") as staging:
        filenames = [filename]
        if sum(term.array.nbytes for term in weights) > MOST_EMBEDDED_BYTES:
            filenames.insert(0, f"{filename}.data")
            model.graph.initializer.extend(_write_external(weights, staging, filenames[0]))
        else:
            model.graph.initializer.extend(map(_embedded, weights))
        with open(os.path.join(staging, filename), "wb") as file:
            file.write(model.SerializeToString())
            file.flush()
            os.fsync(file.fileno())
        onnx.checker.check_model(file.name, full_check=False)
        for each in filenames:
            os.replace(os.path.join(staging, each), os.path.join(folder, each))


def _producer() -> dict[str, str]:
    try:
        return {"producer_name": "opruntime", "producer_version": version("opruntime")}
    except PackageNotFoundError:  # run from a source tree
        return {"producer_name": "opruntime"}


def _prune(body: Body) -> dict[Term, None]:
    """Drop the operations that no output needs. Return the terms that the rest read or make, in order."""
    needed = dict.fromkeys(info.term for info in body.outputs)
    kept = []
    for operation in reversed(body.operations):
        if any(output in needed for output in operation.outputs):
            kept.append(operation)
            needed |= dict.fromkeys(filter(None, [*operation.outputs, *operation.inputs]))
            for inner in operation.attributes.values():
                if isinstance(inner, Body):
                    needed |= _prune(inner)
    body.operations = kept[::-1]
    return dict.fromkeys([*(info.term for info in body.inputs), *reversed(needed)])


def _name_terms(body: Body, terms: dict[Term, None]) -> None:
    """The model's inputs, and then its outputs, have first claim to the names that they ask for."""
    taken = {""}
    serials = count(1)
    for term in dict.fromkeys([*(info.term for info in body.inputs + body.outputs), *terms]):
        stem = term.name or ("t" if term.array is None else "constant")
        while term.name in taken:
            term.name = f"{stem}_{next(serials)}"
        taken.add(term.name)


def _graph_proto(body: Body, name: str) -> onnx.GraphProto:
    nodes = []
    for operation in body.operations:
        attributes = {k: _graph_proto(v, k) if isinstance(v, Body) else v for k, v in operation.attributes.items()}
        inputs = [term.name if term else "" for term in operation.inputs]
        outputs = [term.name for term in operation.outputs]
        label = f"{operation.name or operation.kind} ({outputs[0]})"
        nodes.append(helper.make_node(operation.kind, inputs, outputs, label, **attributes))
    return helper.make_graph(nodes, name, list(map(_declared, body.inputs)), list(map(_declared, body.outputs)))


def _declared(info: ValueInfo) -> onnx.ValueInfoProto:
    kind = helper.np_dtype_to_tensor_dtype(info.term.dtype)
    return helper.make_tensor_value_info(info.term.name, kind, info.dimensions)


def _embedded(term: Term) -> onnx.TensorProto:
    return numpy_helper.from_array(term.array, term.name)


def _write_external(weights: list[Term], folder: str, filename: str) -> Iterator[onnx.TensorProto]:
    with open(os.path.join(folder, filename), "wb") as file:
        for term in weights:
            array = term.array
            if array.nbytes <= _LARGEST_ALWAYS_EMBEDDED:
                yield _embedded(term)
                continue
            file.write(bytes(-file.tell() % _PAGE))
            kind = helper.np_dtype_to_tensor_dtype(array.dtype)
            tensor = onnx.TensorProto(name=term.name, dims=array.shape, data_type=kind)
            tensor.data_location = onnx.TensorProto.EXTERNAL
            for key, entry in (("location", filename), ("offset", file.tell()), ("length", array.nbytes)):
                tensor.external_data.add(key=key, value=str(entry))
            file.write(np.ascontiguousarray(array, array.dtype.newbyteorder("<")).data)
            yield tensor
        file.flush()
        os.fsync(file.fileno())
