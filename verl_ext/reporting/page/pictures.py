"""Make thumbnails of a run's images. Its logs hold no images, so they come from its data files."""

import base64
import io
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

from data_builders.images.decoding import decode
from data_builders.images.embedded import ids_with_images, pictures_in_row
from data_builders.images.pixels import BadImage
from data_builders.writer import sha256
from envs.core.errors import UserError
from envs.core.mix import TASK_FIELD
from verl_ext.runs.case_names import CaseNames
from verl_ext.runs.run_folder import data_file

_SIDE = 320


class Thumbnails:
    def __init__(self, folder: Path, data: Mapping[str, Any], hashes: Mapping[str, str], names: CaseNames) -> None:
        """Take the `data` section of the run's config, and the hashes that its files had when the run began."""
        self._folder, self._data, self._hashes, self._names = folder, data, hashes, names
        self.urls: dict[str, str] = {}
        self.notes: dict[str, None] = {}

    @property
    def size(self) -> int:
        return sum(map(len, self.urls.values()))

    def of(self, line: Mapping[str, Any]) -> list[str]:
        """Return the keys in `urls` of the thumbnails of an episode's images."""
        files = self._data["train_files" if line.get("split") == "train" else "val_files"] or []
        prefix = f"{task}/" if (task := line.get(TASK_FIELD, {}).get("name")) else ""
        line = self._names.with_ids(line)
        case = line["case"].removeprefix(prefix), line["patient"].removeprefix(prefix)
        found = [
            (file, row)
            for file in files
            for ability, row in self._rows.get(file, {}).get(case, ())
            if not task or ability == line[TASK_FIELD]["ability"]
        ]
        if len(found) > 1:
            self.notes["Cases that share their id and patient with another are shown without images."] = None
        return self._shrink(*found[0]) if len(found) == 1 and self._rows.keys() >= set(files) else []

    def _shrink(self, file: str, row: int) -> list[str]:
        keys = []
        for place, picture in enumerate(pictures_in_row(data_file(self._folder, file), row)):
            key = f"{list(self._rows).index(file)}-{row}-{place}"
            try:
                if key not in self.urls:
                    image, stream = decode(picture.read()), io.BytesIO()
                    image.thumbnail((_SIDE, _SIDE))
                    image.save(stream, "JPEG", quality=70)
                    self.urls[key] = f"data:image/jpeg;base64,{base64.b64encode(stream.getvalue()).decode()}"
                keys.append(key)
            except BadImage:
                self.notes[f"Some images of {Path(file).name} cannot be read, and are left out."] = None
        return keys

    @cached_property
    def _rows(self) -> dict[str, dict[tuple[str, str], list[tuple[str, int]]]]:
        found = {}
        began = (self._folder / "config.yaml").stat().st_mtime
        for file, digest in self._hashes.items():
            path = data_file(self._folder, file)
            try:
                if path.stat().st_mtime > began and sha256(path) != digest:
                    raise FileNotFoundError
                found[file] = ids_with_images(path)
            except (OSError, UserError):
                self.notes[f"Images are left out, since {path.name} has moved or changed since the run."] = None
        return found
