"""What a resolved tokenizer has saved about conversations."""

import json
import re
from dataclasses import dataclass

import msgspec

from tokprep.errors import TokprepError, few
from tokprep.hashing import fingerprint
from tokprep.tokenization.resolved import Resolved
from tokprep.tokenization.tokenizer import chat_templates_in

_LIKE_A_TOKEN = re.compile(r"<[|｜][^<>\s'\"]+[|｜]>")


class _Added(msgspec.Struct):
    content: str


class _Definition(msgspec.Struct):
    added_tokens: list[_Added] = []


@dataclass(frozen=True)
class ChatSettings:
    templates: dict[str, str]  # by name
    special_tokens: dict[str, str]  # by the names that a template has for them
    added_tokens: list[str]
    control_tokens: list[str]  # the special ones, but for `tokenizer.extra_tokens` that the template does not write
    keeps_special_text: bool
    name: str = "the tokenizer"  # Where the templates come from, for messages.

    @classmethod
    def of(cls, tokenizer: Resolved) -> "ChatSettings":
        saved, facts = json.loads((tokenizer.folder / "tokenizer_config.json").read_bytes()), tokenizer.facts
        if "default" not in (templates := chat_templates_in(tokenizer.folder)):
            problem = f"has no default among its chat templates ({few(templates)})" if templates else ""
            raise TokprepError(
                f"The tokenizer {problem or 'has no chat template'}, and source.chat needs one. Set "
                "tokenizer.chat_template to a file, or to a tokenizer that has one; or name a chat model's tokenizer."
            )
        definition = tokenizer.folder / "tokenizer.json"
        added = msgspec.json.decode(definition.read_bytes() if definition.exists() else b"{}", type=_Definition)
        return cls(
            templates,
            {key: value for key, value in saved.items() if key.endswith("_token") and isinstance(value, str)},
            [*dict.fromkeys([*(token.content for token in added.added_tokens), *facts.special_tokens])],
            [*facts.special_tokens, *(token for token in facts.extra_tokens if token in templates["default"])],
            facts.split_special_tokens,
            tokenizer.template_name or str(tokenizer.folder),
        )

    @property
    def fingerprint(self) -> str:
        return fingerprint([self.templates, self.special_tokens])

    @property
    def tells_the_date(self) -> bool:
        return any("strftime_now" in source for source in self.templates.values())

    @property
    def lacking_tokens(self) -> list[str]:
        return sorted(set(_LIKE_A_TOKEN.findall(self.templates["default"])).difference(self.added_tokens))[:8]
