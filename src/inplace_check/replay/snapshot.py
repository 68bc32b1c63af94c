"""The state of everything reachable, which can be put back in place any number of times."""

from __future__ import annotations

import array
import functools
import io
import random
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch

from inplace_check.recording import internals
from inplace_check.replay.inspection import attributes_of, collector_paused
from inplace_check.replay.reachable import Reachable
from inplace_check.replay.tensors import TensorState, keep_arrays, keep_storages
from inplace_check.replay.vault import Vault

_Restorer = Callable[[], Any]


class Snapshot:
    def __init__(self, objects: Reachable, vault: Vault) -> None:
        self.objects = objects
        self.vault = vault
        with internals.unwatched(), collector_paused():
            tensors = objects.of_type(torch.Tensor)
            states = [TensorState(tensor) for tensor in tensors]
            self.storage_ids = keep_storages(states, vault)
            self._restorers: list[_Restorer] = [
                *_classes_and_tables(objects),
                *(holder.restore for holder in objects.holders),
                *(state.restore for state in states),
                *(state.restore_grad for state in states),
                vault.restore,
                *keep_arrays(objects.of_type(np.ndarray), vault),
                *_native_states(objects),
            ]

    def restore(self) -> None:
        """One object that cannot be restored does not cost the others."""
        failures = []
        with internals.unwatched():
            for restore in self._restorers:
                try:
                    restore()
                except Exception as error:
                    failures.append(error)
        if failures:
            raise failures[0]


def _classes_and_tables(objects: Reachable) -> Iterator[_Restorer]:
    """Lazy layers and parametrizations change an object's class, and `__setstate__` may swap its whole table."""
    for kind, values in objects.by_type():
        if kind.__dictoffset__ and kind.__module__ != "builtins" and not issubclass(kind, type):
            tables = [(value, table) for value in values if (table := attributes_of(value)) in objects]
            yield functools.partial(_restore_classes_and_tables, kind, tables)


def _restore_classes_and_tables(kind: type, tables: list[tuple[Any, Any]]) -> None:
    for value, table in tables:
        if type(value) is not kind:
            object.__setattr__(value, "__class__", kind)
        if attributes_of(value) is not table:
            object.__setattr__(value, "__dict__", table)


def _native_states(objects: Reachable) -> Iterator[_Restorer]:
    for generator in objects.of_type(random.Random):
        if not isinstance(generator, random.SystemRandom):
            yield functools.partial(generator.setstate, generator.getstate())
    for generator in objects.of_type((torch.Generator, np.random.RandomState)):
        state = generator.get_state(legacy=False) if hasattr(generator, "rand") else generator.get_state()
        yield functools.partial(generator.set_state, state)
    generators = objects.of_type(np.random.Generator)
    for bits in (*objects.of_type(np.random.BitGenerator), *(generator.bit_generator for generator in generators)):
        yield functools.partial(setattr, bits, "state", bits.state)
    for buffer in objects.of_type((bytearray, array.array)):
        yield functools.partial(_restore_buffer, buffer, buffer[:])
    for stream in objects.of_type((io.StringIO, io.BytesIO)):
        if not stream.closed:
            yield functools.partial(_restore_stream, stream, stream.getvalue(), stream.tell())
    for module in objects.of_type(torch.jit.ScriptModule):
        yield functools.partial(setattr, module, "training", module.training)


def _restore_buffer(buffer: Any, contents: Any) -> None:
    if buffer != contents:
        buffer[:] = contents


def _restore_stream(stream: Any, contents: Any, position: int) -> None:
    if stream.getvalue() != contents:
        stream.seek(0)
        stream.truncate()
        stream.write(contents)
    stream.seek(position)
