"""Where the user's code is right now, noted without reading any source."""

from __future__ import annotations

import weakref
from types import CodeType, FrameType
from typing import Any, NamedTuple

import torch

from inplace_check.sources.ownership import Owner, owners

Instruction = tuple[CodeType, int]

_MODULE_CALL = torch.nn.Module._call_impl.__code__
_USER, _TORCH, _SHELL = Owner.USER, Owner.TORCH, Owner.SHELL
_new = tuple.__new__


class Place(NamedTuple):
    """The user's frames, innermost first, the library line below them, and the running module with its root."""

    frames: list[Instruction]
    library: Instruction | None
    module: weakref.ref[torch.nn.Module] | None
    root_module: weakref.ref[torch.nn.Module] | None

    @property
    def key(self) -> tuple[int, ...]:
        """Equal for the repeats of a loop. Code objects hash slowly, and compare equal across files."""
        instructions = [*self.frames, self.library] if self.library else self.frames
        return tuple(number for code, lasti in instructions for number in (id(code), lasti))


def capture(frame: FrameType | None) -> Place:
    frames: list[Instruction] = []
    in_torch = in_package = innermost_call = outermost_call = None
    while frame is not None:
        code = frame.f_code
        owner = owners[code.co_filename]
        if owner is _USER:
            frames.append((code, frame.f_lasti))
            if code.co_name == "<module>":
                break
        elif owner is _SHELL:
            break
        elif code is _MODULE_CALL:
            outermost_call = frame
            innermost_call = innermost_call or frame
        elif owner and not frames:
            if owner is _TORCH:
                in_torch = in_torch or (code, frame.f_lasti)
            else:
                in_package = in_package or (code, frame.f_lasti)
        frame = frame.f_back
    module = root = None
    if innermost_call is not None and outermost_call is not None:
        module = root = weakref.ref(innermost_call.f_locals["self"])
        if outermost_call is not innermost_call:
            root = weakref.ref(outermost_call.f_locals["self"])
    return _new(Place, (frames, in_package or in_torch, module, root))


def running_optimizer(frame: FrameType | None) -> Any:
    """The optimizer whose `step` is on the stack. PyTorch wraps every subclass's `step` in the same function."""
    while frame is not None:
        if frame.f_code.co_qualname == "Optimizer.profile_hook_step.<locals>.wrapper":
            return frame.f_locals["args"][0]
        frame = frame.f_back
    return None


def user_frames(frame: FrameType | None) -> list[FrameType]:
    """The frames that `capture` notes, in the same order."""
    frames = []
    while frame is not None and owners[frame.f_code.co_filename] is not _SHELL:
        if owners[frame.f_code.co_filename] is _USER:
            frames.append(frame)
            if frame.f_code.co_name == "<module>":
                break
        frame = frame.f_back
    return frames
