import pytest

from burnish.core.assessment import Launched
from burnish.judge.solutions import timeline


def span(name, start, length, category="cpu_op", thread=1, **args):
    return {"ph": "X", "cat": category, "name": name, "tid": thread, "ts": start, "dur": length, "args": args}


def launch(name, operator=None, call="cudaLaunchKernel", number=1, length=2.0, category="kernel"):
    link = {"correlation": number} | ({"External id": number} if operator else {})
    resources = {"registers per thread": 32, "shared memory": 512} if category == "kernel" else {}
    events = [span(call, 1, 1, "cuda_runtime", **link), span(name, 50, length, category, 7, **link, **resources)]
    return events + [span(operator, 0, 5, **{"External id": number})] * bool(operator)


@pytest.mark.parametrize(
    ("events", "is_own"),
    [
        (launch("softmax_rows(float const*, float*)"), True),
        (launch("softmax_rows", "mine::softmax"), True),
        (launch("softmax_rows", "SoftmaxFunction"), True),
        (launch("softmax_rows", "softmax_rows"), True),  # written by hand, and called under torch.compile
        (launch("softmax_rows", call="cudaGraphLaunch"), True),
        (launch("void cutlass::Kernel<cutlass::gemm::kernel::Gemm<float>>()"), True),
        (launch("triton_poi_fused_add_0"), True),  # copied from Inductor's output
        (launch("triton_poi_fused_add_0", "triton_poi_fused_add_0"), False),
        (launch("triton_red_fused_sum_1", call="cudaGraphLaunch"), False),
        (launch("some_kernel", "aten::mm"), False),
        (launch("nvjet_tst_128x256", "mine::matmul"), False),
        (launch("void at::native::reduce_kernel<512>()", call="cudaGraphLaunch"), False),
        (launch("Memset (Device)", category="gpu_memset"), False),
    ],
)
def test_whose_a_kernel_is(events, is_own):
    assert [kernel.is_own for kernel in timeline.kernels([{"ph": "M", "name": "process_name"}, *events])] == [is_own]


def test_a_kernel_called_kernel_gets_its_name_back():
    assert timeline.kernels(launch("Kernel"))[0].name == "kernel"


def test_launches_are_grouped_with_the_costliest_first():
    events = launch("mine", number=1) + launch("mine", number=2) + launch("gemm", "aten::mm", number=3, length=12.0)
    kernels = timeline.grouped(timeline.kernels(events))
    assert kernels == (Launched("gemm", False, 1, 12e-6, 32, None, 512), Launched("mine", True, 2, 4e-6, 32, None, 512))
    assert timeline.own_share(kernels) == pytest.approx(0.25)
    assert timeline.own_share(()) is None


def test_an_own_call_is_not_credited_with_the_operators_that_it_calls():
    events = [
        span("Torch-Compiled Region", 0, 1000),
        span(timeline.OWN + "extension.forward", 10, 100, "user_annotation"),
        span("aten::linear", 20, 70),
        span("aten::addmm", 25, 60),
        span("aten::neg", 30, 1, thread=2),
        span(timeline.INTERPRETED + "kernel", 110, 50, "user_annotation"),
        span("aten::copy_", 120, 5),
        span(timeline.GENERATED + "kernel.kernel", 200, 8, "user_annotation"),
        span("mine::op", 300, 4),
    ]
    assert [(call.name, call.is_own, round(call.seconds * 1e6)) for call in timeline.calls(events)] == [
        ("extension.forward", True, 30),
        ("aten::linear", False, 70),
        ("kernel", True, 50),
        ("kernel.kernel", False, 8),
        ("mine::op", True, 4),
        ("aten::neg", False, 1),
    ]


def test_the_peak_is_the_most_held_at_one_time():
    changes = [(3, -100, 0), (1, 100, 0), (2, 50, 0), (4, 70, 0), (5, 9000, 1)]
    events = [{"name": "[memory]", "ts": t, "args": {"Bytes": size, "Device Type": kind}} for t, size, kind in changes]
    assert timeline.peak_bytes(events) == 150
