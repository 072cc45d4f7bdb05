"""Plain text: decoding a user's file, and shortening a message."""

import io
import json


def decoded(data: bytes, errors: str = "strict") -> str:
    """UTF-8, 16 or 32, with or without a byte-order mark. Every line then ends in a line feed."""
    return io.TextIOWrapper(io.BytesIO(data), json.detect_encoding(data), errors).read()


def shortened(text: str, width: int) -> str:
    """With a mark where it was cut."""
    return text if len(text) <= width else f"{text[: width - 3]}..."
