"""Tissue segmentation labels. This module does not import torch, so reports can import it."""

from enum import IntEnum


class Tissue(IntEnum):
    """The values of a tissue image; 0 is outside the brain."""

    CSF = 1
    GRAY = 2
    WHITE = 3


TISSUE_ABBREVIATIONS = {Tissue.CSF: "CSF", Tissue.GRAY: "GM", Tissue.WHITE: "WM"}  # as in BIDS

# The subcortical nuclei are labeled 1 to 7 on the left and 8 to 14 on the right, in this order.
NUCLEUS_TYPES = (
    "thalamus",
    "caudate",
    "putamen",
    "pallidum",
    "accumbens",
    "hippocampus",
    "amygdala",
)
NUCLEUS_NAMES = tuple(f"{side} {name}" for side in ("left", "right") for name in NUCLEUS_TYPES)
