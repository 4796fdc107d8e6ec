"""Pretrain a mixture of experts of Mixtral 8x7B's shape on four hosts of eight H100s.

    raytrain plan jobs/mixtral_8x7b.py --compile
    raytrain launch jobs/mixtral_8x7b.py job.root=s3://BUCKET/runs \\
        'dataloader_train.source.paths=s3://BUCKET/tokens/*.npy'

The data is shards of token ids below 32,000. Each GPU of a host has one expert of every layer, so
tokens travel inside a host, and weights between hosts. On a TPU v5p slice of 32 chips instead, add:

    cluster.accelerator=tpu cluster.accelerator_type=v5p cluster.topology=2x4x4 \\
        '~cluster.hosts' '~cluster.devices_per_host'
"""

import raytrain as rt

STEPS = 100_000


def make_config() -> rt.Config:
    tokens = rt.lazy(rt.TokenSource, paths="/data/tokens/*.npy", length=4096, split="train")
    return rt.HeldOutConfig(
        job=rt.JobConfig(project="examples", group="mixtral", name="8x7b"),
        model=rt.lazy(
            rt.build_model,
            task="causal-language-model",
            type="mixtral",
            vocab_size=32_000,
            hidden_size=4096,
            intermediate_size=14_336,
            num_hidden_layers=32,
            num_attention_heads=32,
            num_key_value_heads=8,
            num_experts=8,
            num_experts_per_tok=2,
            router_aux_loss_coef=0.02,
            max_position_embeddings=4096,
            rope_theta=1_000_000.0,
            scan_layers=True,
            remat="nothing_saveable",
        ),
        optimizer=rt.AdamWConfig(b2=0.95, weight_decay=0.1, max_grad_norm=1.0),
        scheduler=rt.SchedulerConfig(
            scheduler_type="cosine",
            learning_rate=3e-4,
            learning_rate_end=3e-5,
            warmup_steps=2000,
            steps=STEPS,
        ),
        dataloader_train=rt.DataConfig(source=tokens, batch_size=512, threads=8),
        model_parallel=rt.ModelParallelConfig(fsdp=-1, expert=8),
        cluster=rt.ClusterConfig(
            accelerator="gpu", accelerator_type="H100", hosts=4, devices_per_host=8
        ),
        trainer=rt.TrainerConfig(
            max_iter=STEPS,
            grad_accum_iter=8,
            compute_dtype="bfloat16",
            logging_iter=10,
            validation_iter=1000,
            max_val_iter=16,
        ),
        checkpoint=rt.CheckpointConfig(save_iter=1000, keep_last=3, keep_every=10_000),
    )
