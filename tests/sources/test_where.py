"""A field of `source.where` that the records lack is named before the source is read."""

import gzip

import pytest

from tests.standin_hub import parquet_of
from tests.support import jsonl, write
from tokprep import TokprepError
from tokprep.sources import Files, InMemory

RECORDS = [{"text": "a", "score": 4, "meta": {"language": "fr"}}]


def warnings_about(source):
    return source._check_where(source.listing().inputs)


@pytest.mark.parametrize(
    ("name", "content", "where", "wrong", "meant"),
    [
        ("a.jsonl", jsonl(RECORDS), "scroe>3", "scroe", "score"),
        ("a.jsonl", jsonl(RECORDS), "score>3 and language==fr", "language", "meta.language"),
        ("a.jsonl.gz", gzip.compress(jsonl(RECORDS)), "Score>3", "Score", "score"),
        ("a.csv", b"text,score\na,4\n", "scores>3", "scores", "score"),
        ("a.parquet", parquet_of(RECORDS), "meta.lang==fr", "meta.lang", "meta.language"),
    ],
    ids=["misspelt", "nested", "letter case", "CSV", "Parquet"],
)
def test_a_misspelt_field_is_refused_by_name(name, content, where, wrong, meant):
    path = write(name, content)
    with pytest.raises(TokprepError, match=rf"names the field {wrong}, .* Did you mean {meant}\?"):
        warnings_about(Files(path=path, where=where))
    assert not warnings_about(Files(path=path, where=where.replace(wrong, meant)))


def test_records_in_memory_are_checked_too():
    with pytest.raises(TokprepError, match="Did you mean score"):
        warnings_about(InMemory(data=RECORDS, where="scroe>3"))


@pytest.mark.parametrize("where", ["score>3 or scroe>3", "not scroe>3", "year>2000"])
def test_a_condition_that_may_be_meant_gets_a_warning(where):
    (warning,) = warnings_about(Files(path=write("a.jsonl", RECORDS), where=where))
    assert "in none of the 1 records sampled (found: text, score, meta, meta.language)" in warning


def test_plain_text_has_no_fields_to_compare():
    (warning,) = warnings_about(Files(path=write("a.txt", b"a"), where="score>3"))
    assert "the field score" in warning and "no fields" in warning


def test_a_field_that_only_some_files_have_is_no_mistake():
    paths = [write("a.jsonl", RECORDS), write("b.jsonl", [{"text": "b", "scores": 1}])]
    assert not warnings_about(Files(path=paths, where="scores>3"))


def test_only_a_sample_is_read_and_a_rare_field_can_be_declared():
    path = write("a.jsonl", RECORDS * 30_000 + [{"text": "rare", "scored": True}])
    with pytest.raises(TokprepError, match="put `scored!=null and` before its comparison"):
        warnings_about(Files(path=path, where="scored==true"))
    assert not warnings_about(Files(path=path, where="scored!=null and scored==true"))
