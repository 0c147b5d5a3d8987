"""Lets samebits see the torch operations that someone else's code runs."""

from __future__ import annotations

from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

Operation = torch._ops.OpOverload


class Interception(TorchDispatchMode):
    """While it is on, `intercept` runs in place of each operation. Compiled code stays compiled."""

    supports_higher_order_operators = True

    def intercept(self, func: Operation, args: Any, kwargs: dict[str, Any]) -> Any:
        raise NotImplementedError

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if types or not isinstance(func, Operation):
            return func(*args, **(kwargs or {}))
        result = self.intercept(func, args, kwargs or {})
        # FlashAttention 3 leaves some of its list of outputs undefined, and torch cannot take those back from Python.
        if isinstance(result, list) and str(func._schema.returns[0].type) == "List[Tensor]":
            return [torch.empty(0) if tensor is None else tensor for tensor in result]
        return result
