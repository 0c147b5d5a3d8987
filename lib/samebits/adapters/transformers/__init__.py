"""transformers' plain layers, against which serving engines are usually compared."""

from samebits.adapters.transformers.row_by_row import gelu as gelu
from samebits.adapters.transformers.row_by_row import gelu_tanh as gelu_tanh
from samebits.adapters.transformers.row_by_row import rms_norm as rms_norm
from samebits.adapters.transformers.row_by_row import rotary_adjacent as rotary_adjacent
from samebits.adapters.transformers.row_by_row import rotary_halves as rotary_halves
from samebits.adapters.transformers.row_by_row import silu as silu
from samebits.adapters.transformers.row_by_row import top_k_top_p as top_k_top_p
