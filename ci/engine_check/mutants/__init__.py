"""The kernels whose mutants are measured, and their own projects' tests as case files."""
