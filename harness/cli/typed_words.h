// Help with a command line as people type it, before it is parsed and after it fails to parse.
#pragma once

#include "core/text.h"

namespace attncheck::cli {

// The words with each setting as one `--set NAME=VALUE`. The shell splits `--set head_dim = 64, 128` into
// several words, and `--set dtype=bf16,causal=1` holds two settings.
Names with_whole_settings(const Names& words);

// Rejects the first of `unused` that looks like an option, and suggests one of `known`.
void expect_known_options(const Names& unused, const Names& known);

}  // namespace attncheck::cli
