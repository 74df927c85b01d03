"""Task files as people and programs really save them, and what is said of those that cannot be read."""

import datetime
import decimal
import gzip
import json
import subprocess
import sys
import tracemalloc
import zipfile

import datasets
import openpyxl
import pandas
import pyarrow
import pyarrow.parquet
import pytest

from agl_ray import InputError
from agl_ray.config.tasks import check_tasks, load_tasks

ROWS = [{"id": "007", "text": 'a, "b"\nç'}, {"id": "2024-01-02", "text": "=1+1"}]
CSV = 'id,text\n007,"a, ""b""\nç"\n2024-01-02,=1+1\n'
LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)
LFS_POINTER = "version https://git-lfs.github.com/spec/v1\noid sha256:4d7a\nsize 12345\n"


def read(path, key="data.train"):
    tasks = load_tasks(key, str(path))
    check_tasks(key, tasks)
    return list(tasks)


def delimited(delimiter):
    return CSV.replace("id,", f"id{delimiter}").replace("7,", f"7{delimiter}").replace("2,", f"2{delimiter}")


def only_names(value):
    return value if isinstance(value, str) and value.startswith("a.") else ""


@pytest.fixture
def write(tmp_path):
    def write(name, data):
        (tmp_path / name).write_bytes(data.encode() if isinstance(data, str) else data)
        return tmp_path / name

    return write


@pytest.fixture
def workbook(tmp_path):
    def workbook(rows, change=lambda sheet: None):
        book = openpyxl.Workbook()
        for row in rows:
            book.active.append(row)
        change(book.active)
        book.save(tmp_path / "a.xlsx")
        return tmp_path / "a.xlsx"

    return workbook


@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("a.jsonl", LINES),
        ("a.JSONL", "\ufeff\n" + LINES.replace("\n", "\r\n\r\n").rstrip()),
        ("a.jsonl", LINES.replace("\n", "\r")),
        ("a.jsonl", "".join(f"\ufeff{line}\n" for line in LINES.splitlines())),
        ("a.jsonl", json.dumps(ROWS, indent=2)),
        ("a.jsonl.gz", gzip.compress(LINES.encode())),
        ("a.json", json.dumps(ROWS, indent=2).encode("utf-16")),
        ("a.json", json.dumps(ROWS, ensure_ascii=False)),
        ("a.json", LINES),
        ("a.csv", CSV.encode("utf-8-sig")),
        ("a.csv", delimited(", ")),
        ("a.csv", delimited("|")),
        ("a.csv", "sep=;\n" + delimited(";")),
        ("a.csv", " id ;text;\n" + delimited(";")[8:] + ";;\n"),
        ("a.CSV.GZ", gzip.compress(CSV.encode("utf-16"))),
        ("a.tsv", delimited("\t").encode("utf-16")),
        ("a.tsv", delimited(";")),
    ],
    ids=only_names,
)
def test_a_task_file_reads_the_same_however_it_was_saved(write, caplog, name, data):
    assert read(write(name, data)) == ROWS
    assert not caplog.text


@pytest.mark.parametrize(
    ("data", "warning"),
    [
        ("My tasks\n" + CSV, "line 2 is the header. The title above is left out: ['My tasks']"),
        ("Tasks\nBy Ann\n\n" + delimited(";"), "['Tasks', 'By Ann']"),
        ("Tasks;\n;\n" + delimited(";"), "['Tasks']"),
        (pandas.DataFrame(ROWS, index=[5, 0]).to_csv(), "an index, is left out"),
        (CSV.replace("\n2024", "\n\ufeffid,text\n2024"), "line 4: the header comes again"),
    ],
    ids=["title", "titles", "padded title", "index", "joined"],
)
def test_what_is_no_task_is_left_out_with_a_warning(write, caplog, data, warning):
    assert read(write("a.csv", data)) == ROWS
    assert warning in caplog.text


@pytest.mark.parametrize(
    ("encoding", "text"),
    [
        ("cp1252", "The café\u2019s “special” costs €5"),
        ("cp1252", "Wie groß ist die Fläche?"),
        ("cp1250", "Ile kosztuje żółta łódź?"),
        ("cp1251", "Сколько будет два плюс два?"),
        ("cp932", "日本の首都はどこですか"),
        ("gbk", "中国的首都是哪里"),
    ],
)
def test_excels_csv_from_windows_is_read_and_its_encoding_named(write, caplog, encoding, text):
    assert read(write("a.csv", f"id;q\r\n1;{text}\r\n".encode(encoding))) == [{"id": "1", "q": text}]
    assert "is not UTF-8. As " in caplog.text


@pytest.mark.parametrize("text", ["é", "Ã©", "~{ab~}", "+AGE-", "<meta charset=koi8-r> é", "😀"])
def test_utf_8_is_never_taken_for_another_encoding(write, caplog, text):
    assert read(write("a.csv", "q\n" + "plain\n" * 50_000 + text))[-1] == {"q": text}
    assert not caplog.text


@pytest.mark.parametrize(
    ("name", "data", "tasks"),
    [
        ("a.tsv", 'q\ta\n"Hi\t1\nmid\t2\n6 ft 2"\t3\n', [['"Hi', "1"], ["mid", "2"], ['6 ft 2"', "3"]]),
        ("a.tsv", 'q\ta\n"Hi" she said\t"1"\n', [['"Hi" she said', '"1"']]),
        ("a.tsv", 'q\ta\n"a\tb"\t"say ""hi"""\n', [["a\tb", 'say "hi"']]),
        ("a.tsv", 'q\n"a\nb"\n', [["a\nb"]]),
        ("a.csv", "q;a\ntea;1,5\nmilk;2,5\n", [["tea", "1,5"], ["milk", "2,5"]]),
        ("a.csv", "sep=;\nq;a, EUR\ntea;1,5\n", [["tea", "1,5"]]),
        ("a.csv", 'q;"a, EUR"\ntea;1,5\n', [["tea", "1,5"]]),
        ("a.csv", "q\nSELECT 1;\nSELECT 2;\n", [["SELECT 1;"], ["SELECT 2;"]]),
        ("a.csv", 'q\na|b\n"c, d"\ne\n', [["a|b"], ["c, d"], ["e"]]),
        ("a.csv", "My tasks\nq;a\nx;\ny;\n", [["x", ""], ["y", ""]]),
        ("a.csv", ",q\n0,x\n1,y\n", [["x"], ["y"]]),
        ("a.csv", "q,a\nNA,\n# 1,1.10\n'x',C:\\\n", [["NA", ""], ["# 1", "1.10"], ["'x'", "C:\\"]]),
        ("a.txt", "\ufeff007\r\n\r\n a, b\r\n", [["007"], [" a, b"]]),
    ],
    ids=only_names,
)
def test_a_cell_keeps_its_punctuation(write, name, data, tasks):
    assert [list(task.values()) for task in read(write(name, data))] == tasks


@pytest.mark.parametrize("name", ["a.jsonl", "a.json"])
def test_a_task_is_any_json_value_and_arrives_unchanged(write, name):
    tasks = [[1, "a"], "007", 2**70, None, {"a": 1}, {"b": 1.0}, "line\u2028separator", "à😀"]
    lines = [json.dumps(task, ensure_ascii=False) for task in tasks]
    assert repr(read(write(name, "\n".join(lines) if name == "a.jsonl" else f"[{','.join(lines)}]"))) == repr(tasks)


def test_a_line_set_apart_above_one_column_is_reported(write, caplog):
    assert read(write("a.csv", "q\n\nx\ny\n")) == [{"q": "x"}, {"q": "y"}]
    assert "line 1 is read as the header. If it is a title" in caplog.text


def test_nan_is_null_and_a_repeated_key_is_reported(write, caplog):
    assert read(write("a.jsonl", '{"a": NaN}\n{"b": 1, "b": 2}')) == [{"a": None}, {"b": 2}]
    assert "the key 'b' twice" in caplog.text


def test_a_long_list_is_read_whole_and_its_fault_has_the_right_line(write):
    tasks = [f"{number}é" * 2**16 for number in range(100)]
    text = json.dumps(tasks, indent=0, ensure_ascii=False)
    assert read(write("a.json", text)) == tasks
    with pytest.raises(InputError, match="line 102: not JSON"):
        read(write("a.json", text[:-2] + ",\noops]"))


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("a.jsonl", "\n\n", "no tasks in it"),
        ("a.json", "[ ]", "no tasks in it"),
        ("a.csv", "", "no tasks in it"),
        ("a.csv", "id,text\n", "no tasks in it"),
        ("a.jsonl", '"fine"\n{oops}\n', "line 2: not JSON"),
        ("a.jsonl", "1\n2 3\n", "line 2: not JSON"),
        ("a.jsonl", "1\n" * 40 + '{"a": Infinity}', "task 41 cannot be used"),
        ("a.jsonl", "1\n" + "[" * 70 + "]" * 70, "task 2 .* nested more than 64 deep"),
        ("a.jsonl", "[" * 100_000, "nested too deeply"),
        ("a.jsonl", json.dumps(ROWS), "only one line, which is a list.* name the file .json"),
        ("a.jsonl", '"é"\n"é'.encode()[:-1], "line 2: this is not UTF-8"),
        ("a.jsonl", bytes(range(256)), "is not text"),
        ("a.json", '{"data": [1, 2]}', "holds no list"),
        ("a.json", "[1,\n2", "line 2: not JSON"),
        ("a.json", "[1,\n2,]", "line 2: not JSON"),
        ("a.csv", "a,b\n1,2\n1,2,3\n", "line 3: its cells do not match"),
        ("a.csv", "a;b\n1;2\n1\n", "line 3: its cells do not match"),
        ("a.csv", "item;price, EUR\ntea;1,5\nmilk;2,5\n", "more than one way.* sep=;"),
        ("a.csv", "sql query\nSELECT 1; SELECT 2\nSELECT 3; SELECT 4\n", "may be a title"),
        ("a.csv", "question,\nwhat,1\nwho,2\n", "may be a title"),
        ("a.csv", "q\nHi, you\nYes, sir\n", "line 1: 'q' may be a title, or the name of the only column"),
        ("a.csv", ",q,a\nAnn,x,1\n", "line 2: the first column has no name"),
        ("a.csv", "q,a\n1,2\na,q\n3,4\n", "line 3: the header comes again, in another order"),
        ("a.csv", "q\nx\nq\ny\n", "line 3: this may be a task, or the header again"),
        ("a.csv", "a,a\n1,2\n", "two columns are called 'a'"),
        ("a.csv", 'a,b\n1,"never closed\n2,x\n', "line 2: unexpected end"),
        ("a.csv", LFS_POINTER, "git lfs pull"),
        ("a.parquet", LFS_POINTER, "git lfs pull"),
        ("a.parquet", "not parquet", "cannot be read as parquet"),
        ("a.jsonl.gz", gzip.compress(LINES.encode())[:-9], "no whole gzip file"),
        ("a.xlsx", "", "cannot be read as a workbook"),
        ("a.xls", "", "must end in .jsonl"),
    ],
    ids=only_names,
)
def test_a_bad_task_file_is_refused_with_its_place(write, name, data, message):
    with pytest.raises(InputError, match=f"data.train: .*{message}"):
        read(write(name, data))


def test_a_workbooks_cells_are_text(workbook):
    def pad_the_code(sheet):
        sheet["C4"].number_format = "000"

    day, noon = datetime.date(2024, 1, 2), datetime.datetime(2024, 1, 2, 12)
    rows = [["Tasks"], [], [None, "q", "a"], [0, "007", 7], [1, 0.1 + 0.2, True], [2, day, noon], [3, "a_x000D_\nb"]]
    assert read(workbook(rows, pad_the_code)) == [
        {"q": "007", "a": "007"},
        {"q": "0.3", "a": "TRUE"},
        {"q": "2024-01-02", "a": "2024-01-02T12:00:00"},
        {"q": "a\r\nb", "a": ""},
    ]


def test_a_formula_gives_its_saved_value(workbook, tmp_path):
    file = workbook([["q", "a"], ["x", 1], ["y", "=1+1"]])
    with pytest.raises(InputError, match="cell B3: its formula has no saved value"):
        read(file)
    with zipfile.ZipFile(file) as unsaved, zipfile.ZipFile(tmp_path / "saved.xlsx", "w") as saved:
        for name in unsaved.namelist():
            saved.writestr(name, unsaved.read(name).replace(b"</f>", b"</f><v>2</v>"))
    assert read(tmp_path / "saved.xlsx") == [{"q": "x", "a": "1"}, {"q": "y", "a": "2"}]


def test_a_workbook_must_have_one_sheet_and_no_errors(workbook, caplog):
    def add_notes(sheet, state="visible"):
        (notes := sheet.parent.create_sheet("Notes")).append(["note"])
        notes.sheet_state = state
        sheet.parent.create_sheet("Empty")

    with pytest.raises(InputError, match=r"has the sheets \['Sheet', 'Notes'\]"):
        read(workbook([["q"], ["x"]], add_notes))
    assert read(workbook([["q"], ["x"]], lambda sheet: add_notes(sheet, "hidden"))) == [{"q": "x"}]
    assert "['Notes'] are left out" in caplog.text
    with pytest.raises(InputError, match="cell A2: it shows the error #N/A"):
        read(workbook([["q"], ["#N/A"]]))


def test_parquets_dates_are_text_and_its_nan_is_null(tmp_path):
    row = {
        "day": datetime.date(2024, 1, 2),
        "price": decimal.Decimal("1.10"),
        "score": float("nan"),
        "more": {"at": [datetime.datetime(2024, 1, 2, 3)], "x": [0.5, float("nan")]},
    }
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist([row]), tmp_path / "a.parquet")
    more = {"at": ["2024-01-02T03:00:00"], "x": [0.5, None]}
    assert read(tmp_path / "a.parquet") == [{"day": "2024-01-02", "price": "1.10", "score": None, "more": more}]


def test_parquet_gives_a_fresh_task_at_any_index(tmp_path):
    pyarrow.parquet.write_table(pyarrow.table({"n": range(3000)}), tmp_path / "a.parquet")
    tasks = load_tasks("data.train", str(tmp_path / "a.parquet"))
    tasks[0], tasks[1].clear()
    indexes = [1, 2, 2999, 5, 6, 7, *range(3000)]
    assert [tasks[index]["n"] for index in indexes] == indexes


def test_a_folder_of_parquet_files_has_splits(tmp_path):
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(ROWS), tmp_path / "train.parquet")
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(ROWS[:1]), tmp_path / "test.parquet")
    assert read(tmp_path / "train.parquet") == read(tmp_path) == ROWS
    assert read(tmp_path, "data.val") == ROWS[:1]


def test_a_folders_text_files_read_as_they_do_alone(write, tmp_path, caplog):
    write("train-1.jsonl", '{"a":"007"}\n{"a":2}')
    write("train-2.jsonl", '{"a":"2024-01-02"}')
    write("test.jsonl", '"bare"')
    write("more.jsonl", "1")
    assert read(tmp_path) == [{"a": "007"}, {"a": 2}, {"a": "2024-01-02"}]
    assert read(tmp_path, "data.val") == ["bare"]
    assert "1 file(s) are in no split, and are left out: more.jsonl" in caplog.text


@pytest.mark.parametrize(
    ("name", "data", "tasks"),
    [("a.csv", delimited(";"), ROWS), ("a.txt", "one\ntwo\n", [{"text": "one"}, {"text": "two"}])],
    ids=only_names,
)
def test_a_folder_without_splits_is_for_training(write, tmp_path, name, data, tasks):
    write(name, data)
    assert read(tmp_path) == tasks
    with pytest.raises(InputError, match="has no split validation or val or test, only train"):
        read(tmp_path, "data.val")


def test_a_folders_readme_may_say_how_to_parse_it(write, tmp_path):
    write("a.json", '{"rows": [{"q": "x"}]}')
    write("README.md", "---\nconfigs:\n- config_name: default\n  data_files: a.json\n  field: rows\n---\n")
    assert read(tmp_path) == [{"q": "x"}]


def test_what_save_to_disk_wrote_is_read(tmp_path):
    splits = {"train": datasets.Dataset.from_list(ROWS), "test": datasets.Dataset.from_list(ROWS[:1])}
    datasets.DatasetDict(splits).save_to_disk(tmp_path)
    assert read(tmp_path) == read(tmp_path / "train", "data.val") == ROWS
    assert read(tmp_path, "data.val") == ROWS[:1]


def test_a_hub_name_may_choose_a_subset_and_a_split(monkeypatch):
    def load_dataset(name, subset, split):
        return datasets.Dataset.from_list([{"asked": [name, subset, split]}])

    monkeypatch.setattr("datasets.load_dataset", load_dataset)
    assert read("openai/gsm8k:main@test[:200]") == [{"asked": ["openai/gsm8k", "main", "test[:200]"]}]


@pytest.mark.parametrize("name", ["a.jsonl", "a.json", "a.csv"])
def test_tasks_take_about_their_files_size_in_memory(write, name):
    frame = pandas.DataFrame({"id": range(20_000), "question": "How many apples has Ann? " * 4 + "😀"})
    text = frame.to_csv(index=False) if name == "a.csv" else frame.to_json(orient="records", lines=name == "a.jsonl")
    file = write(name, text)
    read(file)  # imports are not counted
    tracemalloc.start()
    tasks = load_tasks("data.train", str(file))
    held = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert len(tasks) == 20_000 and held < 1.3 * file.stat().st_size


CAPPED = """
import resource, sys
from agl_ray.config.tasks import load_tasks
import psutil, openpyxl

resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + 2**29,) * 2)
resource.setrlimit(resource.RLIMIT_CPU, (60, 60))
load_tasks("data.train", sys.argv[1])
"""


def sparse(file):
    with file.open("wb") as opened:
        opened.truncate(2**30 + 1)


def bomb(file):
    file.write_bytes(gzip.compress(b"1\n" * 2**19) * 1025)


def swollen_workbook(file):
    with zipfile.ZipFile(file, "w") as archive:
        archive.writestr("xl/sharedStrings.xml", "")
        archive.filelist[0].file_size = 2**30 + 1


def one_huge_task(file):
    file.write_bytes(b"1\n" * (file.suffix == ".jsonl") + b"[[" + b"1," * 2**25 + b"1]]")


@pytest.mark.parametrize(
    ("name", "make", "message"),
    [
        ("a.csv", sparse, "is larger than 1024 MiB."),
        ("a.jsonl.gz", bomb, "is larger than 1024 MiB once decompressed"),
        ("a.xlsx", swollen_workbook, "is larger than 1024 MiB once decompressed"),
        ("a.jsonl", one_huge_task, "task may not be larger than 16 MiB"),
        ("a.json", one_huge_task, "task may not be larger than 16 MiB"),
    ],
    ids=only_names,
)
def test_what_is_too_large_is_refused_in_little_memory(tmp_path, name, make, message):
    make(tmp_path / name)
    result = subprocess.run([sys.executable, "-c", CAPPED, tmp_path / name], capture_output=True, text=True)
    assert "InputError" in result.stderr and message in result.stderr
