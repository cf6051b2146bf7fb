"""No step is rounded to bfloat16 in a model of another dtype, or where transformers works in float32."""

from hpex_hidet.gaudi._optimum.changes import Edit

CHANGES = [
    Edit("gptj", "sin, cos).to(torch.bfloat16)", "sin, cos).to(value.dtype)"),
    Edit("gptj", "pos_embd_dim).to(torch.bfloat16)", "pos_embd_dim).to(hidden_states.dtype)"),
    Edit(
        "deepseek_v2",
        "hidden_states.type(torch.bfloat16), self.weight.type(torch.bfloat16)",
        "hidden_states.float(), self.weight.float()",
    ),
]
