#include "core/attention/chosen.h"

#include "core/error.h"
#include "core/text.h"

namespace attncheck {

void ChosenBlocks::check(int64_t request, int64_t first_token, int64_t keys, int64_t block) const {
  const int64_t lists = entries_.shape[1];
  std::vector<int64_t> last_list(ceil_div(keys, block), -1);  // that held each block
  for (int64_t list = 0; list < entries_.shape[0] * lists; ++list) {
    const int64_t i = list / lists;
    const int64_t head = list % lists;
    for (int64_t n = 0; n < entries_.shape[2]; ++n) {
      const int64_t entry = entries_.integer(i, head, n);
      if (entry < 0) continue;
      if (entry >= std::ssize(last_list)) {
        reject("chosen[{},{},{}] is {}, but request {} has {}, in {} of {}", first_token + i, head, n, entry,
               request, count_of(keys, "key"), count_of(std::ssize(last_list), "block"), block);
      }
      if (last_list[entry] == list)
        reject("chosen[{},{},{}] is {}, which that list has already", first_token + i, head, n, entry);
      last_list[entry] = list;
    }
  }
}

void ChosenBlocks::sort() const {
  const int64_t lists = entries_.shape[1];
  std::vector<std::vector<bool>> is_listed(lists);
  starts_ = {0};
  for (int64_t list = 0; list < entries_.shape[0] * lists; ++list) {
    std::vector<bool>& listed = is_listed[list % lists];
    for (int64_t n = 0; n < entries_.shape[2]; ++n) {
      const int64_t entry = entries_.integer(list / lists, list % lists, n);
      if (entry < 0) continue;
      blocks_.push_back(static_cast<int32_t>(entry));
      if (entry >= std::ssize(listed)) listed.resize(entry + 1);
      listed[entry] = true;
    }
    std::sort(blocks_.begin() + static_cast<ptrdiff_t>(starts_.back()), blocks_.end());
    starts_.push_back(blocks_.size());
  }
  for (const std::vector<bool>& listed : is_listed) {
    for (int32_t block = 0; block < std::ssize(listed); ++block) {
      if (listed[block]) blocks_.push_back(block);
    }
    starts_.push_back(blocks_.size());
  }
}

std::span<const int32_t> ChosenBlocks::of_query(int64_t i, int64_t kv_head) const {
  std::call_once(sorted_, [this] { sort(); });
  const int64_t list = entries_.shape[1] == 1 ? i : i * entries_.shape[1] + kv_head;
  return std::span(blocks_).subspan(starts_[list], starts_[list + 1] - starts_[list]);
}

}  // namespace attncheck
