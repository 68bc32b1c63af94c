"""What a failed cell leaves behind in autograd: graphs that no backward pass can use, and partial gradients."""

from __future__ import annotations

import torch

from inplace_check.recording import internals
from inplace_check.replay.inspection import grad_of


def is_leftover(tensor: torch.Tensor, born_after: int) -> bool:
    """Whether the tensor's history was written by the failed cell."""
    try:
        node = tensor.grad_fn
    except RuntimeError:  # A view that PyTorch refuses to use since its base was written.
        return True
    return node is not None and internals.sequence_number(node) >= born_after


def clear_grad(leaf: torch.Tensor) -> None:
    """Parameters get None, as from `zero_grad()`. Other leaves get zeros, as their code may call `x.grad.zero_()`."""
    grad = grad_of(leaf)
    if grad is not None:
        leaf.grad = None if isinstance(leaf, torch.nn.Parameter) else torch.zeros_like(grad)
