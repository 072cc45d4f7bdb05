"""A gated, transposed copy in Helion, pinned to a first guess at a configuration."""

import helion
import helion.language as hl
import torch


@helion.kernel(config=helion.Config(block_sizes=[4, 16]))
def gated_transpose(x: torch.Tensor, gate: torch.Tensor) -> torch.Tensor:
    rows, columns = x.shape
    out = torch.empty([columns, rows], dtype=x.dtype, device=x.device)
    for down, across in hl.tile([rows, columns]):
        out[across, down] = (x[down, across] * torch.sigmoid(gate[down, across])).T
    return out


def run(x: torch.Tensor, gate: torch.Tensor) -> torch.Tensor:
    return gated_transpose(x, gate)


def reference(x: torch.Tensor, gate: torch.Tensor) -> torch.Tensor:
    return (x * gate.sigmoid()).T.contiguous()


def get_inputs() -> list[torch.Tensor]:
    return [torch.randn(4096, 4096), torch.randn(4096, 4096)]


if __name__ == "__main__":
    inputs = [tensor.cuda() for tensor in get_inputs()]
    torch.testing.assert_close(run(*inputs), reference(*inputs))
    print("run() agrees with reference()")
