"""PyTorch's in-place errors: recognising them, and wording the one that our hooks must raise in its place."""

from __future__ import annotations

import re

import torch
from torch import Tensor

from inplace_check.recording import pins, stacks
from inplace_check.recording.events import Save
from inplace_check.recording.graphs import current_node, is_result_of
from inplace_check.recording.operations import name_of

_OLDEST_TYPES = ("Byte", "Char", "Short", "Int", "Long", "Half", "Float", "Double")


def stale_save_error(save: Save) -> RuntimeError:
    """Saved-tensor hooks switch PyTorch's version check off, so we make it, and fail in the same words."""
    tensor = save.tensor
    model = _real_error()
    opening, _, _ = model.partition("[")
    shape = "" if tensor.is_nested and tensor.layout is torch.strided else f" {list(tensor.shape)}"
    producer = ""
    if name := _producer_name(save):
        if "Backward" not in model:
            name = re.sub(r"Backward(?:0|(\d*))$", r"\1", name)
        producer = f", which is output {save.output_nr or _output_nr(save)} of {name},"
    hint = model[model.index(" instead.") :]
    return RuntimeError(
        f"{opening}[{_type_name(tensor)}{shape}]{producer} is at version {tensor._version}; "
        f"expected version {save.version}{hint}"
    )


def _real_error() -> str:
    """The wording varies with the release and with anomaly mode, so provoke the real thing and copy it."""
    with stacks.no_hooks(), torch.inference_mode(False), torch.enable_grad():
        result = torch.ones((), device="cpu", requires_grad=True).exp()
        result.detach().zero_()
        try:
            result.grad_fn._saved_result  # type: ignore[union-attr]  # noqa: B018
        except RuntimeError as error:
            return str(error)
    raise AssertionError("PyTorch did not check a saved tensor's version")


def _type_name(tensor: Tensor) -> str:
    """PyTorch turns its C++ name for a type into the Python one, but only for the oldest types and devices."""
    name, device = tensor.type(), tensor.device.type
    element = name.rpartition(".")[2].removesuffix("Tensor")
    if element in _OLDEST_TYPES and device in ("cpu", "cuda"):
        return name
    return f"{'Sparse' if tensor.is_sparse else ''}{'Meta' if tensor.is_meta else device.upper()}{element}Type"


def _output_nr(save: Save) -> int:
    return save.tensor.output_nr if save.original is None else 0


def _producer_name(save: Save) -> str | None:
    """PyTorch names the saving node for a saved result, and otherwise the last node to have written the tensor."""
    node, is_view = current_node(), save.base is not None
    if node is not None and not is_view and is_result_of(node, save):
        return node.name()
    if (original := save.tensor if save.original is None else save.original()) is not None:
        maker = pins.node_of(original)
        return maker.name() if maker else None
    if is_view:
        return _node_name(save.function) if save.is_result else "AsStridedBackward0"
    if write := next((write for write in reversed(save.log.writes if save.log else []) if write.tracked), None):
        is_partial = write.is_view or write.access.operation == "__setitem__"
        return "torch::autograd::CopySlices" if is_partial else _node_name(write.function)
    return save.producer[1] if save.producer else None


def _node_name(function: object) -> str:
    """For a node that is out of reach. Nodes are named after their operation."""
    return name_of(function).title().replace("_", "") + "Backward0"
