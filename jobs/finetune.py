"""Fine-tune SmolLM2-135M on your text. It needs `pip install 'raytrain[hf]'`.

    raytrain launch jobs/finetune.py 'dataloader_train.source.paths=notes/*.md'
    raytrain export ~/raytrain-runs/examples/finetune/smollm2 -o tuned

Without `paths` it reads the source of Python's standard library. More overrides:

    LoRA              model.lora_rank=8 scheduler.learning_rate=1e-3
    over 4-bit        model.quantization=nf4
    JSON, CSV         dataloader_train.source._target_=raytrain.RecordSource
    another model     model.pretrained=NAME dataloader_train.source.tokenizer=NAME
    one GPU           --local trainer.compute_dtype=bfloat16
"""

import raytrain as rt

MODEL = "HuggingFaceTB/SmolLM2-135M"
STEPS = 200


def make_config() -> rt.Config:
    text = rt.lazy(
        rt.TextSource,
        paths=rt.lazy(rt.python_source_files),
        length=256,
        tokenizer=MODEL,
        split="train",
        validation_fraction=0.05,
    )
    return rt.HeldOutConfig(
        job=rt.JobConfig(project="examples", group="finetune", name="smollm2"),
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
            scheduler_type="cosine", learning_rate=1e-4, warmup_steps=10, steps=STEPS
        ),
        dataloader_train=rt.DataConfig(source=text, batch_size=8),
        model_parallel=rt.ModelParallelConfig(fsdp=-1),
        cluster=rt.ClusterConfig(hosts=2),
        trainer=rt.TrainerConfig(
            max_iter=STEPS,
            logging_iter=5,
            validation_iter=50,
            max_val_iter=8,
            run_validation_on_start=True,
        ),
        checkpoint=rt.CheckpointConfig(save_iter=100, keep_last=2),
    )
