"""Reading back what the trackers wrote: each figure's values, in the order of their steps."""

import json
import struct
from collections import defaultdict


def tensorboard(folder):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    [directory] = {file.parent for file in folder.rglob("events.out.tfevents.*")}
    events = EventAccumulator(str(directory)).Reload()
    return {tag: [event.value for event in events.Scalars(tag)] for tag in events.Tags()["scalars"]}


def wandb(folder):
    from wandb.proto.wandb_internal_pb2 import Record

    found = defaultdict(dict)
    for file in sorted(folder.glob("wandb/offline-run-*/*.wandb")):
        for data in _records(file.read_bytes()):
            history = Record.FromString(data).history
            for item in history.item:
                found[item.key or ".".join(item.nested_key)][history.step.num] = json.loads(item.value_json)
    return {name: [values[step] for step in sorted(values)] for name, values in found.items()}


def _records(log, block=32768, header=7):
    """LevelDB's log format. The library reads it only to upload it."""
    place, record = header, b""
    while place + header <= len(log):
        if block - place % block < header:
            place += block - place % block
            continue
        _, length, kind = struct.unpack_from("<IHB", log, place)
        place += header + length
        record += log[place - length : place]
        if kind in (1, 4) and place <= len(log):  # Whole, or the last piece.
            yield record
            record = b""
