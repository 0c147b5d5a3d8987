"""torchao's paths for the MX and NVFP4 formats."""

from samebits.adapters.torchao.linear import mxfp4_linear as mxfp4_linear
from samebits.adapters.torchao.linear import mxfp8_linear as mxfp8_linear
from samebits.adapters.torchao.linear import nvfp4_linear as nvfp4_linear
