"""torch's own kernels."""

from samebits.adapters.torch.int4 import dense_linear as dense_linear
from samebits.adapters.torch.int4 import int4_kernel as int4_kernel
