// The three forms of multi-head latent attention, for attend() or expect().
#pragma once

#include <optional>

#include "core/mla/mla.h"
#include "reference/arithmetic.h"
#include "reference/attention/head.h"

namespace attncheck::reference {

Problem mla_decode_problem(const MlaArgs& args);

// For expect(), give the kernel's arithmetic: the keys and values then carry the errors of their projection.
Problem mla_prefill_problem(const MlaArgs& args, const std::optional<Arithmetic>& arithmetic = {});

// Packed entries carry the errors of their dequantization, which only a verdict needs.
Problem sparse_mla_problem(const SparseMlaArgs& args, bool with_errors = true);

}  // namespace attncheck::reference
