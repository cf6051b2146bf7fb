"""ALiBi's slopes reach attention, and count only real tokens."""

from hpex_hidet.gaudi._optimum.changes import Edit

CHANGES = [
    Edit("falcon", "train_with_flash_attention = self.training", "{} and alibi is None"),  # that path leaves them out
    Edit(  # the other branch is for tensor parallelism
        "bloom",
        "self.num_heads, hidden_states.dtype, self.training",
        "{} or (GaudiBloomForCausalLM.inference_tp_size or int(os.environ.get('WORLD_SIZE', 1))) == 1",
    ),
]
