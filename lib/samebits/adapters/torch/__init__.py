"""torch's own kernels."""

from samebits.adapters.torch.attention import flex_attention as flex_attention
from samebits.adapters.torch.attention import sdpa_cudnn as sdpa_cudnn
from samebits.adapters.torch.attention import sdpa_efficient as sdpa_efficient
from samebits.adapters.torch.attention import sdpa_flash as sdpa_flash
from samebits.adapters.torch.attention import sdpa_math as sdpa_math
from samebits.adapters.torch.experts import grouped_mm as grouped_mm
from samebits.adapters.torch.experts import scaled_grouped_mm as scaled_grouped_mm
from samebits.adapters.torch.int4 import dense_linear as dense_linear
from samebits.adapters.torch.int4 import int4_kernel as int4_kernel
from samebits.adapters.torch.row_by_row import gelu as gelu
from samebits.adapters.torch.row_by_row import gelu_tanh as gelu_tanh
from samebits.adapters.torch.row_by_row import rms_norm as rms_norm
from samebits.adapters.torch.row_by_row import silu as silu
from samebits.adapters.torch.scaled import functional_scaled_mm as functional_scaled_mm
from samebits.adapters.torch.scaled import int_mm as int_mm
from samebits.adapters.torch.scaled import scaled_mm_block as scaled_mm_block
from samebits.adapters.torch.scaled import scaled_mm_block_short_k as scaled_mm_block_short_k
from samebits.adapters.torch.scaled import scaled_mm_row as scaled_mm_row
from samebits.adapters.torch.scaled import scaled_mm_row_fast as scaled_mm_row_fast
from samebits.adapters.torch.scaled import scaled_mm_tensor as scaled_mm_tensor
from samebits.adapters.torch.scaled import scaled_mm_tensor_fast as scaled_mm_tensor_fast
