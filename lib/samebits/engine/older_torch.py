"""Gives torch 2.11 the few functions of later releases that vLLM calls, for hosts whose torch cannot be changed."""

from __future__ import annotations

import inspect
import operator
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import fx
from torch.fx.passes import split_module as splitting


def supply_missing() -> None:
    if not hasattr(torch.accelerator, "empty_host_cache"):  # called as an engine shuts down
        vars(torch.accelerator)["empty_host_cache"] = getattr(torch._C, "_host_emptyCache", lambda: None)
    if "tuple_return" not in inspect.signature(splitting.split_module).parameters:  # passed as a model is compiled
        vars(splitting)["split_module"] = partial(_split_module, splitting.split_module)


def _split_module(split: Callable[..., Any], *arguments: Any, tuple_return: bool = False, **options: Any) -> Any:
    """Splits a graph. With `tuple_return`, a piece that has one result returns it in a tuple too."""
    whole: fx.GraphModule = split(*arguments, **options)
    for call in [node for node in whole.graph.nodes if tuple_return and node.op == "call_module"]:
        piece: Any = whole.get_submodule(call.target)
        if isinstance(result := (output := piece.graph.output_node()).args[0], fx.Node):
            output.args = ((result,),)
            piece.recompile()
            with whole.graph.inserting_after(call):
                first = whole.graph.call_function(operator.getitem, (call, 0))
            call.replace_all_uses_with(first, lambda user, first=first: user is not first)
    whole.recompile()
    return whole
