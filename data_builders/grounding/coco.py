"""Read a COCO JSON file as the rows of a table of boxes."""

from pathlib import Path
from typing import Any

from data_builders import formats
from data_builders.reader import Row, as_text


def records(path: Path, encoding: str | None = None) -> formats.Numbered | None:
    """Return a record for each annotation and for each image without any, or None if the file is not COCO."""
    if path.suffix.lower() != ".json" or not path.is_file():
        return None
    _, whole = next(formats.json_records(path, encoding), ("", None))
    return _flattened(path, whole) if isinstance(whole, dict) and "annotations" in whole else None


def _flattened(path: Path, whole: dict[str, Any]) -> formats.Numbered:
    with Row(str(path), {}).parsing():
        labels = {as_text(each["id"]): each["name"] for each in whole.get("categories", ())}
        images = {
            as_text(each["id"]): {name: value for name, value in each.items() if name not in ("width", "height")}
            | {"image": each["file_name"], "image_width": each.get("width"), "image_height": each.get("height")}
            for each in whole["images"]
        }
        annotations = list(whole["annotations"])
    bare = dict(images)
    for number, each in enumerate(annotations, 1):
        with Row(f"{path}, annotation {number}", {}).parsing():
            name = as_text(each["image_id"])
            if name not in images or len(each["bbox"]) != 4:
                raise ValueError("it needs the image_id of a listed image, and a bbox of four numbers")
            own = {key: value for key, value in each.items() if key not in ("width", "height")}
            box = dict(zip("xywh", each["bbox"], strict=True))
            record = {"label": labels.get(as_text(each.get("category_id")))} | images[name] | own | box
        bare.pop(name, None)
        yield f"annotation {number}", record
    for name, image in bare.items():
        yield f"image {name}", image | {"label": None}
