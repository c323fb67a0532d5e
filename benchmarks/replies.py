"""How real models' multiple-choice replies are read: `python -m benchmarks.replies FOLDER`.

The folder has .jsonl.gz files, with `options`, `reply`, `truth` and the letter that was `published` on each line.
"""

import argparse
import gzip
import json
import re
from collections import Counter
from pathlib import Path

from envs.core import Reply, read_choice

_ANNOUNCED = re.compile(r"answer is \(?([A-J])\b\)?((?:(?:,|,? and|,? or|/| &) ?\(?[A-J]\b\)?)*)")
_HALVES = {"all": slice(None), "odd": slice(0, None, 2), "even": slice(1, None, 2)}


def counts(file: Path, lines: str = "all") -> Counter[str]:
    """Count a file's replies. One has `one_letter` if all its "answer is (X)", and the lists after them, name one."""
    found: Counter[str] = Counter()
    with gzip.open(file, "rt", encoding="utf-8") as opened:
        rows = list(map(json.loads, opened))[_HALVES[lines]]
    for row in rows:
        read = read_choice(Reply(row["reply"]), row["options"])
        letters = set(re.findall("[A-J]", " ".join(map(" ".join, _ANNOUNCED.findall(row["reply"])))))
        one_letter = len(letters) == 1 and f"answer is ({min(letters)})" in row["reply"]
        facts = {"replies": True, "unreadable": read is None, "right": read == row["truth"]}
        facts |= {"published_right": row["published"] == row["truth"]}
        facts |= {"one_letter": one_letter, "as_published": one_letter and read == row["published"]}
        facts |= {"several": len(letters) > 1, "several_read": len(letters) > 1 and read is not None}
        found.update({name: int(holds) for name, holds in facts.items()})
    return found


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--lines", choices=_HALVES, default="all", help="which lines of each file, counted from 1")
    arguments = parser.parse_args()
    for each in sorted(arguments.folder.glob("*.jsonl.gz")):
        print(each.name.removesuffix(".jsonl.gz"), json.dumps(counts(each, arguments.lines)))
