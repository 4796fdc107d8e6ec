"""How a source turns text into tokens, which whoever serves the trained model must repeat."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from raytrain.data.chat.template import ChatTemplate, template_text
from raytrain.data.chat.turns import TurnFinder
from raytrain.data.corpus.recipe import CHAT, Recipe
from raytrain.data.loading.grain_slices import wrapped_sources
from raytrain.data.mixture import parts_of
from raytrain.data.token_shards.folder import read_manifest, tokenizer_of
from raytrain.data.tokenizer import Tokenizer
from raytrain.errors import RaytrainError
from raytrain.storage.location import Location

_TEXT_SOURCES = ("TextSource", "RecordSource", "JsonLinesSource")


class TextFormat(NamedTuple):
    """A tokenizer, and the kind of records that it was given."""

    tokenizer: Tokenizer
    recipe: Recipe

    def end_tokens(self) -> list[int]:
        """The ids with which a document, a completion or an assistant's turn ends."""
        tokenizer, recipe = self
        template = recipe.chat_template or tokenizer.chat_templates().get("default")
        if recipe.kind != CHAT or not template:
            return tokenizer.ending[-1:].tolist()
        variables = {**tokenizer.special_tokens(), **recipe.chat_template_kwargs}
        endings = map(tokenizer.encode, TurnFinder(ChatTemplate(template, variables)).end_tokens)
        return [int(ids[0]) for ids in endings if len(ids) == 1] or tokenizer.ending[-1:].tolist()


def formats_of(source: Any) -> list[TextFormat]:
    """The text formats of the built-in sources that a source is, mixes or wraps."""
    parts = (part.source for part in parts_of(source))
    sources = (each for part in parts for each in (part, *wrapped_sources(part)))
    found = ((getattr(each, "tokenizer", None), getattr(each, "recipe", None)) for each in sources)
    return [
        TextFormat(t, r) for t, r in found if isinstance(t, Tokenizer) and isinstance(r, Recipe)
    ]


def formats_in_config(value: Any) -> Iterator[TextFormat]:
    """The text formats in a stored config. Any call with a `tokenizer` counts, even a user's."""
    if isinstance(value, Mapping):
        target, paths = str(value.get("_target_")), value.get("paths")
        first = next(iter(paths), None) if isinstance(paths, list) else paths
        with contextlib.suppress(RaytrainError):  # Other tools' shards, or files that are gone.
            if target.endswith("TokenSource") and isinstance(first, str):
                folder = Location(first, value.get("storage_options"))
                manifest = read_manifest(folder)
                yield TextFormat(tokenizer_of(folder, manifest), Recipe(manifest["kind"]))
                return
        if target.endswith(_TEXT_SOURCES) or isinstance(value.get("tokenizer"), str):
            template = value.get("chat_template")
            recipe = Recipe(CHAT, chat_template=template_text(template)) if template else Recipe()
            yield TextFormat(Tokenizer(value.get("tokenizer")), recipe)
            return
        value = list(value.values())
    for each in value if isinstance(value, list) else ():
        yield from formats_in_config(each)
