import os
import subprocess

import pytest

from burnish.judge.solutions.sanitizer import complaint, refusal, sanitizer

OVERRUN = """========= COMPUTE-SANITIZER
no newline after this========= Invalid __global__ write of size 4 bytes
=========     at scale+0x70 in cuda.cu:9
=========     by thread (33,0,0) in block (1,0,0)
=========     Address 0x7f0000000184 is out of bounds
=========     and is 1 bytes after the nearest allocation at 0x7f0000000000 of size 388 bytes
=========
========= ERROR SUMMARY: 31 errors
"""
RACE = """========= Error: Race reported between Write access at total+0x1a0 in cuda.cu:31
the solution prints
=========     and Read access at total+0x130 in cuda.cu:35 [64 hazards]
"""
UNSUPPORTED = "========= COMPUTE-SANITIZER\n========= Error: Device not supported.\n========= ERROR SUMMARY: 1 error\n"
FAULTY = """
__global__ void faulty(float* x) {
    __shared__ float tile[64];
    tile[threadIdx.x] = x[threadIdx.x];
    x[threadIdx.x] = tile[63 - threadIdx.x];
}
int main() { float* x; cudaMalloc(&x, 63 * 4); faulty<<<1, 64>>>(x); cudaDeviceSynchronize(); }
"""


def test_a_report_becomes_a_phrase():
    assert complaint(OVERRUN) == (
        "an invalid __global__ write of size 4 bytes at scale in cuda.cu:9 "
        "by thread (33,0,0) in block (1,0,0), which is out of bounds"
    )
    assert (
        complaint(RACE) == "a race between Write access at total in cuda.cu:31 and Read access at total in cuda.cu:35"
    )
    assert refusal(OVERRUN + RACE) is None


@pytest.mark.parametrize("printed", ["", "Invalid __global__ write", "========= ERROR SUMMARY: 0 errors", UNSUPPORTED])
def test_anything_else_is_no_complaint(printed):
    assert complaint(printed) is None


def test_a_sanitizer_that_cannot_work_says_why():
    assert refusal(UNSUPPORTED) == "Device not supported"


def test_it_is_looked_for_on_the_path_and_in_the_toolkit(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("CUDA_HOME", str(tmp_path))
    assert sanitizer("memcheck") is None
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin/compute-sanitizer").touch(0o755)
    words, environment = sanitizer("memcheck")
    assert words[:3] == [str(tmp_path / "bin/compute-sanitizer"), "--tool", "memcheck"]
    assert environment == {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}


@pytest.mark.gpu
def test_real_faults_are_found(tmp_path):
    if not sanitizer("memcheck"):
        pytest.skip("needs compute-sanitizer")
    (tmp_path / "faulty.cu").write_text(FAULTY)
    subprocess.run(["nvcc", "-arch=native", "-o", "faulty", "faulty.cu"], cwd=tmp_path, check=True)
    for tool, start in [("memcheck", "an invalid __global__ read of size 4"), ("racecheck", "a race between")]:
        words, environment = sanitizer(tool)
        done = subprocess.run(
            [*words, tmp_path / "faulty"], env=os.environ | environment, capture_output=True, text=True
        )
        if reason := refusal(done.stdout):
            pytest.skip(reason)
        assert (complaint(done.stdout) or done.stdout + done.stderr).startswith(start)
