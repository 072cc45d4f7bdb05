"""Replays a function as a CUDA graph. Inputs are copied in, results are copied out, and weights are read in place."""

from collections.abc import Callable
from typing import Any

import torch

_MOST_RECORDINGS = 4  # each holds memory


def cuda_graphed(function: Callable[..., Any], inputs: int) -> Callable[..., Any]:
    """`function` takes that many inputs and then weights, always of the same shapes, strides and types."""
    recordings: dict[Any, tuple[Any, list[torch.Tensor], Any]] = {}

    def call(*tensors: torch.Tensor) -> Any:
        stream, capturing = torch.cuda.current_stream(), torch.cuda.graph.default_capture_stream
        is_here = tensors[0].device == stream.device == (capturing or stream).device
        if not is_here or torch.cuda.is_current_stream_capturing():
            return function(*tensors)
        key = (stream.cuda_stream, torch.is_inference_mode_enabled(), *[x.data_ptr() for x in tensors[inputs:]])
        if recording := recordings.pop(key, None):  # taken out, so that no other caller uses its buffers meanwhile
            graph, buffers, recorded = recording
            for buffer, tensor in zip(buffers, tensors, strict=False):
                buffer.copy_(tensor)
            graph.replay()
            results = recorded.clone() if torch.is_tensor(recorded) else [each.clone() for each in recorded]
        else:
            buffers = [tensor.clone() for tensor in tensors[:inputs]]
            results = function(*buffers, *tensors[inputs:])  # first, since nothing can be compiled while recording
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph, capture_error_mode="thread_local"):
                recorded = function(*buffers, *tensors[inputs:])
            results = results.clone() if torch.is_tensor(results) else [each.clone() for each in results]
            if len(recordings) >= _MOST_RECORDINGS:
                recordings.clear()
        recordings[key] = graph, buffers, recorded
        return results

    return call
