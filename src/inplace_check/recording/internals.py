"""The private torch names that replays need, each behind a small function."""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.utils.data import DataLoader, dataloader

WorkerIterator = dataloader._MultiProcessingDataLoaderIter


@contextlib.contextmanager
def unwatched() -> Iterator[None]:
    """Our own tensor work: hidden from function modes, tensor subclasses and autograd."""
    with torch._C.DisableTorchFunction(), torch.no_grad():
        yield


def version_of(tensor: torch.Tensor) -> int | None:
    return None if tensor.is_inference() else tensor._version


def set_version(tensor: torch.Tensor, version: int) -> None:
    torch._C._autograd._unsafe_set_version_counter((tensor,), (version,))


def base_of(tensor: torch.Tensor) -> torch.Tensor | None:
    return tensor._base


def sequence_number(node: Any) -> int:
    return node._sequence_nr()


def same_view_of(base: torch.Tensor, view: torch.Tensor) -> torch.Tensor:
    """`view`, taken again from `base`, which is laid out like its own base. It refuses the same writes."""
    origin = torch._C._autograd._get_creation_meta(view)
    offset = view.storage_offset() - view._base.storage_offset() + base.storage_offset()  # type: ignore[union-attr]
    again = base.as_strided(view.shape, view.stride(), offset)
    if again._base is not None:
        torch._C._autograd._set_creation_meta(again, origin)
    return again


def hook_tables(tensor: torch.Tensor) -> tuple[dict[int, Any] | None, ...]:
    return tensor._backward_hooks, tensor._post_accumulate_grad_hooks


def reattach_hooks(tensor: torch.Tensor) -> None:
    """A tensor that gains a history hands its hooks to the new node; this gives them back to the leaf."""
    if tensor._backward_hooks is not None:
        tensor._backward_hooks = tensor._backward_hooks


def python_original(scripted: Any) -> Callable[..., Any] | None:
    """The function from which a TorchScript function was compiled."""
    return getattr(scripted, "_torchdynamo_inline", None)


@contextlib.contextmanager
def empty_tensors_filled() -> Iterator[None]:
    """Fills `torch.empty` with NaN, and picks repeatable kernels. The public switch would import the compiler."""
    was = torch.are_deterministic_algorithms_enabled()
    warned = torch.is_deterministic_algorithms_warn_only_enabled()
    torch._C._set_deterministic_algorithms(True, warn_only=warned or not was)
    try:
        yield
    finally:
        torch._C._set_deterministic_algorithms(was, warn_only=warned)


def iterate_without_workers(loader: DataLoader[Any]) -> Iterator[Any]:
    twin = copy.copy(loader)
    vars(twin).update(num_workers=0, persistent_workers=False, prefetch_factor=None, timeout=0, pin_memory=False)
    return dataloader._SingleProcessDataLoaderIter(twin)


def sources_of_batches(iterator: Any) -> tuple[Any, ...]:
    """What a worker iterator reads from, without its queues and processes."""
    return iterator._dataset, iterator._index_sampler, iterator._collate_fn


def restart_without_workers(iterator: Any) -> Iterator[Any]:
    """The batches of a worker iterator, from the first, made in this process."""
    dataset, sampler, collate = sources_of_batches(iterator)
    batched = iterator._auto_collation
    if isinstance(dataset, torch.utils.data.IterableDataset):
        options = (
            {"batch_size": sampler.batch_size, "drop_last": sampler.drop_last} if batched else {"batch_size": None}
        )
    else:
        options = {"batch_sampler": sampler} if batched else {"sampler": sampler, "batch_size": None}
    yield from iterate_without_workers(DataLoader(dataset, collate_fn=collate, **options))


def has_lost_a_save(node: Any) -> bool:
    """Whether a tensor that the node saved was freed or overwritten. It runs none of the user's hooks."""
    for name in (name for name in dir(type(node)) if name.startswith("_raw_saved_")):
        try:
            slots = getattr(node, name)
            hooks = [getattr(slot, "unpack_hook", None) for slot in (slots if isinstance(slots, tuple) else (slots,))]
            if all(hook is None or getattr(hook, "__module__", "").startswith("inplace_check.") for hook in hooks):
                getattr(node, "saved_tensors" if name == "_raw_saved_tensors" else name.removeprefix("_raw"), None)
        except RuntimeError:
            return True
    return False
