"""Fine-tune SmolLM2-135M-Instruct on your conversations. It needs `pip install 'raytrain[hf]'`.

    raytrain data jobs/chat.py dataloader_train.source.paths=chats.jsonl
    raytrain launch jobs/chat.py dataloader_train.source.paths=chats.jsonl
    raytrain export ~/raytrain-runs/examples/chat/smollm2 -o tuned

A record is {"messages": [{"role": "user", "content": "..."}, {"role": "assistant", ...}]}, or is in
the ShareGPT form. Without `paths` it learns what the modules of Python's standard library are for.
More overrides:

    longer chats      dataloader_train.source.length=2048
    your template     dataloader_train.source.chat_template=template.jinja
    LoRA              model.lora_rank=8 scheduler.learning_rate=1e-3
    another model     model.pretrained=NAME dataloader_train.source.tokenizer=NAME
    one GPU           --local trainer.compute_dtype=bfloat16
"""

import json
import os
import re
import sysconfig
import tempfile
from pathlib import Path

import raytrain as rt

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
STEPS = 60


def sample_conversations() -> str:
    """Write a question on each module, with the first line of its docstring as the answer."""
    lines = []
    for path in map(Path, rt.python_source_files()):
        name = path.relative_to(sysconfig.get_path("stdlib")).with_suffix("").parts
        if summary := re.search(rb'(?m)\A(#.*\n|\n)*"""\s*([A-Z][ -~]+\.)$', path.read_bytes()):
            question = f"What is {'.'.join(name).removesuffix('.__init__')} for?"
            turns = [("user", question), ("assistant", summary[2].decode())]
            lines.append(json.dumps({"messages": [{"role": r, "content": c} for r, c in turns]}))
    file = Path(tempfile.gettempdir(), f"raytrain-chats-{os.getuid()}.jsonl")
    if not file.exists() or file.read_text() != "\n".join(lines):
        (draft := file.with_suffix(f".{os.getpid()}")).write_text("\n".join(lines))
        draft.replace(file)  # Other hosts on this machine may be reading it.
    return str(file)


def make_config() -> rt.Config:
    chats = rt.lazy(
        rt.RecordSource,
        paths=rt.lazy(sample_conversations),
        length=512,
        tokenizer=MODEL,
        chat_template=None,
        pack=True,
        split="train",
        validation_fraction=0.1,
    )
    return rt.HeldOutConfig(
        job=rt.JobConfig(project="examples", group="chat", name="smollm2"),
        model=rt.lazy(
            rt.build_model,
            task="causal-language-model",
            type="llama",
            pretrained=MODEL,
            scan_layers=True,
            lora_rank=0,
        ),
        optimizer=rt.AdamWConfig(weight_decay=0.01, max_grad_norm=1.0),
        scheduler=rt.SchedulerConfig(
            scheduler_type="cosine", learning_rate=5e-5, warmup_steps=5, steps=STEPS
        ),
        dataloader_train=rt.DataConfig(source=chats, batch_size=2),
        model_parallel=rt.ModelParallelConfig(fsdp=-1),
        cluster=rt.ClusterConfig(hosts=1),
        trainer=rt.TrainerConfig(
            max_iter=STEPS,
            logging_iter=5,
            validation_iter=20,
            max_val_iter=8,
            run_validation_on_start=True,
        ),
        checkpoint=rt.CheckpointConfig(save_iter=30, keep_last=2),
    )
