"""What a checkpoint keeps beside a built-in decoder's weights, so that an export needs no more.

It is one zip file. `index.json` has the fields that each pretrained model gave to its decoder, and
warnings for the export to repeat. `export/` has the files that go beside the exported weights.
"""

import io
import json
import zipfile
from collections.abc import Iterable
from typing import Any, NamedTuple

from flax import nnx

from raytrain.data.text_format import TextFormat
from raytrain.models.decoder.hf_config import Fields, pretrained_fields
from raytrain.models.decoder.models import Decoder
from raytrain.models.serving import ServingFiles, serving_files

_INDEX, _EXPORT = "index.json", "export/"


class ModelFiles(NamedTuple):
    pretrained: dict[str, Fields]
    serving: ServingFiles | None
    """None unless the whole model is a built-in decoder."""


def pack(model: Any, formats: Iterable[TextFormat]) -> bytes | None:
    """The zip file for a model that was trained on text in these formats, if it needs one."""
    modules = nnx.iter_modules(model) if isinstance(model, nnx.Module) else ()
    names = {each.config.pretrained for _, each in modules if isinstance(each, Decoder)}
    pretrained = {name: pretrained_fields(name) for name in sorted(filter(None, names))}
    serving = serving_files(model, formats) if isinstance(model, Decoder) else ServingFiles()
    if not pretrained and not serving.contents:
        return None
    index = json.dumps({"pretrained": pretrained, "warnings": serving.warnings}).encode()
    contents = {_INDEX: index} | {_EXPORT + name: data for name, data in serving.contents.items()}
    with zipfile.ZipFile(packed := io.BytesIO(), "w") as archive:
        for name, data in contents.items():
            # A bare ZipInfo has a fixed date, so that equal files give equal bytes.
            archive.writestr(zipfile.ZipInfo(name), data, zipfile.ZIP_DEFLATED, compresslevel=1)
    return packed.getvalue()


def unpack(packed: bytes) -> ModelFiles:
    """The inverse of `pack`."""
    with zipfile.ZipFile(io.BytesIO(packed)) as archive:
        index = json.loads(archive.read(_INDEX))
        names = (name for name in archive.namelist() if name.startswith(_EXPORT))
        contents = {name.removeprefix(_EXPORT): archive.read(name) for name in names}
    serving = ServingFiles(contents, index["warnings"]) if contents else None
    return ModelFiles(index["pretrained"], serving)
