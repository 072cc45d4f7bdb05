"""Decoding a user's text file, whatever its Unicode encoding and line endings."""

import io
import json


def decoded(data: bytes, errors: str = "strict") -> str:
    """UTF-8, 16 or 32, with or without a byte-order mark. Every line then ends in a line feed."""
    return io.TextIOWrapper(io.BytesIO(data), json.detect_encoding(data), errors).read()
