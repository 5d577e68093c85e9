"""Files that can be misread. Each must give the documents that were meant, or a message whose advice gives them."""

import gzip
import re
import shlex

import pytest

from tests.sources.test_archives import archive, wet
from tests.standin_hub import parquet_of
from tests.support import cli, jsonl, manifest_of, slow, texts_in, write
from tokprep import Job, TokprepError

TIDES = ["Low tide.", "High tide.", "Slack water."]
PAGES = {"one.md": b"# One", "two.md": b"# Two"}
WRAPPED = b'{"version": 1,\n "data": [\n' + b",\n".join(b'{"text": "%s"}' % text.encode() for text in TIDES) + b"\n]}\n"
MOODS = b"calm\tFlat sea.\nangry\tHigh waves.\ncontent\tWe dozed.\ncalm\tNo wind.\n"
NO_HEADER = ["source.header=false", "source.text_key=2"]


def typed(*arguments):
    """Run a command line in this process. Gives the documents, and all that it says of them."""
    try:
        Job.from_overrides(["tokenizer=bytes", "output_dir=out", "overwrite=true", *arguments]).run()
    except TokprepError as error:
        return None, str(error)
    return texts_in("out"), " ".join(manifest_of("out")["warnings"])


def advice_in(message, key):
    """A setting as a shell would take it from the message."""
    match = re.search(rf"'{key}=[^']*'|{key}=[\w.-]*\w", message)
    assert match, message
    return shlex.split(match[0])[0]


# Files; what is typed at first; the documents then, or None for a refusal; the key to follow; the documents after that.
CASES = {
    "twins": (
        {"a.jsonl": jsonl(["a"]), "a.jsonl.gz": gzip.compress(jsonl(["a"]))},
        [],
        ["a", "a"],
        "source.path",
        ["a"],
    ),
    "sidecars": (
        {"list.txt": b"pages", "labels.json": b'["ebb"]', "pages.jsonl": jsonl(TIDES)},
        [],
        ["ebb", "pages", *TIDES],
        "source.path",
        TIDES,
    ),
    "displaced pages": (PAGES | {"requirements.txt": b"numpy"}, [], ["numpy"], "source.path", ["# One", "# Two"]),
    "figure": (
        {"one.md": b"# One", "plot.svg": b"<svg></svg>"},
        ["source.format=text"],
        ["# One", "<svg></svg>"],
        "source.path",
        ["# One"],
    ),
    "wrapped": ({"a.json": WRAPPED}, [], None, "source.records", TIDES),
    "wrapped in one line": ({"a.json": WRAPPED.replace(b"\n", b"")}, [], None, "source.records", TIDES),
    "wrapped deeply": ({"a.json": b'{"meta": {}, "reply": ' + WRAPPED + b"}"}, [], None, "source.records", TIDES),
    "wrapped as text": ({"a.json": WRAPPED}, ["source.text_key=data"], ["\n".join(TIDES)], "source.join", TIDES),
    "columns": ({"a.json": jsonl([{"id": [1, 2, 3], "text": TIDES}])}, [], ["\n".join(TIDES)], "source.join", TIDES),
    "records named .txt": ({"a.txt": jsonl(TIDES)}, [], [jsonl(TIDES).decode()], "source.format", TIDES),
    "quotes": (
        {"a.tsv": b'id\ttext\n1\t"We sail.\n2\tGulls.\n3\tBack."\n4\t"Aye."\n'},
        [],
        ["We sail.\n2\tGulls.\n3\tBack.", "Aye."],
        "source.quoted",
        ['"We sail.', "Gulls.", 'Back."', '"Aye."'],
    ),
    "pipes": ({"a.csv": b"id|text\n1|Calm, flat sea\n"}, [], None, "source.delimiter", ["Calm, flat sea"]),
    "spark": (
        {"a.csv": b'id,text\n1,C:\\dock\n2,"It read \\"no\\", so we left"\n'},
        [],
        None,
        "source.escape",
        ["C:\\dock", 'It read "no", so we left'],
    ),
    "WET by another name": ({"a.warc": b"".join(wet(b"Ebb."))}, [], None, "source.format", ["Ebb."]),
    "surrogate": ({"a.jsonl": b'{"text": "Cut \\ud83d"}\n'}, [], None, "source.on_error", ["Cut \ufffd"]),
    "unmarked UTF-16": ({"a.txt": "Low".encode("utf-16-le")}, [], ["L\0o\0w\0"], "source.encoding", ["Low"]),
    "unmarked UTF-16 records": (
        {"a.jsonl": jsonl(TIDES).decode().encode("utf-16-le")},
        [],
        None,
        "source.encoding",
        TIDES,
    ),
}


@pytest.mark.parametrize("name", CASES)
@pytest.mark.thinned
def test_the_advice_works_as_typed(name):
    files, arguments, at_first, key, meant = CASES[name]
    for file, content in files.items():
        write(f"my data/{file}", content)
    documents, message = typed("source.path=my data", *arguments)
    assert documents == at_first
    assert typed("source.path=my data", *arguments, advice_in(message, key)) == (meant, "")


@pytest.mark.thinned
@pytest.mark.parametrize(
    ("name", "content", "arguments", "said", "meant"),
    [
        ("a.tsv", MOODS, [], "Line 3 was taken as the header", ["Flat sea.", "High waves.", "We dozed.", "No wind."]),
        ("a.csv", b'1,"Calm, flat"\n2,Fog\n', ["source.text_key=1"], "Line 1 was taken as", ["Calm, flat", "Fog"]),
        ("a.csv", b"7,Calm\n8,Fog\n", [], "no field named text", ["Calm", "Fog"]),
    ],
)
def test_a_table_without_a_header(name, content, arguments, said, meant):
    _, message = typed(f"source.path={write(name, content)}", *arguments)
    assert said in message and advice_in(message, "source.header") == NO_HEADER[0]
    assert typed(f"source.path={name}", *NO_HEADER) == (meant, "")


@pytest.mark.thinned
@pytest.mark.parametrize(
    ("name", "content", "arguments", "meant"),
    [
        ("a.txt", b"x" * 20_000 + b"\ry\nb\nc\n", ["source.document_per=line"], ["x" * 20_000 + "\ry", "b", "c"]),
        ("a.txt", b"a\rb\r", ["source.document_per=line"], ["a", "b"]),
        (
            "a.txt",
            b"A\n\nB\n<|endoftext|>\nC\n<|endoftext|>\n",
            ["source.separator=<|endoftext|>"],
            ["A\n\nB\n", "\nC\n"],
        ),
        ("a.txt", b"A\n---\nB", ["source.separator=\\n---\\n"], ["A", "B"]),
        ("a.csv", b"id\ttext\n1\ta,b\n", ["source.delimiter=\\t"], ["a,b"]),
        ("a.csv", b"text,id;x\na,1;2\n", ["source.delimiter=,"], ["a"]),
        (
            "a.json",
            b'[{"q": "Knot?", "input": "", "a": "Bowline."}]',
            ["source.text_key=[q,input,a]"],
            ["Knot?\nBowline."],
        ),
        (
            "a.parquet",
            parquet_of([{"b": "2", "a": "1"}, {"a": None, "b": "3"}]),
            ["source.text_key=[a,b]", "source.join= "],
            ["1 2", "3"],
        ),
        ("a.csv", b"1;Calm, flat\n2;Fog\n", NO_HEADER, ["Calm, flat", "Fog"]),
        ("a.csv", b"x,y,z\n", ["source.header=false", "source.text_key=[3,1]"], ["z\nx"]),
        ("a.json", WRAPPED, ["source.records=data", "source.max_document_bytes=40"], TIDES),
    ],
    ids=lambda value: str(value)[:30],
)
def test_explicit_keys(name, content, arguments, meant):
    assert typed(f"source.path={write(name, content)}", *arguments) == (meant, "")


@pytest.mark.thinned
@pytest.mark.parametrize(
    ("name", "content", "arguments", "said"),
    [
        ("a.json", b'{"id": {"0": 1}, "text": {"0": "a"}}', [], 'pandas.*orient="records"'),
        ("a.json", WRAPPED, ["source.max_document_bytes=40"], "set source.records"),
        ("a.json", WRAPPED, ["source.records=rows"], r"no list at source.records=rows \(found: version, data\)"),
        ("a.parquet", parquet_of([{"input_ids": [1]}]), [], "set source=tokens"),
        ("a.csv", b"1;Calm, flat\n2;Fog, thick\n", NO_HEADER, "',' or ';'; set source.delimiter"),
        ("a.csv", b"text\na\n", ["source.delimiter=ab"], "not one character"),
        ("a.csv", b"a\n", ["source.header=false", "source.text_key=body"], "columns have numbers"),
        ("a.txt", b"a", ["source.separator=x", "source.document_per=line"], "Drop one"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_refusals(name, content, arguments, said):
    documents, message = typed(f"source.path={write(name, content)}", *arguments)
    assert documents is None and re.search(said, message), message


def test_a_separator_that_never_occurs():
    write("a.txt", b"A\r\n---\r\nB")
    assert "whole file became one document" in typed("source.path=a.txt", "source.separator=\\n---\\n")[1]
    assert typed("source.path=a.txt", "source.separator=\\r\\n---\\r\\n") == (["A", "B"], "")


@slow
def test_the_summary_and_the_plan_say_what_is_read_and_warn_once():
    write("d/train/a.jsonl", [{"content": text} for text in TIDES])
    write("d/train/b.txt", b"Ebb.")
    write("d/test/c.jsonl", ["held out"])
    planned, built = (cli("source.path=d", "tokenizer=bytes", f"action={action}") for action in ("plan", "build"))
    assert "1 jsonl file (about 3 documents), 1 txt file (about 1 document)" in planned.stdout
    assert re.search("text field +content", planned.stdout)
    assert "1 jsonl file (3 documents), 1 txt file (1 document); field: content" in built.stdout
    for done in (planned, built):
        assert re.search("other splits +c.jsonl", done.stdout)
        assert done.stderr.count("several kinds of file") == 1


WARC = b"".join(wet(b"HTTP/1.1 200 OK\r\n\r\n<p>Low tide.</p>")).replace(b"conversion", b"response")


@pytest.mark.thinned
@pytest.mark.parametrize(
    ("name", "content", "arguments"),
    [
        ("a.warc", WARC, []),
        ("a.warc.gz", gzip.compress(WARC), []),
        ("a.jsonl", WARC, []),
        ("a.warc", WARC, ["source.format=wet"]),
    ],
    ids=["plain", "compressed", "misnamed", "read as WET"],
)
def test_a_warc_is_told_apart_from_its_wet(name, content, arguments):
    documents, message = typed(f"source.path={write(name, content)}", *arguments)
    assert documents is None
    assert "raw pages" in message and "WET files" in message and "format=text" not in message


@pytest.mark.parametrize("content", [b"%PDF-1.7\n", b"SQLite format 3\0"])
def test_a_binary_file_is_called_one(content):
    assert "binary file" in typed(f"source.path={write('a.data', content)}")[1]


@pytest.mark.thinned
@pytest.mark.parametrize(
    ("name", "content", "setting", "format_name"),
    [
        ("a.txt", b"a", "text_key=body", "plain text"),
        ("a.txt", b"a", "join=null", "plain text"),
        ("a.txt", b"a", "records=data", "plain text"),
        ("a.md", b"a", "delimiter=|", "plain text"),
        ("a.zip", archive("zip", {"a.txt": b"a"}), "text_key=body", "plain text"),
        ("a.jsonl", jsonl(["a"]), "document_per=paragraph", "JSON"),
        ("a.jsonl", jsonl(["a"]), "header=false", "JSON"),
        ("a.json.gz", gzip.compress(b'["a"]'), "quoted=false", "JSON"),
        ("a.csv", b"text\na\n", "separator=x", "CSV"),
        ("a.parquet", parquet_of(["a"]), "encoding=cp1252", "Parquet"),
        ("a.csv", parquet_of(["a"]), "escape=x", "Parquet"),
        ("a.wet", b"".join(wet(b"a")), "document_per=line", "WET"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_key_that_the_format_does_not_use_is_named(name, content, setting, format_name):
    documents, message = typed(f"source.path={write(name, content)}", f"source.{setting}")
    assert documents == ["a"]
    assert f"source.{setting.partition('=')[0]} has no effect on this file, which is read as {format_name}." in message


def test_a_key_that_only_some_files_need_asks_for_nothing():
    write("d/a.csv", b"id,body\n1,a\n")
    write("d/b.txt", b"b")
    documents, message = typed("source.path=d", "source.text_key=body")
    assert documents == ["a", "b"]
    assert "b.txt" in message
    assert "If you set it for other files, there is nothing to do." in message


@slow
def test_a_glob_takes_a_file_whose_name_only_looks_like_metadata():
    for name in ("main.py", "readme.py", "docs/README_maker.py", "README.md", "main.py.bak"):
        write(f"d/{name}", name.encode())
    documents, message = typed("source.path=d/**/*.py", "source.format=text")
    assert (documents, message) == (["docs/README_maker.py", "main.py", "readme.py"], "")
    assert typed("source.path=d/**/README.md") == (["README.md"], "")
    assert typed("source.path=d/*.bak", "source.format=text") == (["main.py.bak"], "")
    assert typed("source.path=d/main*", "source.format=text") == (["main.py"], "")


@slow
def test_a_glob_warns_of_the_documentation_that_it_skips():
    write("my data/a.md", b"page")
    write("my data/docs/README.md", b"about")
    documents, message = typed("source.path=my data/**/*.md")
    assert documents == ["page"] and "docs/README.md" in message
    assert typed(advice_in(message, "source.path")) == (["page", "about"], "")
    assert not manifest_of("out")["sources"][0]["passed_over"]
