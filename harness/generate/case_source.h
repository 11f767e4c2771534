// The cases of one operation in a run.
#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "core/keyed_random.h"
#include "harness/generate/given.h"
#include "harness/types/operation.h"

namespace rc {
template <typename T>
class Shrinkable;
}  // namespace rc

namespace attncheck {

class BatchOrder;

// The cases of one kind of layer of a model. With shapes and no model, there is one kind that pins nothing.
struct CaseKind {
  Names pins;                           // NAME=VALUE
  Given given;                          // but for its batch
  std::shared_ptr<BatchOrder> batches;  // null without a file of shapes
};

// Case `index` depends on these fields and the index alone.
struct CaseSource {
  const Operation* operation = nullptr;
  Contract contract;        // the kernel's own
  AllowedSettings allowed;  // what it supports, narrowed by --set
  Size size = Size::quick;
  uint64_t seed = 0;
  int64_t most_trials = INT64_MAX;  // that one call of a sampler can afford
  std::vector<CaseKind> kinds;      // if there are any, cases take them in turn

  // A spec inside `allowed`. A shrink may leave `allowed`, which shows only once it is built. Rejects
  // settings that conflict.
  rc::Shrinkable<AnySpec> draw(int64_t index) const;

  // The same, but with no regard to what the cases before it combine. It is quick in a source that is used
  // once.
  rc::Shrinkable<AnySpec> draw_unplanned(int64_t index) const;

  // A spec near `parent`, which draw() or vary() of this source gave: one to three settings or sizes are
  // changed, with what follows from them, and the tensors have other values. It depends only on the parent,
  // the seed and `index`. A shrunk parent stands for the spec that it was shrunk from.
  rc::Shrinkable<AnySpec> vary(const AnySpec& parent, int64_t index) const;

  Case build(const AnySpec& spec) const;
  Case generate(int64_t index) const;  // draws and builds

  std::string file_name(int64_t index) const;  // under which that case is saved
  void expect_cases() const;                   // rejects settings whose limits conflict

  KeyedRandom random() const;
  Contract narrowed_contract() const;  // whose `supports` is `allowed`
  CaseKind kind_of(int64_t index) const;
  const GivenBatch* batch_of(int64_t index) const;  // null without a file of shapes

  // The setting that keeps a case of that kind from having the batch, or empty. `batch` may be null.
  std::string conflict(const CaseKind& kind, const GivenBatch* batch) const;
};

}  // namespace attncheck
