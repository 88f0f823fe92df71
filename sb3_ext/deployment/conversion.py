"""From a ``PolicyGraph`` to an ONNX model, through torch's exporter."""

import io
import logging
import warnings
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout
from typing import TYPE_CHECKING

import numpy as np
import torch as th
from torch import nn

from sb3_ext.core.errors import InputError
from sb3_ext.deployment.graph import PolicyGraph

if TYPE_CHECKING:
    import onnx

OBS = "obs"
STATE = "state"
OUTPUTS = ("action", "next_state")
_OPSET = 18
"""The lowest opset that torch's exporter writes without converting. ONNX Runtime supports it from version 1.14."""

Inputs = Mapping[str | None, np.ndarray]
"""A batch for ``PolicyGraph.forward``."""


def input_name(key: str | None, has_state: bool) -> str:
    """The ONNX name of an entry of ``Inputs``. A key that clashes with an output or the state gets the prefix ``obs.``."""
    if key is None:
        return OBS
    return f"{OBS}.{key}" if key in OUTPUTS or (key == STATE and has_state) else key


class _WithPositionalInputs(nn.Module):
    def __init__(self, graph: PolicyGraph, keys: list[str | None]) -> None:
        super().__init__()
        self.step = graph  # torch.fx reserves the name "graph".
        self._keys = keys

    def forward(self, tensors: list[th.Tensor]) -> tuple[th.Tensor, ...]:
        state = tensors[-1] if len(tensors) > len(self._keys) else None
        action, next_state = self.step(dict(zip(self._keys, tensors, strict=False)), state)
        return (action,) if next_state is None else (action, next_state)


def to_onnx(graph: PolicyGraph, example: Inputs) -> "onnx.ModelProto":
    """Export ``graph`` with a dynamic batch axis.

    :param example: Inputs with at least two rows, since torch would treat a batch size of 1 as a constant.
    """
    module = _WithPositionalInputs(graph, list(example)).eval()
    tensors = [th.from_numpy(batch.copy()) for batch in example.values()]
    with th.no_grad(), _without_validation():
        outputs = module(tensors)
        names = [input_name(key, has_state=len(outputs) > 1) for key in example]
        if len(outputs) > 1:
            tensors.append(th.zeros_like(outputs[1]))
            names.append(STATE)
        batch = th.export.Dim("batch")
        try:
            with _quietly():
                program = th.export.export(module, (tensors,), dynamic_shapes=([{0: batch}] * len(tensors),), strict=False)
                converted = th.onnx.export(
                    program,
                    input_names=names,
                    output_names=OUTPUTS[: len(outputs)],
                    opset_version=_OPSET,
                    dynamo=True,
                    verbose=False,
                )
        except Exception as error:  # The exporter and the user's modules fail in many ways.
            raise InputError(
                f"torch cannot export {_custom_modules(graph)}: {_root_cause(error)} Use only tensor operations there, with "
                "no branch on a tensor's value and no len() of the batch."
            ) from error
    assert converted is not None
    return _without_debug_info(converted.model_proto)


def _custom_modules(graph: PolicyGraph) -> str:
    """The names of the policy's modules that are not from torch, SB3 or sb3_ext. If there are none, the policy's name."""
    classes = {type(module) for module in graph.policy.modules()}
    libraries = ("torch", "stable_baselines3", "sb3_contrib", "sb3_ext")
    foreign = sorted(cls.__name__ for cls in classes if cls.__module__.partition(".")[0] not in libraries)
    return " or ".join(foreign) or type(graph.policy).__name__


def _root_cause(error: BaseException) -> str:
    while error.__cause__ is not None:
        error = error.__cause__
    first_line = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {first_line[:200].rstrip('.')}."


def _without_debug_info(model: "onnx.ModelProto") -> "onnx.ModelProto":
    """Drop the exporter's stack traces, which hold local paths and can outweigh a small network, and name the batch axis."""
    graph = model.graph
    for part in (graph, *graph.node, *graph.input, *graph.output, *graph.value_info, *graph.initializer):
        del part.metadata_props[:]
    del graph.value_info[:]
    for value in (*graph.input, *graph.output):
        value.type.tensor_type.shape.dim[0].dim_param = "batch"
    return model


@contextmanager
def _without_validation() -> Iterator[None]:
    """Turn off the argument checks of torch's distributions, which branch on values and so cannot be traced."""
    was_on = th.distributions.Distribution._validate_args
    th.distributions.Distribution.set_default_validate_args(False)
    try:
        yield
    finally:
        th.distributions.Distribution.set_default_validate_args(was_on)


@contextmanager
def _quietly() -> Iterator[None]:
    """Silence the exporter, which prints, logs and warns about its internals, and dumps whole graphs when it fails."""
    with ExitStack() as stack:
        stack.enter_context(warnings.catch_warnings(action="ignore"))
        stack.enter_context(redirect_stdout(io.StringIO()))
        stack.enter_context(redirect_stderr(io.StringIO()))
        stack.callback(logging.disable, logging.root.manager.disable)
        logging.disable(logging.CRITICAL)
        yield
