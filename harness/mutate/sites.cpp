#include "harness/mutate/sites.h"

#include <utility>

#include "core/keyed_random.h"
#include "harness/mutate/ptx_statement.h"

namespace attncheck {

Sites::Sites(std::shared_ptr<const KernelListing> listing) : listing_(std::move(listing)) {
  for (int32_t place = 0; place < std::ssize(listing_->places); ++place) {
    const bool is_in_source = listing_->file_of(place) != KernelListing::kNoSource;
    lines_.push_back(
        KeyedRandom(is_in_source ? 0 : listing_->id)(listing_->name)(listing_->chain_of(place)).bits());
  }
  std::unordered_map<uint64_t, int64_t> copies;
  StatementWords words;
  for (int32_t statement = 0; statement < std::ssize(listing_->statements); ++statement) {
    words.read(listing_->text_of(statement));
    const KeyedRandom expression =
        KeyedRandom(line_of(statement))[listing_->statements[statement].column](words.opcode());
    expressions_.push_back(expression.bits());
    sites_.push_back(expression[copies[expression.bits()]++].bits());
    statements_.emplace(expressions_.back(), statement);
    statements_.emplace(sites_.back(), statement);
  }
}

std::vector<int32_t> Sites::statements_of(uint64_t hash) const {
  std::vector<int32_t> found;
  for (auto [at, end] = statements_.equal_range(hash); at != end; ++at) found.push_back(at->second);
  return found;
}

}  // namespace attncheck
