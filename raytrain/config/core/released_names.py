"""The functions and classes that have moved since a release stored their names in its configs.

Enter each move here; tests/config/test_names.py fails if one is missing. What the package exports
is stored by that public name. Anything else goes on being stored by its old one.
"""

MOVED_NAMES = {
    "raytrain.config.held_out.HeldOutConfig": "raytrain.HeldOutConfig",
    "raytrain.config.lazy.lazy": "raytrain.lazy",
    "raytrain.config.loading.load_config": "raytrain.load_config",
    "raytrain.data.arrays.ArraySource": "raytrain.ArraySource",
    "raytrain.data.arrays.IdxSource": "raytrain.IdxSource",
    "raytrain.data.base.Split": "raytrain.data.split.Split",
    "raytrain.data.jsonl.JsonLinesSource": "raytrain.JsonLinesSource",
    "raytrain.data.shards.TokenSource": "raytrain.TokenSource",
    "raytrain.models.hf_import.LazyArray": "raytrain.models.hf_files.LazyArray",
    "raytrain.models.llama.Attention": "raytrain.models.decoder.blocks.Attention",
    "raytrain.models.llama.DecoderLayer": "raytrain.models.decoder.blocks.DecoderLayer",
    "raytrain.models.llama.FeedForward": "raytrain.models.decoder.blocks.FeedForward",
    "raytrain.models.llama_config.RopeScaling": "raytrain.models.decoder.rotary.RopeScaling",
    "raytrain.models.lora.Frozen": "raytrain.models.graph.Frozen",
    "raytrain.models.registry.ModuleRegistration": (
        "raytrain.config.registrations.ModuleRegistration"
    ),
    "raytrain.train.roles.model_roles": "raytrain.model_roles",
    "raytrain.train.state.TrainState": "raytrain.TrainState",
    "raytrain.train.step.TrainStep": "raytrain.TrainStep",
}
