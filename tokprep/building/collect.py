"""`collect_dir`: links to the data files of several outputs, in one folder."""

import os
from pathlib import Path

from tokprep.errors import TokprepError
from tokprep.output.durable import inside
from tokprep.output.manifest import Manifest


def collect(folder: Path, manifest: Manifest, destination: Path) -> None:
    for shard in manifest.shards:
        # Every output has a train_000000, so such names get their folder's in front.
        is_generic = not manifest.config["per_file"] and shard.file.startswith((f"{shard.split}_", f"{shard.split}."))
        for name in shard.files.keys() - {shard.index}:
            target, link = inside(folder, name), destination / (f"{folder.name}_{name}" if is_generic else name)
            link.parent.mkdir(parents=True, exist_ok=True)
            if link.is_symlink() and not link.exists():
                link.unlink(missing_ok=True)
            try:
                link.symlink_to(target)
            except FileExistsError:
                if not os.path.samefile(link, target):
                    raise TokprepError(
                        f"{folder} is finished, but {link} is already there and belongs to something else. "
                        "Remove it, or choose another collect_dir."
                    ) from None
