"""transformers' plain layers, against which serving engines are usually compared."""

from samebits.adapters.transformers.experts import deepseek_router as deepseek_router
from samebits.adapters.transformers.experts import eager_experts as eager_experts
from samebits.adapters.transformers.experts import grouped_experts as grouped_experts
from samebits.adapters.transformers.experts import mixtral_router as mixtral_router
from samebits.adapters.transformers.experts import qwen_router as qwen_router
from samebits.adapters.transformers.row_by_row import gelu as gelu
from samebits.adapters.transformers.row_by_row import gelu_tanh as gelu_tanh
from samebits.adapters.transformers.row_by_row import rms_norm as rms_norm
from samebits.adapters.transformers.row_by_row import rotary_adjacent as rotary_adjacent
from samebits.adapters.transformers.row_by_row import rotary_halves as rotary_halves
from samebits.adapters.transformers.row_by_row import silu as silu
from samebits.adapters.transformers.row_by_row import top_k_top_p as top_k_top_p
