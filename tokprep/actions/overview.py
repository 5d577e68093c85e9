"""`action=inspect` on a folder of outputs: list them, each with the settings in which it differs from the others."""

import re
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any, Literal, NamedTuple

import msgspec

from tokprep.building import leases
from tokprep.building.stored import lost_files
from tokprep.errors import TokprepError, explained, few
from tokprep.output.journal import published_shards
from tokprep.output.manifest import MANIFEST, TOKENIZER, Manifest
from tokprep.output.plan import Plan
from tokprep.settings import flatten
from tokprep.storage.file_names import is_hidden
from tokprep.storage.lease import running
from tokprep.storage.locate import open_store
from tokprep.storage.store import PLAN, WORK, OutputStore
from tokprep.tokenization.resolved import FACTS

_TARGET = "_target_"  # The key of a stage's class.


class ListedOutput(msgspec.Struct, kw_only=True):
    """One output in a folder."""

    name: str
    state: Literal["finished", "running", "unfinished", "damaged"]
    problem: str | None = None  # Why it counts as damaged.
    date: str | None = None  # When it was finished, or else when its plan was written. It is in ISO 8601, in UTC.
    tokens: int | None = None  # The tokens in the training shards that it has so far.
    size: int | None = None  # In bytes, with its work files.
    settings: dict[str, Any] = {}  # Its values of the settings that are not the same in all outputs.


class Overview(msgspec.Struct, kw_only=True):
    """The outputs that lie directly in a folder, the oldest first."""

    folder: str
    outputs: list[ListedOutput]


class _Settings(NamedTuple):
    """An output's settings, by their full keys."""

    values: dict[str, Any]
    chosen: set[str]  # The keys of its identity: those that affect its bytes and differ from their defaults.


def overview(store: OutputStore) -> Overview | None:
    """List the outputs in a folder. Return None if it has none, or is an output itself."""
    if _is_output(store) or store.size(MANIFEST) is not None:
        return None
    children = [open_store(f"{store}/{name}") for name in store.children() if not is_hidden(name)]
    stores = {child.name: child for child in children if _is_output(child)}
    if not stores:
        return None

    outputs = {}
    settings = {}
    for name, child in stores.items():
        outputs[name] = ListedOutput(name=name, state="unfinished")
        try:
            with explained():
                stored = Manifest.read(child) or Plan.read(child)
                if stored is None:
                    raise TokprepError(f"{child} has no {MANIFEST}. Copy it again, or build it again.")
                settings[name] = _settings_of(stored)
                _fill_in(outputs[name], child, stored)
        except TokprepError as error:
            outputs[name].state = "damaged"
            outputs[name].problem = str(error)

    unfinished = [name for name, output in outputs.items() if output.state == "unfinished"]
    name_by_lease = {lease: name for name in unfinished for lease in leases.of_all_work(stores[name])}
    for lease in running(name_by_lease):  # This may wait for a few heartbeats, so it watches all outputs at once.
        outputs[name_by_lease[lease]].state = "running"

    keys = _differing_keys(list(settings.values()))
    for name, (values, _) in settings.items():
        outputs[name].settings = _as_typed({key: values[key] for key in keys if key in values})
    return Overview(folder=str(store), outputs=sorted(outputs.values(), key=lambda output: output.date or ""))


def _is_output(store: OutputStore) -> bool:
    with suppress(PermissionError, TokprepError):  # A folder may be another user's.
        return any(store.size(name) is not None for name in (PLAN, f"{TOKENIZER}/{FACTS}"))
    return False


def _settings_of(stored: Manifest | Plan) -> _Settings:
    values = flatten(stored.config) | stored.identity
    if "source.sources" in values:
        # The identity lists the entries of weight 0 last, so a mere change of weights would look like another order.
        values["source.sources"] = list(stored.config["source"]["sources"])
    return _Settings(values, set(stored.identity))


def _fill_in(output: ListedOutput, store: OutputStore, stored: Manifest | Plan) -> None:
    """Set the date, size, tokens and state of `output`. Raise an error if it was finished but has lost files."""
    is_finished = isinstance(stored, Manifest)
    if modified := store.modified(MANIFEST if is_finished else PLAN):
        output.date = datetime.fromtimestamp(modified, UTC).isoformat(timespec="milliseconds")
    output.size = 0
    for name in [*store.names(), *store.names(WORK)]:
        # A running job may remove a file at any moment, and a link that leads out of the folder takes no room in it.
        with suppress(FileNotFoundError, TokprepError):
            output.size += store.size(name) or 0
    if isinstance(stored, Plan):
        output.tokens = sum(shard.length - shard.padding for shard in published_shards(store) if shard.split == "train")
        return
    output.tokens = stored.tokens
    if lost := lost_files(store, stored):
        raise TokprepError(f"{store} has lost all or part of {few(lost, 3)}. Run the command that builds it again.")
    output.state = "finished"


def _differing_keys(outputs: list[_Settings]) -> list[str]:
    """Return the keys on which the outputs disagree."""
    all_keys = sorted({key for output in outputs for key in output.values})
    return [key for key in all_keys if _differs(key, outputs)]


def _differs(key: str, outputs: list[_Settings]) -> bool:
    """Tell whether a key is worth showing, as it tells some of the outputs apart."""
    with_key = [output.values for output in outputs if key in output.values]
    if any(key in output.chosen for output in outputs):
        some_lack_it = len(with_key) < len(outputs)
        return some_lack_it or any(values[key] != with_key[0][key] for values in with_key)

    # No output has the key in its identity. Another class of stage, or another release, may lack the key or have
    # another default, and that is not worth showing. So compare only outputs that have the key and the same class.
    stage = key.rpartition(".")[0]
    class_key = f"{stage}.{_TARGET}"
    value_by_class = {values.get(class_key): values[key] for values in with_key}
    return any(values[key] != value_by_class[values.get(class_key)] for values in with_key)


def _as_typed(settings: dict[str, Any]) -> dict[str, Any]:
    """Rewrite stored settings as a user would type them. A built-in stage's class becomes its option's name.

    >>> _as_typed({"packer._target_": "tokprep.packers.BestFit", "source.sources.web.source.path": ["web"]})
    {'packer': 'best_fit', 'source.sources.web.path': ['web']}
    """
    typed = {}
    for stored_key, value in settings.items():
        # A mix stores source.sources.NAME.source.KEY for what is typed as source.sources.NAME.KEY.
        key = re.sub(r"^(source\.sources\.[^.]+)\.source\.", r"\1.", stored_key)
        stage, _, last = key.rpartition(".")
        is_built_in_class = last == _TARGET and str(value).startswith("tokprep.")
        if not is_built_in_class:
            typed[key] = value
            continue
        class_name = value.rpartition(".")[2]
        snake_case = re.sub(r"(?<=.)([A-Z])", r"_\1", class_name).lower()
        option = class_name.lower() if stage == "sink" else snake_case
        if stage in ("source", "packer", "sink"):
            typed[stage] = option
        elif stage.startswith("transform.") and stage != f"transform.{option}":
            # This transform's name does not tell its class. For the others, the key `transform` already does.
            typed[key] = value
    return typed
