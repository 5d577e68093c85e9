"""Make docs/reference/keys.md from tokprep/cli/keys.toml. Run it with `python -m tests.cli.keys_page`."""

from tests.support import ROOT
from tokprep.cli.help import sections

PAGE = ROOT / "docs/reference/keys.md"

_OPENING = """\
# Keys

<!-- Made from tokprep/cli/keys.toml by: python -m tests.cli.keys_page -->

This page lists every key with its default, as `--help` does. [Commands](commands.md) explains the syntax.
"""

_CLOSING = """\
## Rare cases

- Not every source has every `source` key. If you set one that it lacks, the error names the sources that have it.
- A mix's entries inherit these `source` keys: `text_key`, `join`, `where`, `keep`, `on_error`, `max_document_bytes`,
  and those for conversations.
- `source.split` of an earlier output is `train` or `val`.
- `transform.decontaminate.split` defaults to null, which reads every split.
- `per_file` mirrors the input's folders, and ignores `sink.shard_tokens`. It picks up files that are added later. With
  validation, it writes under `train/` and `val/`.
- `sink.shard_tokens` is rounded down to whole rows.
- In `collect_dir`, a name such as `train_000000.npy` gets the name of its output folder in front.
- `resources.scratch` needs up to 256 MB for each worker, plus each source's shuffle window and the index of `dedup`.
- In a source's YAML file, `suggests` gives defaults for `label` and `max_tokens`.
"""


def page_text():
    blocks = [_OPENING]
    for section in sections():
        blocks.append(f"## {section.title}\n")
        if section.note:
            blocks.append(f"{section.note}\n")
        rows = [f"`{setting}` | {description}\n" for setting, description in section.settings.items()]
        blocks.append("".join(["Setting | Meaning\n---|---\n", *rows]))
    return "\n".join([*blocks, _CLOSING])


if __name__ == "__main__":
    PAGE.write_text(page_text())
