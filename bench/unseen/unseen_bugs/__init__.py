"""NumPy models of public kernel bugs that attncheck was not tuned on. See docs/internals/unseen-bugs.md."""
