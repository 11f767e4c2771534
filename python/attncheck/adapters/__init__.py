"""Other projects' kernels, each with its contract: `pytorch`, `vllm` and `sglang`. See docs/guide/adapters.md."""
