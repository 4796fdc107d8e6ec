"""The names under which a LoRA adapter's two matrices are stored in a layer."""

LORA_A, LORA_B = ADAPTER_PARTS = ("lora_a", "lora_b")


def is_adapter(path: str) -> bool:
    """Whether the array at `path` is one of an adapter's matrices."""
    return path.rpartition("/")[2] in ADAPTER_PARTS
