"""Encode arrays as data URIs, so that a report needs no image file."""

import base64
import io
from typing import Any

import numpy as np
from PIL import Image

from bids_app.reports._drawing.colors import ColorScale


def encode_png(values: np.ndarray, scale: ColorScale) -> str:
    """Encode (rows, columns) values as a lossless palette PNG, which every SVG editor reads."""
    image = Image.fromarray(scale.to_indices(values))
    image.putpalette(scale.build_palette().tobytes())
    return _encode_data_uri(image, "png")


def encode_webp(intensities: np.ndarray, quality: int = 88) -> str:
    """Encode (rows, columns) or (rows, columns, 3) intensities in [0, 1] as a lossy WebP."""
    pixels = (np.nan_to_num(intensities).clip(0, 1) * 255).astype(np.uint8)
    return _encode_data_uri(Image.fromarray(pixels), "webp", quality=quality, method=1)


def _encode_data_uri(image: Image.Image, image_format: str, **options: Any) -> str:
    stream = io.BytesIO()
    image.save(stream, image_format, **options)
    return f"data:image/{image_format};base64,{base64.b64encode(stream.getvalue()).decode()}"
