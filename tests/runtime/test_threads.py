import pytest
import torch

from burnish.runtime import threads


@pytest.mark.parametrize(
    ("groups", "files", "cores"),
    [
        ("0::/", {"cpu.max": "max 100000"}, None),
        ("0::/", {"cpu.max": "250000 100000"}, 2),
        ("0::/", {"cpu.max": "5000 100000"}, 1),
        ("0::/pod/box", {"pod/cpu.max": "300000 100000", "pod/box/cpu.max": "800000 100000"}, 3),
        ("0::/the/hosts/path", {"cpu.max": "400000 100000"}, 4),
        ("3:cpu,cpuacct:/box", {"cpu/box/cpu.cfs_quota_us": "200000", "cpu/box/cpu.cfs_period_us": "100000"}, 2),
        ("3:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, None),
        ("3:cpuset:/box\n0::/", {"box/cpu.max": "100000 100000"}, None),
        ("nonsense", {}, None),
    ],
)
def test_the_quota_is_the_least_of_a_group_and_those_above_it(tmp_path, groups, files, cores):
    texts = {"proc/self/cgroup": groups} | {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in texts.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert threads.quota(tmp_path) == cores


def test_the_limit_lasts_as_long_as_the_call(monkeypatch):
    monkeypatch.setattr(threads, "quota", lambda: 1)
    before = torch.get_num_threads()
    torch.set_num_threads(3)
    try:
        assert threads.limited(torch.get_num_threads)() == 1 and torch.get_num_threads() == 3
        with pytest.raises(ZeroDivisionError):
            threads.limited(lambda: 1 / 0)()
        assert torch.get_num_threads() == 3
    finally:
        torch.set_num_threads(before)
