"""Chooses a job's tokenizer, and builds its encoder and the layout that its sink asks for."""

from dataclasses import replace
from datetime import date

from tokprep.chat.template import ChatSettings
from tokprep.errors import TokprepError
from tokprep.jobspec.identity import label_of
from tokprep.jobspec.settings import Spec, chat_sources, has_mask, ingredients, reads_text
from tokprep.output.describing import describe
from tokprep.output.manifest import TokenizerReport
from tokprep.reading.output import Output
from tokprep.sinks import Layout, Request
from tokprep.sources import Tokens
from tokprep.tokenization import Tokenizer
from tokprep.tokenization.encoder import Encoder
from tokprep.tokenization.resolved import Resolved
from tokprep.tokenization.tokenizer import DEFAULT_NAME


def choose_tokenizer(spec: Spec) -> tuple[str, Resolved]:
    """Return the name of the job's tokenizer, and the tokenizer itself.

    Usually this is the one that the settings name. But `reproduce` takes the original's saved copy, unless the settings
    differ. And a job that reads only outputs of tokprep, and names no tokenizer, takes the first one's copy.
    """
    sources = [item.source for item in ingredients(spec).values()]
    folders = [folder for source in sources if isinstance(source, Tokens) for folder in source.folders()]
    original = Output.open(spec.reproduce) if spec.reproduce else None
    if original and _same_tokenizer(spec, original):
        name = original.manifest.tokenizer.name
        resolved = _saved(spec, original)
    elif folders and spec.tokenizer.name == DEFAULT_NAME and not reads_text(spec):
        name = folders[0].manifest.tokenizer.name
        resolved = folders[0].tokenizer()
    else:
        name = spec.tokenizer.name
        resolved = _resolve(spec.tokenizer, spec)
    for folder in folders:
        if folder.manifest.tokenizer.vocabulary_hash != resolved.facts.vocabulary_hash:
            raise TokprepError(
                f"{folder.path} was made by another tokenizer ({folder.manifest.tokenizer.name}) than {name}, so their "
                "ids cannot go together. Set tokenizer.name to that one, or tokenize the text again."
            )
    return name, resolved


def _same_tokenizer(spec: Spec, original: Output) -> bool:
    """Return whether a job has the same settings for its tokenizer as the output that it reproduces."""
    keys = ("name", "revision", "pattern", "eos_token", "extra_tokens", "special_text", "chat_template")
    return all(describe(getattr(spec.tokenizer, key)) == original.manifest.config["tokenizer"].get(key) for key in keys)


def _resolve(tokenizer: Tokenizer, spec: Spec) -> Resolved:
    return tokenizer.resolve(for_chat=True) if chat_sources(spec) else tokenizer.resolve()


def _saved(spec: Spec, original: Output) -> Resolved:
    """Return the copy of the tokenizer that was saved with the output to reproduce."""
    saved = original.tokenizer()
    if saved.is_current:
        return saved
    # Other versions of the engines are installed here, and have to be compared afresh.
    copy = replace(spec.tokenizer, name=str(saved.folder), revision=None, pattern=None, chat_template=None)
    resolved = _resolve(copy, spec)
    return resolved if original.manifest.compat.has_exact_unigram else resolved.uncorrected()


def make_encoder(spec: Spec, resolved: Resolved) -> Encoder:
    settings = spec.tokenizer
    add_bos, add_eos = _framing(spec)
    resolved = resolved.for_chat() if chat_sources(spec) else resolved
    return Encoder(resolved, add_bos, add_eos, settings.engine, settings.trust_remote_code)


def _framing(spec: Spec) -> tuple[bool, bool]:
    """Return whether documents get a BOS, and whether an EOS. If the source is an output, its manifest decides."""
    if isinstance(spec.source, Tokens) and (folders := spec.source.folders()):
        return folders[0].manifest.tokenizer.add_bos, folders[0].manifest.tokenizer.add_eos
    return spec.tokenizer.add_bos, spec.tokenizer.add_eos


def make_layout(spec: Spec, name: str, encoder: Encoder, *, tables_have_mask: bool) -> Layout:
    """Ask the sink how it wants its shards, and refuse settings that do not fit. `name` is the tokenizer's."""
    request = Request(
        seq_len=spec.seq_len,
        vocabulary_size=encoder.resolved.facts.size,
        pads=spec.packer.pads,
        add_bos=encoder.add_bos,
        add_eos=encoder.add_eos,
        per_file=spec.per_file,
        label=label_of(spec),
        lang=spec.lang,
        model_id=str(spec.model_id or name),
        has_mask=has_mask(spec) or tables_have_mask,
    )
    layout = spec.sink.layout(request)
    if layout.stems and spec.parts > 1:
        raise TokprepError(
            f"sink={spec.sink.format} writes one file, which parts cannot share. "
            f"Set parts=1, and resources.tasks={spec.parts} to spread the work."
        )
    if spec.max_rows and not layout.row_tokens:
        raise TokprepError(f"sink={spec.sink.format} has no rows for max_rows to count. Use max_tokens.")
    return layout


def report_tokenizer(spec: Spec, name: str, encoder: Encoder, layout: Layout) -> TokenizerReport:
    """Describe the tokenizer for the plan and the manifest."""
    facts = encoder.resolved.facts
    report = TokenizerReport(
        name=name,
        commit=facts.commit,
        hash=facts.hash,
        vocabulary_hash=facts.vocabulary_hash,
        size=facts.size,
        eos_id=facts.eos_id,
        bos_id=facts.bos_id,
        pad_id=facts.pad_id if facts.pad_id is not None else (facts.eos_id or 0),
        add_bos=encoder.add_bos,
        add_eos=encoder.add_eos,
        eos_first=layout.separator_first and not encoder.add_bos,
    )
    if chat_sources(spec):
        chat = ChatSettings.of(encoder.resolved)
        report.chat_template = chat.fingerprint
        if chat.tells_the_date:
            report.chat_date = _chat_date(spec)
    return report


def _chat_date(spec: Spec) -> str:
    """Return the date for a chat template that asks for one: today, or the date of the output to reproduce."""
    original_date = Output.open(spec.reproduce).manifest.tokenizer.chat_date if spec.reproduce else None
    return original_date or date.today().isoformat()
