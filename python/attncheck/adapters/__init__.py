"""Other projects' kernels and contracts: `pytorch`, `vllm` and `sglang`. See docs/guide/adapters.md."""
