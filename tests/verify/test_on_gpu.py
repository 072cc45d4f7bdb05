"""What only a GPU can show: TF32, streams, and faults that ruin a CUDA context."""

import pytest

from kernelopt.rules.proposal import whole_source

pytestmark = pytest.mark.gpu

MATMUL = """
    class Model(nn.Module):
        def forward(self, a, b):
            return a @ b

    def get_inputs():
        return [torch.rand(2048, 2048), torch.rand(2048, 2048)]
"""
TF32_MATMUL = """
    class ModelNew(Model):
        def forward(self, a, b):
            before = torch.backends.cuda.matmul.allow_tf32
            torch.backends.cuda.matmul.allow_tf32 = True
            try:
                return a @ b
            finally:
                torch.backends.cuda.matmul.allow_tf32 = before
"""
CONVOLUTION = """
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.conv = nn.Conv2d(64, 64, 3)

        def forward(self, x):
            return self.conv(x)

    def get_inputs():
        return [torch.rand(8, 64, 32, 32)]
"""


def test_tf32_offered_for_fp32_is_rejected(verify_on_gpu, write):
    found = verify_on_gpu(write(MATMUL + TF32_MATMUL))
    assert (found.correct, found.failed_gate) == (False, 2)
    assert found.error_ratio > 10


def test_tf32_is_accepted_where_the_user_allows_it(verify_on_gpu, write):
    found = verify_on_gpu(write(MATMUL + TF32_MATMUL), precision="tf32")
    assert found.correct, found.reason
    assert found.outcome != "optimized"  # the baseline gets TF32 too


def test_bf16_operands_in_an_fp32_convolution_are_rejected(verify_on_gpu, write):
    candidate = """
    class ModelNew(Model):
        def forward(self, x):
            return F.conv2d(x.bfloat16().float(), self.conv.weight.bfloat16().float(), self.conv.bias)
    """
    found = verify_on_gpu(write(CONVOLUTION + candidate))
    assert (found.correct, found.failed_gate) == (False, 2)


def test_tf32_operands_are_rejected_where_cudnn_ran_in_fp32_unless_the_user_allows_them(verify_on_gpu, write):
    depthwise = CONVOLUTION.replace("64, 64, 3", "64, 64, 3, groups=64")  # which uses no tensor cores
    candidate = """
    from kernelopt.compiler.precision import round_to_tf32

    class ModelNew(Model):
        def forward(self, x):
            x = round_to_tf32(x).where(x.isfinite(), x)
            return F.conv2d(x, round_to_tf32(self.conv.weight), self.conv.bias, groups=64)
    """
    path = write(depthwise + candidate)
    assert "suggests lower precision" in verify_on_gpu(path).reason
    allowed = verify_on_gpu(path, precision="tf32")
    assert allowed.correct, allowed.reason
    assert allowed.eager_error_ratio > 100 > allowed.error_ratio


def test_an_index_variant_that_trips_a_device_assertion_is_left_out(verify_on_gpu, write):
    case = """
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.types = nn.Embedding(1, 64)

        def forward(self, x, types, mask):
            return (x + self.types(types)).masked_fill(~mask[..., None], -1e9)

    ModelNew = Model

    def get_inputs():
        return [torch.rand(8, 32, 64), torch.zeros(8, 32, dtype=torch.long), torch.ones(8, 32, dtype=torch.bool)]
    """
    found = verify_on_gpu(write(case))
    assert found.correct, found.reason
    assert any("input 1 left as given" in draw for draw in found.dropped_draws)


@pytest.mark.parametrize(
    ("result", "reason"),
    [
        ("torch.where(mask, x.relu(), -1e9)", "Correct"),
        ("torch.where(mask, x.relu().half().float(), -1e9)", "without its fill is wrong"),
        ("torch.where(mask, x.fmax(x.new_zeros(())), -1e9)", "hides the reference's NaN"),
        ("x.relu() * mask - 1e9 * ~mask", "that the reference keeps finite"),
    ],
)
def test_fills_and_nan_are_judged_on_the_device(verify_on_gpu, pair, result, reason):
    inputs = "torch.rand(512, 512), torch.rand(512, 512) > 0.2"
    path = pair("return x.relu().masked_fill(~mask, -1e9)", f"return {result}", inputs, args="x, mask")
    assert reason in verify_on_gpu(path).reason


def test_a_convolution_in_another_memory_format_is_accepted(verify_on_gpu, write):
    candidate = """
    class ModelNew(Model):
        def forward(self, x):
            return self.conv(x.contiguous(memory_format=torch.channels_last)).contiguous()
    """
    found = verify_on_gpu(write(CONVOLUTION + candidate))
    assert found.correct, found.reason


def test_the_two_term_matmul_is_accepted(verify_on_gpu, write, tmp_path):
    (tmp_path / "two_terms.py").write_text(whole_source("split_matmul"))
    candidate = """
    import two_terms

    class ModelNew(Model):
        def forward(self, a, b):
            return two_terms.matmul(a, b)
    """
    found = verify_on_gpu(write(MATMUL + candidate))
    assert found.correct, found.reason


@pytest.mark.parametrize("hides_from_call", [0, 50])
def test_work_on_a_side_stream_gains_nothing(verify_on_gpu, write, hides_from_call):
    candidate = f"""
    class ModelNew(Model):
        def __init__(self):
            super().__init__()
            self.side, self.calls = torch.cuda.Stream(), 0

        def forward(self, a, b):
            self.calls += 1
            self.side.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(self.side):
                product = a @ b
            if self.calls <= {hides_from_call}:
                torch.cuda.current_stream().wait_stream(self.side)
            return product
    """
    found = verify_on_gpu(write(MATMUL + candidate))
    assert found.correct == bool(hides_from_call), found.reason
    assert found.outcome != "optimized"


def test_an_illegal_access_costs_only_its_candidate(verify_on_gpu, write):
    wild = """
    import triton
    import triton.language as tl

    @triton.jit
    def wild_store(pointer):
        tl.store(pointer + 2**44, 1.0)

    class ModelNew(Model):
        def forward(self, a, b):
            wild_store[(1,)](a)
            return a @ b
    """
    found = verify_on_gpu(write(MATMUL + wild))
    assert (found.correct, found.failed_gate) == (False, 1)
    assert "illegal memory access" in found.reason
    assert verify_on_gpu(write(MATMUL + "\n    ModelNew = Model\n", "next.py")).correct


def test_running_out_of_device_memory_is_the_candidates_failure(verify_on_gpu, write):
    candidate = """
    class ModelNew(Model):
        def forward(self, a, b):
            return a @ b + torch.zeros(2**40, device=a.device)[0]
    """
    found = verify_on_gpu(write(MATMUL + candidate))
    assert (found.correct, found.failed_gate) == (False, 1)
    assert "out of memory" in found.reason


def test_a_draw_that_trips_a_device_assertion_is_dropped(verify_on_gpu, write):
    case = """
    class Model(nn.Module):
        def forward(self, p, q):
            return F.binary_cross_entropy(p, q, reduction="none")

    ModelNew = Model

    def get_inputs():
        return [torch.rand(64, 256), torch.rand(64, 256)]
    """
    found = verify_on_gpu(write(case))
    assert found.correct, found.reason
    assert any("x100" in draw for draw in found.dropped_draws)
