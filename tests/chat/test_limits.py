"""A chat template that never ends is refused, and named."""

import resource
import subprocess
from pathlib import Path

import pytest

from tests.chat.talk import PLAIN, records, reply, user
from tests.support import command, slow, write

LOOP = "{% for a in range(100000) %}" * 3 + "BODY" + "{% endfor %}" * 3
SILENT_LOOP = LOOP.replace("BODY", "")
RECURSION = "{% macro f(n) %}{% if n %}{{ f(n - 1) }}{{ f(n - 1) }}{% endif %}{% endmacro %}{{ f(60) }}"
DOUBLING = "{% set ns = namespace(s='x') %}{% for a in range(99) %}{% set ns.s = ns.s ~ ns.s %}{% endfor %}"
ON_ONE_RECORD = "{% if messages[0].content == 'Spin.' %}" + LOOP.replace("BODY", "{{ 'x' * 999 ~ a }}") + "{% endif %}"


def with_limits():
    resource.setrlimit(resource.RLIMIT_DATA, (3 << 30, 3 << 30))
    resource.setrlimit(resource.RLIMIT_CPU, (60, 60))


@slow
@pytest.mark.parametrize(
    ("template", "setting", "problem"),
    [
        pytest.param(
            SILENT_LOOP, "source.train_on=assistant", "run for over 5 seconds on a short test conversation", marks=slow
        ),
        (ON_ONE_RECORD, "source.on_error=skip", "on the conversation that begins 'Spin."),
        pytest.param(RECURSION, "source.train_on=all", "run for over 5 seconds on a short test", marks=slow),
        pytest.param(DOUBLING, "source.train_on=all", "memory on a short test conversation", marks=slow),
        pytest.param("{{ 9 ** (9 ** 9) }}", "source.train_on=all", "run for over 5 seconds", marks=slow),
    ],
    ids=["loop", "on one record", "recursion", "doubling", "constant"],
)
def test_a_template_that_never_ends_is_refused(template, setting, problem):
    write("a.jsonl", records([[user("Hello."), reply("Hello.")], [user("Spin."), reply("No.")]]))
    path = write("loop.jinja", (template + PLAIN).encode())
    settings = ["source.path=a.jsonl", "source.chat=true", "tokenizer=bytes", "tokenizer.chat_template=loop.jinja"]
    arguments = command(*settings, setting, "output_dir=out", "resources.workers=1")
    done = subprocess.run(arguments, capture_output=True, text=True, preexec_fn=with_limits)
    assert done.returncode == 1 and "Traceback" not in done.stderr
    assert f"error: The chat template of {path} has" in done.stderr and problem in done.stderr
    assert not Path("out").exists()
