"""Items of a batch that was read in one piece, which a DataLoader need not stack again."""

from collections.abc import Iterator, MutableMapping, Sequence
from typing import Any

import torch
from torch.utils.data._utils.collate import collate, default_collate_fn_map

Item = MutableMapping[str, torch.Tensor]


class Row(Item):
    """A row of a batch that is already stacked. Until somebody looks into it, it makes no tensors of its own."""

    __slots__ = ("batch", "own", "place")

    def __init__(self, batch: dict[str, torch.Tensor], place: int) -> None:
        self.batch, self.place = batch, place
        self.own: dict[str, torch.Tensor] | None = None

    def _opened(self) -> dict[str, torch.Tensor]:
        if self.own is None:
            self.own = {name: tensor[self.place] for name, tensor in self.batch.items()}
        return self.own

    def __getitem__(self, name: str) -> torch.Tensor:
        return self._opened()[name]

    def __setitem__(self, name: str, value: torch.Tensor) -> None:
        self._opened()[name] = value

    def __delitem__(self, name: str) -> None:
        del self._opened()[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._opened())

    def __len__(self) -> int:
        return len(self._opened())

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (self._opened(),)


def _collate_rows(rows: Sequence[Any], *, collate_fn_map: Any = None) -> Any:
    batch = rows[0].batch
    places = [row.place for row in rows if type(row) is Row and row.own is None and row.batch is batch]
    if len(places) == len(rows) and places == list(range(len(batch["input_ids"]))):
        return batch
    return collate([dict(row) for row in rows], collate_fn_map=collate_fn_map)


default_collate_fn_map[Row] = _collate_rows  # the extension point that `default_collate` documents
