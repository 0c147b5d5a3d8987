"""torchao's paths for the MX and NVFP4 formats."""
