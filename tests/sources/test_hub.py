"""The real clients against a stand-in for the Hub."""

import gzip
import io
import json
import random
import socket
import zipfile
from itertools import pairwise
from pathlib import Path

import pytest

from tests.standin_hub import TOKEN, Fault, parquet_of
from tests.support import (
    auto_ids,
    build,
    byte_ids,
    cli,
    flat,
    ids_in,
    jsonl,
    make_texts,
    manifest_of,
    slow,
    texts_in,
    write,
)
from tokprep import TokprepError
from tokprep.sources import Files, Hub
from tokprep.sources.hub import config_for

BYTES = ("tokenizer=bytes", "output_dir=out")


def moscar(hub, records_by_config):
    """mOSCAR's layout of records, under file names that nothing could guess."""
    files, configs = {}, {}
    for number, (config, records) in enumerate(records_by_config.items()):
        rows = [
            {"images": [{"url": "u"}], "text": [{"text": piece, "text_idx": "#0"} for piece in pieces]}
            for pieces in records
        ]
        files |= {f"x{number}/k{n}.parquet": parquet_of(half) for n, half in enumerate([rows[:3], rows[3:]])}
        configs[config] = f"x{number}/*"
    return hub.commit("oscar-corpus/mOSCAR", files, configs)


@slow
def test_the_headline_command(hub, online, gpt2_folder):
    records = {
        name: list(pairwise(make_texts(9, seed))) for seed, name in enumerate(["fra_Latn", "zho_Hans", "zho_Hant"])
    }
    commit = moscar(hub, records)
    done = cli("source=oscar", "lang=fr,zh", "-m", f"tokenizer.name={gpt2_folder}", env=online)
    for lang, config in {"fr": "fra_Latn", "zh": "zho_Hans"}.items():
        (folder,) = Path("outputs").glob(f"oscar-{lang}-*")
        assert ids_in(folder) == flat(auto_ids(gpt2_folder, ["\n".join(pieces) for pieces in records[config]]))
        assert manifest_of(folder)["sources"][0]["commit"] == commit
        assert str(folder) in done.stdout
    assert "short of max_tokens=100,000,000" in done.stderr


def test_a_language_says_which_script_it_chose_even_from_the_cache(here, caplog):
    moscar(here, {name: [("a", "b")] for name in ("fra_Latn", "zho_Hans", "zho_Hant")})
    caplog.set_level("INFO", "tokprep")
    for lang in ("zh", "zh", "fr", "zho_Hant"):
        Hub(name="oscar-corpus/mOSCAR", languages="many", lang=lang).listing()
    chinese = (
        "lang=zh reads the config zho_Hans of oscar-corpus/mOSCAR, in Simplified characters. "
        "For another script, set lang=zho_Hant."
    )
    notes = [message for message in caplog.messages if message.startswith("lang=")]
    assert notes == [chinese, chinese, "lang=fr reads the config fra_Latn of oscar-corpus/mOSCAR."]


@slow
def test_a_small_budget_fetches_little_and_only_the_text(hub, online):
    texts, generator = make_texts(3000), random.Random(0)
    records = [{"image": generator.randbytes(4000), "text": text} for text in texts]
    hub.commit("a/b", {f"data/train-{n}.parquet": parquet_of(records, row_group_size=200) for n in range(5)})
    cli("source=hub", "source.name=a/b", "max_tokens=30k", *BYTES, env=online)
    assert ids_in("out") == byte_ids(texts)[:30_000]
    assert hub.bytes_sent("train-[1-4]") == 0
    assert (
        hub.bytes_sent("train-0")
        < 400_000
        < 12_000_000
        < len(hub.commits["a/b", hub.heads["a/b"]]["data/train-0.parquet"])
    )


@slow
def test_faults_are_retried_and_no_document_is_lost_or_repeated(hub, online):
    texts = make_texts(12_000)
    hub.commit("a/b", {"train-0.jsonl.gz": gzip.compress(jsonl(texts[:6000])), "train-1.jsonl": jsonl(texts[6000:])})
    hub.faults += [
        Fault("/api/datasets/a/b(\\?|$)", 503),
        Fault("/tree/", 429, headers={"Retry-After": "1"}),
        Fault("/cdn/.*train-0", 0, times=3),
        Fault("/cdn/.*train-0", 403),  # the signature has run out
        Fault("/cdn/.*train-1", 429, headers={"RateLimit": '"resolvers";r=0;t=1'}),
        Fault("/cdn/.*train-1", 502),
    ]
    cli("source=hub", "source.name=a/b", *BYTES, env=online)
    assert texts_in("out") == texts
    assert not any(fault.times for fault in hub.faults)
    limited, following = next(pair for pair in pairwise(hub.asked("train-1")) if pair[0].status == 429)
    assert following.at - limited.at >= 1


@slow
def test_each_refusal_has_its_way_out(hub, online):
    data = {"train.parquet": parquet_of(["a"])}
    hub.commit("a/gated", data)
    hub.commit("a/script", data | {"script.py": b"raise SystemExit('it ran')"})
    hub.commit("a/configs", data, {"one": "*.parquet", "two": "*.parquet"})
    hub.commit("a/test-only", {"test.parquet": data["train.parquet"]})
    hub.commit("a/fine", data)
    hub.gated.add("a/gated")
    expected = {
        "a/gated": "hf auth login",
        "a/missing": "no data set named a/missing",
        "a/script": "source.path=hf://datasets/a/script/",
        "a/configs": "Set source.config to one such as: one, two",
        "a/test-only": "Set source.split to one of: test",
        "a/fine": "",
    }
    done = cli(
        "source=hub", f"source.name={','.join(expected)}", "tokenizer=bytes", "json=true", "-m", ok=False, env=online
    )
    for row, message in zip(json.loads(done.stdout), expected.values(), strict=True):
        assert message in (row["error"] or "") and bool(message) == bool(row["error"]), row


@slow
def test_an_unreachable_hub(online):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        env = online | {"HF_ENDPOINT": f"http://127.0.0.1:{closed.getsockname()[1]}"}
        assert "Cannot reach the Hub" in cli("source=fineweb", *BYTES, ok=False, env=env).stderr


@slow
def test_resuming_and_reproducing_keep_the_first_commit_and_the_token_is_saved_nowhere(hub, online):
    old = make_texts(60)
    first = hub.commit("a/b", {f"train-{n}.parquet": parquet_of(old[n * 30 :][:30]) for n in range(2)})
    hub.gated.add("a/b")
    hub.faults.append(Fault("/resolve/.*train-1", 400))
    env, arguments = online | {"HF_TOKEN": TOKEN}, ("source=hub", "source.name=a/b", "sink.shard_tokens=1k", *BYTES)
    said = cli(*arguments, "part=0", ok=False, env=env).stderr  # A part keeps the plan, even if it has made nothing.
    hub.commit("a/b", {"train-0.parquet": parquet_of(["rewritten"])})
    said += cli(*arguments, env=env).stderr
    assert texts_in("out") == old
    assert manifest_of("out")["sources"][0]["commit"] == first
    assert "the ids match" in cli("reproduce=out", "output_dir=again", env=env).stdout
    assert not any("Authorization" in request.headers for request in hub.requests if request.path.startswith("/cdn"))
    saved = b"".join(path.read_bytes() for path in Path().rglob("*") if path.is_file()) + said.encode()
    assert TOKEN.encode() not in saved and b"s3cr3t" not in saved


@slow
def test_what_the_readers_cannot_take_streams_through_datasets(hub, online):
    with zipfile.ZipFile(archive := io.BytesIO(), "w") as packed:
        packed.writestr("inner.jsonl", jsonl(["a", "b"]))
    hub.commit("a/b", {"train.zip": archive.getvalue()})
    cli("source=hub", "source.name=a/b", *BYTES, env=online)
    assert texts_in("out") == ["a", "b"]


@pytest.mark.thinned
@pytest.mark.parametrize(("separator", "card"), [(",", {}), ("|", {"sep": "|"}), (",", {"skipinitialspace": True})])
def test_a_csv_gives_the_same_documents_as_from_disk(here, separator, card):
    """The last card has an option that only `datasets` knows."""
    texts = ["NA", "null", "None", "nan", "007", "plain"]
    table = "".join(f"{number}{separator}{text}\n" for number, text in enumerate(["text", *texts])).encode()
    here.commit("a/b", {"train.csv": table}, {"default": "*.csv"}, **card)
    from_disk = build(Files(path=write("train.csv", table), delimiter=separator), "local")
    assert texts_in(build(Hub(name="a/b"))) == texts_in(from_disk) == texts


@pytest.mark.parametrize(
    "filters",
    [
        [["score", ">=", 3], ["lang", "in", ["fr", "zh"]]],
        [[["score", "<", 1]], [["lang", "==", "fr"], ["score", "!=", 4]]],
    ],
)
def test_a_cards_filters_apply_as_in_datasets(here, filters):
    import datasets

    scores, languages = [0, 1, None, 3, 4], ["en", "fr", "zh"]
    records = [
        {"text": text, "score": scores[n % 5], "lang": languages[n % 3]} for n, text in enumerate(make_texts(60))
    ]
    files = {"train.parquet": parquet_of(records, row_group_size=7)}
    here.commit("a/b", files, {"default": "*.parquet"}, filters=filters)
    expected = [record["text"] for record in datasets.load_dataset("a/b", split="train", streaming=True)]
    assert texts_in(build(Hub(name="a/b"))) == expected
    assert 0 < len(expected) < 30


@pytest.mark.parametrize("card", [{}, {"filters": [["score", ">=", 3]]}], ids=["plain", "with filters"])
def test_a_misspelt_field_of_where_is_named(here, card):
    files = {"train.parquet": parquet_of([{"text": "a", "score": 4, "meta": {"lang": "fr"}}])}
    here.commit("a/b", files, {"default": "*.parquet"}, **card)
    with pytest.raises(TokprepError, match=r"Did you mean meta\.lang\?"):
        build(Hub(name="a/b", where="meta.lnag==fr"))


def test_the_configs_of_one_data_set_share_one_reading_of_its_card(here):
    configs = {"fra_Latn": "x/*", "deu_Latn": "y/*", "spa_Latn": "z/*"}
    commit = here.commit("a/b", {f"{folder}/0.csv": b"text\nword\n" for folder in "xyz"}, configs, sep="|")
    Hub(name="a/b", lang="fr").listing()
    here.requests.clear()
    for source, folder in [(Hub(name="a/b", lang="de"), "y"), (Hub(name="a/b", config="spa_Latn"), "z")]:
        (file,) = source.listing().inputs
        assert file.path == f"hf://datasets/a/b@{commit}/{folder}/0.csv"
        assert json.loads(file.detail) == {"delimiter": "|"}
    assert not here.asked("/resolve/")
    with pytest.raises(TokprepError, match="has no config named ita_Latn"):
        Hub(name="a/b", config="ita_Latn").listing()
    with pytest.raises(TokprepError, match="has several configs"):
        Hub(name="a/b").listing()


def test_a_slow_listing_is_logged(here, monkeypatch, caplog):
    monkeypatch.setattr("tokprep.storage.remote.hub.SLOW_LISTING_SECONDS", 0.01)
    here.commit("a/b", {"train.parquet": parquet_of(["a"])})
    here.delay_seconds = 0.02
    with caplog.at_level("INFO", "tokprep"):
        Hub(name="a/b").listing()
    assert "Listing the files of a/b" in caplog.text


@pytest.mark.parametrize("folder", ["", "/data"])
def test_an_hf_folder_gives_only_its_split(here, folder):
    splits = ["train", "validation", "test"]
    here.commit("a/b", {f"data/{split}-00000-of-00001.parquet": parquet_of([split]) for split in splits})
    assert texts_in(build(f"hf://datasets/a/b{folder}")) == ["train"]
    assert texts_in(build(Files(path=f"hf://datasets/a/b{folder}", split="validation"), "other")) == ["validation"]


@slow
def test_hf_urls_with_globs_are_pinned(hub, online):
    files = {name: jsonl([name]) for name in ("d/p10.jsonl", "d/p2.jsonl", "d/deep/p1.jsonl", "e/p1.jsonl", "f.jsonl")}
    commit = hub.commit("a/b", files | {"b.py": b"", "e/README.md": b"hello"})
    cli(
        "source.path=[hf://datasets/a/b/d/*.jsonl,hf://datasets/a/b@main/e,hf://datasets/a/b/f.jsonl]",
        *BYTES,
        env=online,
    )
    assert texts_in("out") == ["d/p2.jsonl", "d/p10.jsonl", "e/p1.jsonl", "f.jsonl"]
    assert all(commit in file["path"] for file in manifest_of("out")["inputs"])


@slow
def test_the_advice_about_an_entry_of_a_mix_can_be_typed(hub, online):
    files = {"a/0.parquet": parquet_of(["one"]), "b/0.parquet": parquet_of(["two"])}
    hub.commit("me/wiki", files, {"a": "a/*", "b": "b/*"})
    mix = ("source=mix", "source.sources={wiki:{name:me/wiki}}", *BYTES)
    message = cli(*mix, env=online, ok=False).stderr
    assert "source.config" in message
    assert "source.KEY is source.sources.wiki.KEY" in message
    cli(*mix, "source.sources.wiki.config=b", env=online)
    assert texts_in("out") == ["two"]


@slow
def test_a_mix_of_a_file_and_a_preset_as_typed(hub, online):
    french = make_texts(2500, seed=1)
    hub.commit(
        "HuggingFaceFW/fineweb-2", {"fr/0.parquet": parquet_of(french)}, {"fra_Latn": "fr/*", "cmn_Hani": "fr/*"}
    )
    Path("a.jsonl").write_bytes(jsonl(make_texts(6000)))
    sources = "source.sources={a:{path:a.jsonl,weight:3},fr:{preset:fineweb2,lang:fr,weight:1}}"
    cli("source=mix", sources, "max_tokens=1M", *BYTES, env=online)
    manifest = manifest_of("out")
    assert manifest["tokens"] == 1_000_000
    assert [round(source["share"], 2) for source in manifest["sources"]] == [0.75, 0.25]


@pytest.mark.parametrize(
    ("lang", "configs", "expected"),
    [
        ("zh", ["zho_Hant", "zho_Hans"], "zho_Hans"),
        ("zh", ["cmn_Hani", "cmn_Hani_removed"], "cmn_Hani"),
        ("no", ["nno_Latn", "nob_Latn"], "nob_Latn"),
        ("zho_Hant", ["zho_Hant", "zho_Hans"], "zho_Hant"),
        ("nan", ["nan_Latn", "fra_Latn"], "nan_Latn"),
        ("zh-CN", ["cmn_Hani", "yue_Hani"], "cmn_Hani"),
        ("zh-TW", ["zho_Hans", "zho_Hant"], "zho_Hant"),
        ("la", ["lao_Laoo", "lat_Latn"], "lat_Latn"),
        ("bo", ["bos_Latn", "bod_Tibt"], "bod_Tibt"),
        ("br", ["brx_Deva", "bre_Latn"], "bre_Latn"),
        ("gn", ["gui_Latn", "gug_Latn"], "gug_Latn"),
        ("gn", ["gui_Latn", "grn_Latn"], "grn_Latn"),
        ("ar", ["ary_Arab", "arb_Latn", "arb_Arab"], "arb_Arab"),
        ("sr", ["srp_Latn", "srp_Cyrl"], "srp_Cyrl"),
    ],
)
def test_language_names(lang, configs, expected):
    assert config_for(lang, configs, "it") == expected


def test_an_unknown_language_lists_the_nearest():
    with pytest.raises(TokprepError, match="nearest are: fra_Latn"):
        config_for("frq_Latn", ["zho_Hans", "fra_Latn", "kor_Hang"], "it")
