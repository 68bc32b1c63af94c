"""Which elements a save or a write touched, worked out from indices and never from values."""

from inplace_check.diagnosis.regions.overlap import Overlap, covers, first_overlap

__all__ = ["Overlap", "covers", "first_overlap"]
