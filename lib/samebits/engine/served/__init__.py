"""An engine with its usual settings, driven through a fixed schedule. Importing this package does not import vLLM."""
