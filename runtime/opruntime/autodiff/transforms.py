"""`grad` and `value_and_grad`."""

from collections.abc import Callable
from functools import wraps
from typing import Any

from opruntime import trees
from opruntime.autodiff.tape import Tape
from opruntime.primitives.dispatch import apply, literal
from opruntime.primitives.views import IDENTITY
from opruntime.tracing.tensor import as_tensor, read, wrap


def value_and_grad(function: Callable[..., Any], argnums: int = 0) -> Callable[..., Any]:
    """A function that returns `function`'s scalar result and its gradient with respect to argument `argnums`."""

    @wraps(function)
    def differentiated(*arguments: Any, **keywords: Any) -> Any:
        tree = arguments[argnums]
        watched = [apply(IDENTITY, (read(as_tensor(leaf)),)) for leaf in trees.leaves(tree)]
        with Tape() as tape:
            for value in watched:
                tape.watch(value)
            primals = trees.with_leaves(tree, map(wrap, watched))
            loss = function(*arguments[:argnums], primals, *arguments[argnums + 1 :], **keywords)
            output = read(as_tensor(loss))
        if output.shape:
            raise TypeError(f"grad needs a scalar loss, but the function returned shape {output.shape}")
        gradients = tape.backward([(output, literal(1, output.dtype))], watched)
        return loss, trees.with_leaves(tree, map(wrap, gradients))

    return differentiated
