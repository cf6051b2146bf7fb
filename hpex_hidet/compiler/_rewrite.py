"""Puts our ops in a graph of Dynamo's."""

from typing import Any

import torch
from torch.fx import GraphModule

from hpex_hidet._ops.linear import beats_torch
from hpex_hidet.compiler._report import Entry, record


def rewrite(module: GraphModule, options: dict[str, Any]) -> dict[str, Any]:
    """Changes the module in place. From the options that are meant for Inductor, it gives those that it must get."""
    for node in module.graph.find_nodes(op="call_function", target=torch.nn.functional.linear):
        values = [node.meta["example_value"], *(one.meta["example_value"] for one in node.all_input_nodes)]
        is_plain = len(node.args) == 3 and len({value.dtype for value in values}) == 1
        if is_plain and values[2].dim() == 2 and beats_torch(values[0].device, values[0].dtype):
            node.target = torch.ops.hpex_hidet.linear.default
            record([Entry("linear", "", "")])
    module.recompile()
    return options
