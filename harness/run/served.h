// Narrows an operation's cases to what is served: the layers of --model, and the batches of --shapes.
#pragma once

#include <optional>

#include "harness/generate/batch_order.h"
#include "harness/ops/model/model_pins.h"
#include "harness/run/selection.h"

namespace attncheck {

class Served {
 public:
  explicit Served(const CaseOptions& options);  // reads both files

  const Names& notes() const { return notes_; }  // on the files

  // Why an operation that nobody named is no part of the run, or empty.
  std::string irrelevant_to(const std::string& op) const;

  // Rejects named operations if none of them takes one of the files.
  void expect_taken_by(const Names& ops) const;

  // Returns notes on the operation. Rejects it if no case is left.
  Names narrow(CaseSource& source) const;

 private:
  CaseKind kind_for(const CaseSource& source, const LayerPins& layer, Names& notes) const;
  void add_batches(const CaseSource& source, CaseKind& kind) const;
  Names coverage_notes(const CaseSource& source, const Names& layers) const;

  int64_t cases_;
  std::optional<ServedModel> model_;
  BatchOrder::Batches batches_;
  int64_t longest_ = 0;  // the most keys that one of their requests has
  Names notes_;
};

}  // namespace attncheck
