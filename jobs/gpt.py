"""Train a small byte-level transformer on two hosts, and print a sample of what it writes.

    raytrain launch jobs/gpt.py
    raytrain launch jobs/gpt.py 'dataloader_train.source.paths=books/*.txt'
    raytrain eval jobs/gpt.py dataloader_val.source.paths=test.txt '~trainer.max_val_iter'

By default it reads the source of Python's standard library. Either way, it validates on a
hundredth of the text, which it holds out.
"""

import raytrain as rt

STEPS = 400


class Sample(rt.Callback):
    def __init__(self, prompt: str, length: int) -> None:
        self.prompt, self.length = prompt, length

    def on_train_end(self, ctx: rt.Context) -> None:
        prompt = self.prompt.encode()
        window = ctx.config.dataloader_train.source.length
        tokens = rt.generate(ctx.model(), prompt, self.length, temperature=0.7, window=window)
        if ctx.rank == 0:
            print(f"Sample:\n{(prompt + bytes(tokens)).decode(errors='replace')}", flush=True)


def make_config() -> rt.Config:
    text = rt.lazy(rt.TextSource, paths=rt.lazy(rt.python_source_files), length=64, split="train")
    return rt.HeldOutConfig(
        job=rt.JobConfig(project="examples", group="gpt", name="bytes"),
        model=rt.lazy(
            rt.build_model,
            task="causal-language-model",
            type="llama",
            vocab_size=256,
            hidden_size=128,
            num_hidden_layers=4,
            num_attention_heads=4,
            scan_layers=True,
        ),
        optimizer=rt.AdamWConfig(weight_decay=0.01, max_grad_norm=1.0),
        scheduler=rt.SchedulerConfig(
            scheduler_type="cosine",
            learning_rate=3e-3,
            learning_rate_end=3e-4,
            warmup_steps=20,
            steps=STEPS,
        ),
        dataloader_train=rt.DataConfig(source=text, batch_size=16),
        model_parallel=rt.ModelParallelConfig(fsdp=-1),
        cluster=rt.ClusterConfig(hosts=2, accelerator="cpu"),
        trainer=rt.TrainerConfig(
            max_iter=STEPS,
            logging_iter=10,
            validation_iter=200,
            max_val_iter=10,
            callbacks={"sample": rt.lazy(Sample, prompt="\n", length=300)},
        ),
        checkpoint=rt.CheckpointConfig(save_iter=200),
    )
