"""Follows docs/guides/cluster.md on the login host."""

from tests.guides import Reader, provide_gpt2, steps_of
from tests.support import contents, make_texts, write


def test_the_guide_gives_the_files_of_one_machine(login, gpt2_folder):
    write(login.folder / "data/a.jsonl", make_texts(6000))
    provide_gpt2(gpt2_folder, login.folder)
    steps = steps_of("docs/guides/cluster.md")
    Reader(lambda arguments: login.run("env", *login.variables, *arguments)).follow(steps)

    settings = [word for word in steps[0].code.split()[1:] if word != "action=plan"]
    login.tokprep(*settings, "tokenizer=gpt2", "output_dir=local/large")
    assert contents(login.folder / "outputs/large") == contents(login.folder / "local/large")
