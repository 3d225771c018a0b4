import json

import flashinfer_sets
import pytest
import torch

from burnish.checker.flashinfer import locate, workloads
from burnish.core.errors import BurnishError


@pytest.fixture
def files(tmp_path):
    return flashinfer_sets.write(tmp_path)


def inputs(name, **sizes):
    return locate(str(name)).define(sizes).get_inputs()


def test_a_workload_is_a_problem(files, device):
    problem = locate(str(files[0]))
    assert problem.sizes() == {"entries": 6, "picked": 3}
    definition = problem.define({"entries": 7})
    with torch.device(device):
        table, rows, scale = definition.get_inputs()
    assert (table.shape, table.dtype, table.device.type) == ((7, 8), torch.bfloat16, device)
    assert (rows.tolist(), rows.device.type, repr(scale)) == ([4, 0, 4], device, "2.0")
    assert torch.equal(definition.model(*definition.get_init_inputs())(table, rows, scale)[1], 2 * table[0])
    with torch.device("meta"):
        assert definition.get_inputs()[1].is_meta


@pytest.mark.parametrize(("choice", "entries"), [("", 6), (":1", 6), (":2", 40), (":ab34-second", 40), (":AB1", 6)])
def test_choosing_a_workload(files, choice, entries):
    problem = locate(f"{files[0]}{choice}")
    assert problem.sizes()["entries"] == entries
    assert locate(problem.name) == problem


@pytest.mark.parametrize("choice", ["0", "3", "ab", "other"])
def test_a_choice_that_is_not_one_workload(files, choice):
    with pytest.raises(BurnishError, match="from 1 to 2"):
        locate(f"{files[0]}:{choice}")


@pytest.mark.parametrize("name", ["problem.py", "runs.json/problem.py", "a.json.py", "x.jsonl"])
def test_other_names_are_not_definitions(name):
    assert locate(name) is None


@pytest.mark.parametrize(
    ("sizes", "cause"),
    [
        ({"width": 4}, "no variable axis width. It has entries, picked"),
        ({"entries": 2}, "`picked <= entries` at entries=2, picked=3"),
        ({"entries": 4}, "constraint `rows.max"),
        ({"picked": 2}, r"stored as torch.int32\[3\], but must be torch.int32\[2\]"),
    ],
)
def test_sizes_that_the_definition_forbids(files, sizes, cause):
    with pytest.raises(BurnishError, match=cause):
        inputs(files[0], **sizes)


def test_random_inputs_of_each_kind_need_no_workload(tmp_path):
    kinds = {"probs": "float32", "eighth": "float8_e4m3fn", "mask": "bool", "small": "int8", "large": "int64"}
    specs = {name: {"shape": ["n"], "dtype": dtype} for name, dtype in kinds.items()}
    specs |= {"point": {"shape": [], "dtype": "float16"}, "count": {"shape": None, "dtype": "int32"}}
    changes = {"op_type": "sampling", "axes": {"n": {"type": "const", "value": 500}}, "constraints": None}
    (tmp_path / "x.json").write_text(json.dumps(flashinfer_sets.DEFINITION | changes | {"inputs": specs}))
    probs, eighth, mask, small, large, point, count = inputs(tmp_path / "x.json")
    assert [x.dtype for x in (probs, eighth, mask, small, large)] == [getattr(torch, name) for name in kinds.values()]
    assert probs.sum().item() == pytest.approx(1) and eighth.float().abs().max() == 2
    assert 0 < mask.sum() < 500 and large.min() < -128 <= small.min() < 0
    assert point.shape == () and type(count) is int


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
@pytest.mark.parametrize("layout", ["lines", "spread", "list"])
def test_files_as_people_save_them(files, encoding, layout):
    definition, lines = files
    before = workloads(definition)
    records = list(map(json.loads, lines.read_text().replace(": 40", ": 40.0").replace(": 6", ': "6"').splitlines()))
    texts = [
        json.dumps(each, indent=None if layout == "lines" else 2)
        for each in ([records] if layout == "list" else records)
    ]
    lines.unlink()
    definition.with_name("mine.jsonl").write_text("\n\n".join(texts), encoding, newline="\r\n")
    definition.write_text(definition.read_text(), encoding, newline="\r\n")
    assert workloads(definition) == before


def test_sorted_keys_do_not_reorder_the_arguments(files):
    files[0].write_text(json.dumps(flashinfer_sets.DEFINITION, sort_keys=True))
    table, rows, scale = inputs(files[0])
    assert (table.shape, rows.shape, scale) == ((6, 8), (3,), 2)


def test_a_damaged_file_of_another_definition_is_passed_over(files):
    files[1].with_name("other.jsonl").write_bytes(b'{"definition": "\xe9')
    assert len(workloads(files[0])) == 2


@pytest.mark.parametrize(
    ("file", "old", "new", "cause"),
    [
        (0, '"axes"', '"axis"', 'has no "axes"'),
        (0, '"value": 8', '"value": -8', "axis width is -8"),
        (0, '"bfloat16"', '"bf16"', "dtype 'bf16'"),
        (0, '"picked"\n', '"packed"\n', "'packed', which is not the name of an axis"),
        (0, '"picked": {', '"entries": {', '"entries" is given twice'),
        (0, "picked <= entries", "picked <=", "a constraint"),
        (0, "picked <= entries", "picked <= limit", "NameError"),
        (0, "def run", "def walk", "no function called run"),
        (0, "import torch", "import absent", r"\(its reference\), line 1: ModuleNotFoundError"),
        (0, '"gather_w8"', '"renamed"', "has no workload"),
        (1, '"entries": 40, ', "", "line 3: it does not set the axis entries"),
        (1, '"picked": 3', '"picked": 3, "width": 9', "width to 9, but that is not a variable axis"),
        (1, '"value": 2', '"value": "2"', "not a number of type float"),
        (1, '"table"', '"tabel"', "no input 'tabel'"),
        (1, '"random"', '"zeros"', "type 'zeros'"),
        (1, "ab34-second", "ab12-first", "another workload has the uuid"),
        (1, "null}\n", "null\n", "line 2 column 1"),
        (1, '"tensor_key": "rows"', '"tensor_key": "cols"', "Cannot read 'cols'"),
        (1, "./blob", "./gone", "No such file"),
    ],
)
def test_a_fault_in_a_file_is_named(files, file, old, new, cause):
    files[file].write_text(files[file].read_text().replace(old, new))
    with pytest.raises(BurnishError, match=cause):
        inputs(files[0])


def test_a_set_that_was_cloned_without_its_large_files(files, tmp_path):
    (tmp_path / "blob/rows.safetensors").write_text("version https://git-lfs.github.com/spec/v1\n")
    with pytest.raises(BurnishError, match="git lfs pull"):
        inputs(files[0])
