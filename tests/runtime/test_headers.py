"""The C++ headers against PyTorch, on each instruction set that this machine can run or emulate."""

import platform
import shutil
import subprocess
from pathlib import Path

import pytest
import torch

import burnish

INCLUDE = Path(burnish.__file__).parent / "runtime" / "include"
ON_X86 = platform.machine() == "x86_64"
HAS_AVX512 = torch.backends.cpu.get_cpu_capability() == "AVX512"
AVX512 = ["g++", "-march=skylake-avx512"]
# The compiler, the emulator, and whether this machine's processor suits them.
TARGETS = {
    "native": (["g++", "-march=native"], [], True),
    "clang": (["clang++", "-march=native"], [], True),
    "sse2": (["g++", "-march=x86-64"], [], ON_X86),
    "avx2": (["g++", "-march=native", "-DBURNISH_MOST_LANES=8"], [], HAS_AVX512),
    "avx512": (AVX512, [], HAS_AVX512),
    "neon": (["aarch64-linux-gnu-g++", "-static"], ["qemu-aarch64"], True),
}
DTYPES = {
    "float": torch.float32,
    "bf16": torch.bfloat16,
    "f16": torch.float16,
    "int8_t": torch.int8,
    "uint8_t": torch.uint8,
    "int16_t": torch.int16,
    "int32_t": torch.int32,
    "int64_t": torch.int64,
    "bool": torch.bool,
}
EDGES = [0.0, 1e-45, 1e-38, 0.5, 0.625, 0.875, 1.0, 1.5, 2.5, 88.72, 88.73, 103.9, 104.1, 65519.0, 65520.0, 3.4e38]


def build(compiler, program):
    source = Path(__file__).with_name("header_probe.cpp")
    flags = ["-std=c++17", "-O1", "-fwrapv", "-Wall", "-Werror", f"-I{INCLUDE}"]
    subprocess.run([*compiler, *flags, source, "-o", program], check=True)


class Probe:
    def __init__(self, command):
        self.command = command

    def raw(self, name, *operands):
        data = b"".join(torch.as_tensor(x).flatten().view(torch.uint8).numpy().tobytes() for x in operands)
        return subprocess.run([*self.command, name], input=data, stdout=subprocess.PIPE, check=True).stdout

    def __call__(self, name, dtype, *operands):
        """Two rows of results: from vectors, and from scalars."""
        return torch.frombuffer(bytearray(self.raw(name, len(operands[0]), *operands)), dtype=dtype).view(2, -1)

    def expect(self, name, expected, *operands):
        got = self(name, expected.dtype, *operands)
        torch.testing.assert_close(got, expected.expand(2, -1), rtol=0, atol=0, equal_nan=True, msg=name)


@pytest.fixture(scope="module", params=TARGETS)
def probe(request, tmp_path_factory):
    compiler, emulator, suits = TARGETS[request.param]
    if not suits or not all(map(shutil.which, [compiler[0], *emulator])):
        pytest.skip(f"this machine cannot build and run for {request.param}")
    program = tmp_path_factory.mktemp("probe") / "probe"
    build(compiler, program)
    return Probe([*emulator, program])


def values(name):
    """An odd number of values of every magnitude, and the edges."""
    if name == "bool":
        return torch.rand(101) < 0.5
    if name == "float":
        edges = torch.tensor([*EDGES, torch.inf, torch.nan])
        anything = torch.randint(-(2**31), 2**31, (20_001,)).int().view(torch.float32)
        return torch.cat([edges, -edges, anything, torch.randn(20_000), torch.linspace(-110, 110, 10_000)])
    limits = torch.iinfo(DTYPES[name])
    anything = torch.randint(limits.min, limits.max, (1001,))
    return torch.cat([torch.tensor([limits.min, limits.max]), torch.arange(-70, 70), anything]).to(DTYPES[name])


def pairs(name):
    return torch.cartesian_prod(*[values(name)[:171]] * 2).T.contiguous()


@pytest.mark.skipif(not (ON_X86 and shutil.which("g++")), reason="needs g++ on x86")
def test_compiles_for_avx512(tmp_path):
    build([*AVX512, "-c"], tmp_path / "probe.o")
    assert (tmp_path / "probe.o").stat().st_size > 0


def test_functions_are_within_two_ulps(probe):
    x = values("float")
    for name in ("exp", "expm1", "log", "log1p", "tanh", "erf", "sqrt", "sin", "cos"):
        got, truth = probe(f"{name}_ float", torch.float32, x), getattr(x.double(), name)()
        nearest = truth.float()
        finite = nearest.isfinite()
        ulp = nearest.abs().nextafter(torch.tensor(torch.inf)) - nearest.abs()
        assert ((got - truth).abs() / ulp)[:, finite].max() <= 2, name
        torch.testing.assert_close(got[0, ~finite], nearest[~finite], equal_nan=True, msg=name)
        torch.testing.assert_close(got[0], got[1], rtol=0, atol=0, equal_nan=True, msg=name)
        assert torch.equal(got[0, finite].signbit(), nearest[finite].signbit()), name


def test_the_quick_exponential_is_within_two_ulps_until_it_vanishes(probe):
    x = -values("float").abs()
    got, truth = probe("fade_ float", torch.float32, x), x.double().exp().where(~(x < -87), 0)
    torch.testing.assert_close(got.double(), truth.expand(2, -1), rtol=2**-22, atol=0, equal_nan=True)


def test_rounding_is_exact(probe):
    x = values("float")
    x = x[~x.isnan()]
    for name in ("floor", "ceil", "trunc", "round"):
        bits = probe(f"{name}_ float", torch.int32, x)
        assert (bits == getattr(x, name)().view(torch.int32)).all(), name


def test_pow_and_fmod(probe):
    x, y = pairs("float")
    for name in ("pow", "fmod"):
        expected = getattr(torch, name)(x.double(), y.double()).float().expand(2, -1)
        got = probe(f"{name}_ float", torch.float32, x, y)
        torch.testing.assert_close(got, expected, rtol=3e-7, atol=2e-45, equal_nan=True)


@pytest.mark.parametrize("kind", ["float", "int32_t", "int64_t"])
def test_comparisons_and_casts(probe, kind):
    x, y = pairs(kind)
    for name in ("lt", "le", "eq", "ne", "maximum", "minimum"):
        probe.expect(f"{name} {kind}", getattr(torch, name)(x, y), x, y)
    x, flags = values(kind), values("bool")
    probe.expect(f"abs_ {kind}", x.abs(), x)
    probe.expect(f"from_bool<{kind}> bool", flags.to(x.dtype), flags)
    probe.expect("logical_not bool", ~flags, flags)
    x = x[x.abs() < 2**31] if kind == "float" else x
    for other in ("float", "int32_t", "int64_t"):
        probe.expect(f"to<{other}> {kind}", x.to(DTYPES[other]), x)


@pytest.mark.parametrize("kind", ["int32_t", "int64_t"])
def test_integer_arithmetic_never_traps(probe, kind):
    x, y = pairs(kind)
    probe.expect(f"shift_left {kind}", x << y, x, y)
    probe.expect(f"shift_right {kind}", x >> y, x, y)
    defined = (y != 0) & ((y != -1) | (x != x.min()))
    a, b = x[defined], y[defined]
    expected = {"trunc_div": a.div(b, rounding_mode="trunc"), "trunc_mod": a.fmod(b)}
    for name, result in expected.items():
        assert (probe(f"{name} {kind}", x.dtype, x, y)[:, defined] == result).all(), name


@pytest.mark.parametrize("storage", ["bf16", "f16", "int8_t", "uint8_t", "int16_t"])
def test_storage_types(probe, storage):
    dtype = DTYPES[storage]
    kind = "float" if dtype.is_floating_point else "int32_t"
    every = torch.arange(2**16 + 3).short().view(dtype)
    probe.expect(f"load {storage}", every.to(DTYPES[kind]), every)
    x = values(kind)
    if dtype.is_floating_point:
        x = torch.cat([x, (every[1:].float() + every[:-1].float()) / 2])  # every tie
    probe.expect(f"store {storage}", x.to(dtype), x)
    probe.expect(f"narrow<{storage}> {kind}", x.to(dtype).to(x.dtype), x)


@pytest.mark.parametrize("storage", ["float", "bf16", "f16", "int8_t", "int64_t", "bool"])
def test_gather_and_scatter(probe, storage):
    table, offsets, on = torch.randint(-1, 3, (53,)).to(DTYPES[storage]), torch.randperm(53), torch.rand(53) < 0.7
    gathered, scattered = probe(f"indirect {storage}", table.dtype, table, offsets.where(on, -(2**40)))
    assert torch.equal(gathered, table[offsets] * on)
    assert torch.equal(scattered, table * on[offsets.argsort()])


def test_lanes(probe):
    iota, *rows = [[int(word) for word in line.split()] for line in probe.raw("lanes").splitlines()]
    n = len(iota)
    assert iota == list(range(n))
    assert rows[:3] == [[*iota[1:], 0], iota[n // 2 :] + iota[: n // 2], [0] * (n - 1) + [-1]]
    assert rows[3:6] == [[0] * n, [-1] * 3 + [0] * (n - 3), [-1] * n]
    assert rows[6:] == [[value] * n for value in (0, 0, -1, 1, 0, 3)]


def test_dot(probe):
    shapes = [(rows, 150, 7) for rows in range(1, 10)] + [(128, 33, 64), (13, 256, 1), (17, 1, 130), (3, 16, 0)]
    for accumulate, (rows, columns, depth) in enumerate(shapes):
        a, b = torch.randn(rows, depth), torch.randn(depth, columns)
        result = probe.raw("dot", rows, columns, depth, accumulate % 2, a, b)
        got = torch.frombuffer(bytearray(result), dtype=torch.float32).view(rows, columns)
        torch.testing.assert_close(got, (a.double() @ b.double() + 100 * (accumulate % 2)).float(), rtol=0, atol=5e-5)


@pytest.mark.parametrize(("step", "storage"), [(2, "float"), (3, "float"), (4, "bf16"), (2, "int64_t")])
def test_strided_moves(probe, step, storage):
    lanes = len(probe.raw("lanes").splitlines()[0].split())
    source = torch.arange(1, step * lanes + 1).to(DTYPES[storage])
    got = torch.frombuffer(bytearray(probe.raw(f"strided {step} {storage}", source)), dtype=source.dtype)
    assert torch.equal(got, torch.cat([source[: step * n - less] for n in range(1, lanes + 1) for less in (0, 1)] * 2))


@pytest.mark.parametrize(("rows", "taps"), [(1, 3), (15, 200)])
def test_slide(probe, rows, taps):
    for results in (1, 16, 95, 251):
        weights, pixels = (torch.randint(-4, 5, shape).float() for shape in ((rows, taps), (results + taps - 1,)))
        result = probe.raw(f"slide {rows} {taps}", len(pixels), weights, pixels)
        got = torch.frombuffer(bytearray(result), dtype=torch.float32).view(rows, results)
        assert torch.equal(got, weights @ pixels.unfold(0, taps, 1).T)
