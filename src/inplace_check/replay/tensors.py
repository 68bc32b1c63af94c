"""Saves and restores tensors and arrays in place."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterable

import numpy as np
import torch

from inplace_check.recording import internals
from inplace_check.replay.inspection import grad_of
from inplace_check.replay.vault import Vault


def has_history(tensor: torch.Tensor) -> bool:
    try:
        return not tensor.is_leaf
    except RuntimeError:  # A view that PyTorch refuses to use since its base was written.
        return True


def storage_of(tensor: torch.Tensor) -> torch.UntypedStorage | None:
    """None for sparse, meta, lazy and wrapper tensors, which have no memory of their own."""
    with contextlib.suppress(RuntimeError, ValueError):
        storage = tensor.untyped_storage()
        return storage if storage.data_ptr() else None
    return None


class TensorState:
    """All of a tensor but the bytes in its memory, which several tensors may share."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self.tensor = tensor
        self.storage = storage_of(tensor)
        self.is_sparse = tensor.layout != torch.strided and not tensor.is_nested
        self.data = tensor.data.clone() if self.is_sparse else tensor.data
        self.layout = _layout_of(tensor)
        self.version = internals.version_of(tensor)
        self.was_leaf = not has_history(tensor)
        self.requires_grad = tensor.requires_grad
        self.grad = grad_of(tensor)
        self.hooks = internals.hook_tables(tensor)

    def restore(self) -> None:
        tensor = self.tensor
        is_base_leaf = self.was_leaf and internals.base_of(tensor) is None
        lost_hooks = is_base_leaf and has_history(tensor)
        if lost_hooks:
            tensor.detach_()
        if self.is_sparse:
            self._restore_sparse()
        elif _layout_of(tensor) != self.layout or storage_of(tensor) is not self.storage:
            if is_base_leaf:
                tensor.requires_grad = False
            tensor.data = self.data
        if is_base_leaf and tensor.requires_grad != self.requires_grad:
            tensor.requires_grad = self.requires_grad
        if self.version is not None and internals.version_of(tensor) != self.version:
            internals.set_version(tensor, self.version)
        for before, now in zip(self.hooks, internals.hook_tables(tensor), strict=True):
            if before is None and now:
                now.clear()
        if lost_hooks:
            internals.reattach_hooks(tensor)

    def restore_grad(self) -> None:
        """Comes after `restore` of all tensors, since a gradient must have its tensor's shape and type."""
        if grad_of(self.tensor) is not self.grad:
            self.tensor.grad = self.grad

    def _restore_sparse(self) -> None:
        if internals.version_of(self.tensor) == self.version:
            return
        if self.tensor.is_sparse:
            self.tensor.data = self.data.clone()
        else:
            self.tensor.resize_as_sparse_(self.data).copy_(self.data)


def keep_storages(states: Iterable[TensorState], vault: Vault) -> set[int]:
    """Returns the ids of the storages."""
    storages = {id(state.storage): state.storage for state in states if state.storage is not None}
    for storage in storages.values():
        vault.keep(functools.partial(_bytes_of, storage, storage.nbytes()))
    return set(storages)


def keep_arrays(arrays: Iterable[np.ndarray], vault: Vault) -> list[Callable[[], None]]:
    """Returns what restores the few arrays that are not one block of memory."""
    restorers: list[Callable[[], None]] = []
    for array in arrays:
        # The walk also finds the array or tensor that this one is a view of.
        is_view = isinstance(array.base, torch.Tensor) or (
            isinstance(array.base, np.ndarray) and array.base.flags.writeable
        )
        if is_view or is_mapped(array) or not array.flags.writeable or array.dtype == object or not array.nbytes:
            continue
        plain = np.asarray(array)
        if plain.flags.forc and not plain.dtype.hasobject:
            vault.keep(functools.partial(torch.from_numpy, plain.reshape(-1, order="A").view(np.uint8)))
        else:
            restorers.append(functools.partial(np.copyto, plain, plain.copy()))
    return restorers


def is_mapped(array: np.ndarray) -> bool:
    """Whether writing the array writes a file."""
    return isinstance(array, np.memmap) and array.mode in ("r+", "w+")


def _layout_of(tensor: torch.Tensor) -> tuple[object, ...]:
    if tensor.is_nested or tensor.layout != torch.strided:
        return ()
    size = torch.Tensor.size(tensor)  # A lazy parameter refuses to tell its `shape`.
    return size, tensor.stride(), tensor.storage_offset(), tensor.dtype, tensor.device


def _bytes_of(storage: torch.UntypedStorage, size: int) -> torch.Tensor:
    if storage.nbytes() < size:
        storage.resize_(size)
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
