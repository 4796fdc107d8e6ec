"""TensorBoard event files in the run folder, on a disk or in a bucket."""

import io
import os
import re
import struct
import time
from typing import Any

from PIL import Image

from raytrain.config.root import Config
from raytrain.errors import import_extra
from raytrain.storage import fence
from raytrain.storage.location import Location
from raytrain.trackers.feed import Values

FILE_BYTES = 1 << 20
BUCKET_PERIOD = 15.0

_FILE_NAME = re.compile(r"events\.out\.tfevents\.(\d+)\.from-step-(\d+)")


class EventFiles:
    """A `Tracker` that writes event files.

    Each holds whole steps and is named after its first, so that a rewind can replace the tail.
    """

    def __init__(self, config: Config) -> None:
        # Only the messages: the libraries' writers import cloud clients, which takes seconds.
        event_pb2 = import_extra("tensorboard.compat.proto.event_pb2", "tensorboard", "Writing it")
        self._crc = import_extra("google_crc32c", "tensorboard", "Writing it").value
        self._event = event_pb2.Event
        self._restart = event_pb2.SessionLog(status=event_pb2.SessionLog.START)
        self._folder = Location(config.job.run_dir) / "tensorboard"
        self._number = int(time.time())
        self._name = ""
        self._data = bytearray()
        self._stored = self._step = 0
        self._due = 0.0

    def resume(self, step: int) -> int:
        self._store()
        first = 0
        for match in filter(None, map(_FILE_NAME.fullmatch, reversed(self._folder.list()))):
            self._number = max(self._number, int(match[1]))
            file = self._folder / match[0]
            if not file.size():
                continue
            file.write_bytes(b"")  # An open TensorBoard gets stuck on a file that is deleted.
            if int(match[2]) <= step:
                first = int(match[2])
                break
        self._begin(first)
        # A TensorBoard that has already read the old files forgets their steps on this.
        self._add(self._event(wall_time=time.time(), step=first, session_log=self._restart))
        return first

    def write(self, step: int, values: Values, timestamp: float) -> None:
        if step > self._step and len(self._data) >= FILE_BYTES:
            self._store()
            self._begin(step)
        self._step = step
        event = self._event(wall_time=timestamp, step=step)
        for name, value in values.items():
            entry = event.summary.value.add(tag=name)
            if isinstance(value, bytes):
                entry.image.width, entry.image.height = Image.open(io.BytesIO(value)).size
                entry.image.encoded_image_string = value
            elif isinstance(value, str):
                entry.metadata.plugin_data.plugin_name = "text"
                entry.tensor.dtype = "DT_STRING"
                entry.tensor.string_val.append(value.encode(errors="replace"))
            else:
                entry.simple_value = value
        self._add(event)

    def flush(self) -> None:
        if self._folder.is_local or time.monotonic() >= self._due:
            self._store()
            self._due = time.monotonic() + BUCKET_PERIOD

    def close(self) -> None:
        self._store()

    def _begin(self, step: int) -> None:
        self._number += 1
        self._name = f"events.out.tfevents.{self._number:010d}.from-step-{step}"
        self._data, self._stored, self._step = bytearray(), 0, step
        self._add(self._event(wall_time=time.time(), file_version="brain.Event:2"))

    def _add(self, event: Any) -> None:
        payload = event.SerializeToString()
        for part in (struct.pack("<Q", len(payload)), payload):
            crc = self._crc(part)
            masked = ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF  # As TFRecord defines.
            self._data += part + struct.pack("<I", masked)

    def _store(self) -> None:
        if self._stored == len(self._data):
            return
        file = self._folder / self._name
        if file.is_local:  # TensorBoard keeps the file open, and would not notice a replacement.
            fence.check(file.url)
            os.makedirs(self._folder.url, exist_ok=True)
            with open(file.url, "ab") as stream:
                stream.write(self._data[self._stored :])
        else:
            file.write_bytes(bytes(self._data))
        self._stored = len(self._data)
