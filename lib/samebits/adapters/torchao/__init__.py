"""torchao's paths for the MX and NVFP4 formats."""

from samebits.adapters.torchao.linear import mxfp4_linear as mxfp4_linear
from samebits.adapters.torchao.linear import mxfp8_linear as mxfp8_linear
from samebits.adapters.torchao.linear import nvfp4_linear as nvfp4_linear
from samebits.adapters.torchao.quantizers import mxfp4_quantizers as mxfp4_quantizers
from samebits.adapters.torchao.quantizers import mxfp8_quantizers as mxfp8_quantizers
from samebits.adapters.torchao.quantizers import nvfp4_quantizer as nvfp4_quantizer
from samebits.adapters.torchao.quantizers import nvfp4_two_level_quantizer as nvfp4_two_level_quantizer
