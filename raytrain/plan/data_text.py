"""The report of `raytrain data`, as text."""

import textwrap
from collections.abc import Iterator, Mapping
from typing import Any

from raytrain.records.formatting import count, printable

_LONGEST_RUN = 1200
"""Of a longer run of like tokens, the middle is left out."""


def describe_preview(report: Mapping[str, Any]) -> str:
    blocks = []
    for source in report["sources"]:
        for number, example in enumerate(source["shown"], 1):
            body = textwrap.indent(_example(example), "  ")
            blocks.append(f"{source['name']}, example {number}\n{body}")
    if any("tokenizer" in source and source["shown"] for source in report["sources"]):
        blocks.insert(0, "The tokens in ⟦ ⟧ are predicted.")
    blocks += ["\n  ".join(_counts(source, report)) for source in report["sources"]]
    return printable("\n\n".join([*blocks, *(f"Problem: {each}" for each in report["problems"])]))


def _example(example: Any) -> str:
    if isinstance(example, dict):
        return "\n".join(f"{name or 'value'}: {value}" for name, value in example.items())
    text, segment = "", example[0]["segment"]
    for span in example:
        if span["kind"] == "padding":
            text += f"\n── {count(span['tokens'], 'token')} of padding"
            continue
        if span["segment"] != segment:
            text += f"\n── segment {(segment := span['segment'])}\n"
        words, half = span["text"], _LONGEST_RUN // 2
        if (extra := len(words) - _LONGEST_RUN) > 100:
            words = f"{words[:half]} … ({extra:,} more characters) … {words[-half:]}"
        text += f"⟦{words}⟧" if span["kind"] == "predicted" else words
    return text


def _counts(source: Mapping[str, Any], report: Mapping[str, Any]) -> Iterator[str]:
    size = source["examples"]
    yield source["name"]
    yield f"examples   {f'{size:,}' if size else 'unknown: a stream, or endless'}"
    yield "fields     " + ", ".join(f"{n} {kind}".strip() for n, kind in source["fields"].items())
    if "tokenizer" in source:
        counted = source["counted_examples"]
        sampled = f" (from {counted:,} examples)" * (counted != size)
        yield f"tokenizer  {source['tokenizer'] or 'unknown, so ids are shown'}"
        if size:
            yield f"tokens     {source['tokens']:,}{sampled * bool(source['padding_share'])}"
        yield f"padding    {source['padding_share']:.1%}{sampled}"
        yield f"predicted  {source['predicted_share']:.1%}{sampled}"
    if source.get("share", 1) != 1:
        yield f"share      {source['share']:.1%} of each batch"
    if steps := source.get("steps_per_epoch"):
        yield f"an epoch   {steps:,.1f} steps of {count(report['batch_size'], 'example')}"
    if epochs := source.get("epochs"):
        digits = 2 if epochs >= 0.1 else 4
        yield f"epochs     {epochs:,.{digits}f} in {count(report['max_iter'], 'step')}"
    yield from source["notes"]
