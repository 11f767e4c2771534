// The workloads whose counts are held, each with the least work that its shapes demand.
#pragma once

#include <functional>
#include <string>
#include <vector>

#include "bench/workloads.h"
#include "core/case_file.h"

namespace attncheck::bench {

// `bytes` holds all traffic, and `reads` only the loads.
enum class Bound : uint8_t { bytes, reads, mmas, nothing };

struct Subject {
  std::string name;
  std::function<Case()> build;

  // The case is one of this many equal slices of a real workload, and runs on as much of the device, rounded
  // up. Its blocks are then as long as the real ones, or shorter.
  int slices;

  Bound bound;            // what limits its speed; with `nothing` its counts are only reported
  int64_t bytes;          // that must be read
  int64_t multiply_adds;  // that must be done

  double most_bytes = 1.1;  // under Bound::bytes or Bound::reads, as a multiple of `bytes`
};

constexpr int kSlices = 32;

struct Totals {
  int64_t queries = 0;
  int64_t keys = 0;
  int64_t table_bytes = 0;
};

Totals totals_of(const Requests& requests, int64_t page_size);

std::vector<Subject> attention_subjects();
std::vector<Subject> mla_subjects();
std::vector<Subject> indexer_subjects();
std::vector<Subject> block_scores_subjects();
std::vector<Subject> subjects();

}  // namespace attncheck::bench
