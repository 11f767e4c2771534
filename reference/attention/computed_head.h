// A Head whose keys and values take work to find, so that they are made a block at a time and remembered.
#pragma once

#include <algorithm>
#include <map>
#include <mutex>

#include "reference/attention/softmax.h"

namespace attncheck::reference {

// A row for each key. The errors are needed only if the head is inexact.
struct ComputedBlock {
  Matrix keys;
  Matrix values;
  Matrix key_errors;
  Matrix value_errors;
  Matrix value_drifts;
};

// The blocks of all of a problem's heads. Past a limit on their size, it starts afresh.
class ComputedBlocks {
 public:
  template <class Make>
  std::shared_ptr<const ComputedBlock> find(const Head* head, int64_t first, const Make& make) {
    std::unique_lock lock(mutex_);
    if (const auto found = blocks_.find({head, first}); found != blocks_.end()) return found->second;
    lock.unlock();
    auto block = std::make_shared<const ComputedBlock>(make());
    lock.lock();
    if (numbers_ > kMostNumbers) {
      blocks_.clear();
      numbers_ = 0;
    }
    numbers_ += block->keys.size() + block->values.size() + block->key_errors.size() +
                block->value_errors.size() + block->value_drifts.size();
    return blocks_[{head, first}] = block;
  }

 private:
  static constexpr int64_t kMostNumbers = int64_t{1} << 27;  // 1 GiB: one head of 131,072 keys fits

  std::mutex mutex_;
  std::map<std::pair<const Head*, int64_t>, std::shared_ptr<const ComputedBlock>> blocks_;
  int64_t numbers_ = 0;
};

class ComputedHead : public Head {
 public:
  ComputedHead(std::shared_ptr<ComputedBlocks> blocks, int64_t keys)
      : blocks_(std::move(blocks)), keys_(keys) {}

  void key(int64_t j, double* numbers) const final { keys({j, j + 1}, numbers); }
  void value(int64_t j, double* numbers) const final { values({j, j + 1}, numbers); }
  void keys(KeyRange run, double* numbers) const final { copy(&ComputedBlock::keys, run, numbers); }
  void values(KeyRange run, double* numbers) const final { copy(&ComputedBlock::values, run, numbers); }
  void key_error(int64_t j, double* errors) const final {
    copy(&ComputedBlock::key_errors, {j, j + 1}, errors);
  }
  void value_error(int64_t j, double* errors) const final {
    copy(&ComputedBlock::value_errors, {j, j + 1}, errors);
  }
  void value_drift(int64_t j, double* drifts) const final {
    copy(&ComputedBlock::value_drifts, {j, j + 1}, drifts);
  }
  double bias_magnitude(int64_t /*row*/, int64_t /*j*/) const final { return 0; }

 private:
  static constexpr int64_t kKeys = 256;

  virtual ComputedBlock compute(int64_t first, int64_t count) const = 0;

  void copy(Matrix ComputedBlock::* part, KeyRange run, double* numbers) const {
    for (int64_t j = run.begin; j < run.end;) {
      const int64_t first = j / kKeys * kKeys;
      const auto block =
          blocks_->find(this, first, [&] { return compute(first, std::min(kKeys, keys_ - first)); });
      const Matrix& matrix = (*block).*part;
      const int64_t count = std::min(run.end, first + kKeys) - j;
      numbers = std::copy_n(matrix.row(j - first).data(), count * matrix.cols(), numbers);
      j += count;
    }
  }

  std::shared_ptr<ComputedBlocks> blocks_;
  int64_t keys_;
};

}  // namespace attncheck::reference
