# A job in YAML: a registered model, chosen by name, on the source of Python's standard library.
#
#     raytrain launch jobs/tiny_llama.yaml
#
# `raytrain models` lists the names. `_target_` names a call, and ${...} refers to another value,
# so an override of dataloader_train.source.paths or trainer.max_iter reaches all that use it.
# To score it on all of some other text:
#
#     raytrain eval jobs/tiny_llama.yaml dataloader_val.source.paths=test.txt '~dataloader_val.source.split'

job: {project: examples, group: yaml, name: tiny-llama}

model:
  task: causal-language-model
  type: llama
  hidden_size: 64
  num_hidden_layers: 2
  num_attention_heads: 4
  num_key_value_heads: 2
  tie_word_embeddings: true

optimizer: {name: adamw, weight_decay: 0.01, max_grad_norm: 1.0}

scheduler:
  scheduler_type: cosine
  learning_rate: 0.005
  steps: ${trainer.max_iter}

dataloader_train:
  batch_size: 16
  source:
    _target_: raytrain.TextSource
    paths: {_target_: raytrain.python_source_files}
    length: 64
    split: train

dataloader_val:
  batch_size: 16
  source:
    _target_: raytrain.TextSource
    paths: ${dataloader_train.source.paths}
    length: ${dataloader_train.source.length}
    split: validation

trainer: {max_iter: 300, logging_iter: 20, validation_iter: 100, max_val_iter: 10}
