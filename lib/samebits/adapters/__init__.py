"""Other people's kernels as subjects, one module for each library. Importing a module does not import its library."""

LIBRARIES = ("fla", "flashinfer", "gemlite", "liger", "torch", "torchao", "transformers", "vllm")
