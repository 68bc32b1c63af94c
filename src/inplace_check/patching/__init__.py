"""Makes an edit of a cell or file reach the objects that already exist, and takes it back."""

from inplace_check.patching.patch import Patch, apply
from inplace_check.patching.wording import describe

__all__ = ["Patch", "apply", "describe"]
