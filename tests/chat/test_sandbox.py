"""The quicker sandbox renders as transformers' own does, and refuses what that refuses."""

import subprocess
import sys

import pytest
from jinja2.exceptions import TemplateError
from transformers.utils.chat_template_utils import _compile_jinja_template

from tokprep.chat.sandbox import compile_template

MESSAGE = {"role": "user", "items": "a key", "_private": 1, "calls": [{"name": "f"}], "nothing": None}


def outcome(template):
    try:
        return template.render(message=MESSAGE)
    except TemplateError as error:
        return type(error), str(error)


@pytest.mark.parametrize(
    "expression",
    [
        *("role", "calls[0].name", "nothing", "_private", "role.upper()", "get('role')", "items() | list"),
        *("missing", "missing is defined", "missing.deeper", "missing + 'a'"),
        *("__class__", "__class__.__mro__", "pop('role')", "calls.append(1)"),
    ],
)
def test_a_message_has_the_same_attributes_as_in_transformers(expression):
    source = "{{ message." + expression + " }}"
    untouched = _compile_jinja_template(source + "{# Transformers caches by source, so this one is its own. #}")
    assert outcome(compile_template(source)) == outcome(untouched)


def test_a_template_is_compiled_without_importing_all_of_transformers():
    program = (
        "import sys; from tokprep.chat.sandbox import compile_template;"
        "print(compile_template('{{ x | tojson }}').render(x={'a': '<b>'}), 'transformers' in sys.modules)"
    )
    printed = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True).stdout
    assert printed == '{"a": "<b>"} False\n'  # Jinja's own `tojson` would escape the angle brackets.
