import json

import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from data_builders.reader import Reader
from envs.core.errors import UserError

ROWS = [("007", "Fièvre, toux", "flu"), ("8", 'A "sharp"\npain', "gout")]
NAMES = ["id", "complaint", "diagnosis"]
RECORDS = [dict(zip(NAMES, row, strict=True)) for row in ROWS]
CSV = 'id,complaint,diagnosis\n007,"Fièvre, toux",flu\n8,"A ""sharp""\npain",gout\n'


def read(path, *columns, where=()):
    return [tuple(map(row.text, NAMES)) for row in Reader.from_flags(columns, where).rows(path, NAMES)]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("plain.csv", CSV.encode()),
        ("bom-crlf.CSV", CSV.replace("\n", "\r\n").encode("utf-8-sig")),
        ("windows.csv", CSV.encode("cp1252")),
        ("unicode.txt", CSV.encode("utf-16")),
        ("title.csv", ("Clinic export\n\n" + CSV + ",,\n").encode()),
        ("headers.csv", CSV.replace("id,complaint,diagnosis", " ID ,Complaint,DIAGNOSIS").encode()),
        ("semi.csv", 'id;complaint;diagnosis\n007;Fièvre, toux;flu\n8;"A ""sharp""\npain";gout'.encode()),
        ("tabs.tsv", 'id\tcomplaint\tdiagnosis\n007\tFièvre, toux\tflu\n8\t"A ""sharp""\npain"\tgout'.encode()),
        ("array.json", json.dumps(RECORDS, indent=2).encode()),
        ("lines.jsonl", "\n\n".join(map(json.dumps, RECORDS)).encode()),
    ],
)
def test_the_same_rows_however_the_file_was_saved(tmp_path, name, content):
    (tmp_path / name).write_bytes(content)
    assert read(tmp_path / name) == ROWS


def test_parquet_and_xlsx(tmp_path):
    pq.write_table(pa.Table.from_pylist(RECORDS), tmp_path / "a.parquet")
    book = openpyxl.Workbook()
    for row in [["Cases"], [], NAMES, ROWS[0], (8.0, *ROWS[1][1:])]:
        book.active.append(row)
    book.save(tmp_path / "a.xlsx")
    assert read(tmp_path / "a.parquet") == read(tmp_path / "a.xlsx") == ROWS


def test_mapping_and_filtering(tmp_path):
    (tmp_path / "a.csv").write_text("id,Reason,Dx,site\n1,a,flu,North\n2,b,gout,South\n3,c,flu,East\n")
    mapped = ("complaint=Reason", "diagnosis=dx")
    assert read(tmp_path / "a.csv", *mapped, where=["site=north|south", "diagnosis!=gout"]) == [("1", "a", "flu")]
    with pytest.raises(UserError, match=r"no column sight\. Did you mean site"):
        read(tmp_path / "a.csv", *mapped, where=["sight!=North"])
    with pytest.raises(UserError, match="No row"):
        read(tmp_path / "a.csv", *mapped, where=["site=West"])
    with pytest.raises(UserError, match="Did you mean complaint"):
        read(tmp_path / "a.csv", "complaints=Reason")


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", b"id,complaint\n1,a\n", "line 1: no column diagnosis. Found: id, complaint"),
        ("a.csv", b"id,complaint,diagnosis\n1,a,b\n2,a, with comma,b\n", "line 3: more cells"),
        ("a.csv", b'id,complaint,diagnosis\n1,"open,b\n2,a,b\n', "line 2: .*quotation mark"),
        ("a.csv", b"id,complaint,diagnosis,Diagnosis\n1,a,b,c\n", "two columns are called diagnosis"),
        ("a.csv", CSV.encode("utf-16-le"), "line 1 is not text in .* --encoding"),
        ("a.csv", b"", "has no rows"),
        ("a.jsonl", json.dumps(RECORDS[0]).encode() + b"\n{oops", "line 2: not valid JSON"),
        ("a.jsonl", json.dumps(RECORDS[0]).encode() + b"\n\n3", "line 3: expected an object"),
        ("a.json", b"[" * 100_000, "nested too deeply"),
        ("a.parquet", b"not parquet", "not a readable parquet"),
        ("a.xlsx", b"not a workbook", "not a readable xlsx"),
        ("a.docx", b"", "must end in one of"),
        ("a.csv", None, "There is no file"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_is_named_with_its_cause(tmp_path, name, content, message):
    if content is not None:
        (tmp_path / name).write_bytes(content)
    with pytest.raises(UserError, match=message) as refusal:
        read(tmp_path / name)
    assert name in str(refusal.value)
