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
        return self.intercept(func, args, kwargs or {})
