"""Other projects' kernels and their contracts: `pytorch`, `vllm` and `sglang`. See docs/guide/adapters.md."""
