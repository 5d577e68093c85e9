import re
import shlex
from pathlib import Path

from tests.chat.talk import conversations, records
from tests.support import ROOT, cli, make_texts, slow, write


@slow
def test_the_commands_that_need_no_cluster_or_hub_data_set_work():
    write("data/a.jsonl", make_texts(500))
    write("chats.jsonl", records(conversations(5)))
    blocks = re.findall(r"```sh\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)
    lines = [line for block in blocks for line in block.splitlines() if line.startswith("python run.py")]
    local = [line for line in lines if not re.search("oscar|fineweb|slurm", line)]
    for line in local:
        cli(*shlex.split(line, comments=True)[2:])
    assert len(local) >= 4
    assert Path("outputs/mine/train_000000.bin").exists()


def test_the_first_job_of_the_manual(capsys):
    write("data/a.jsonl", make_texts(100))
    page = (ROOT / "docs/reference/glossary.md").read_text()
    for line in page.split("```sh\n")[1].split("```")[0].splitlines():
        cli(*shlex.split(re.sub(r"tokenizer\.name=\S+", "tokenizer=bytes", line))[2:])
    for text in (page, (ROOT / "docs/reference/outputs.md").read_text()):
        exec(text.split("```python\n")[1].split("```")[0], found := {})
    assert "torch.Size([2, 512])" in capsys.readouterr().out
    assert len(found["ids"]) == found["manifest"]["tokens"]


def test_the_links_of_the_manual_lead_somewhere():
    for page in [ROOT / "README.md", *ROOT.glob("docs/**/*.md")]:
        for path, anchor in re.findall(r"\]\(([\w./]*)(?:#([\w-]+))?\)", page.read_text()):
            text = (page.parent / (path or page.name)).read_text().replace("'", "")
            assert not anchor or f"# {anchor.replace('-', ' ')}\n" in text.lower(), (page.name, path, anchor)
