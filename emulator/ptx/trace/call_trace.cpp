#include "emulator/ptx/trace/call_trace.h"

#include <fmt/core.h>

#include <algorithm>
#include <bit>
#include <ranges>
#include <tuple>

namespace attncheck::emulator::ptx::tracing {
namespace {

constexpr size_t kMostEvents = 6;
constexpr size_t kMostWraps = 3;

// Only in a tensor as large as this can an offset pass 32 bits.
constexpr uint64_t kFarBytes = uint64_t{1} << 31U;

bool is_same_place(const CodeSpot& a, const CodeSpot& b) {
  return a.kernel == b.kernel && a.place == b.place;
}

}  // namespace

void CallTrace::start_launch(const Program& program, const LaunchOptions& options) {
  ++launch_;
  const auto [entry, is_new] = meanings_by_kernel_.try_emplace(program.listing->id);
  if (is_new) entry->second = meanings_of(program);
  meanings_ = &entry->second;
  if (options.tensors == nullptr) return;
  for (const Buffer& buffer : options.tensors->buffers()) {
    if (buffer.name == nullptr) continue;
    Tensor& tensor = tensors_[std::bit_cast<uintptr_t>(buffer.data)];
    if (std::cmp_greater_equal(buffer.bytes, tensor.bytes))
      tensor = {buffer.name, static_cast<uint64_t>(buffer.bytes)};
  }
}

const std::pair<const uint64_t, CallTrace::Tensor>* CallTrace::tensor_at(uint64_t address) const {
  for (const auto& entry : std::views::reverse(tensors_)) {
    if (address - entry.first < entry.second.bytes) return &entry;
  }
  return nullptr;
}

std::string CallTrace::describe_address(uint64_t address) const {
  const auto* const tensor = tensor_at(address);
  if (tensor == nullptr) return "a variable";
  return fmt::format("{}, at byte {}", tensor->second.name, address - tensor->first);
}

NumberTag CallTrace::load_byte(const Meaning& at, uint64_t address) {
  const auto found = stored_.find(address);
  return found != stored_.end() ? found->second.tag : stories_.read(at, Origin::load, address);
}

void CallTrace::store_byte(uint64_t address, uint8_t value, NumberTag tag, bool is_scratch) {
  last_storing_launch_ = launch_;
  has_stored_to_tensor_ |= !is_scratch;
  if (may_be_non_finite(value)) {
    stored_[address] = {tag, launch_, is_scratch};
  } else {
    stored_.erase(address);
  }
}

OffsetTag CallTrace::load_integer(const Meaning& at, uint64_t address, int64_t value) {
  const auto found = stored_wraps_.find(address);
  return {found == stored_wraps_.end() ? OffsetTag::Wrap{} : found->second, {&at, address, value, ++loads_}};
}

void CallTrace::store_integer(uint64_t address, const OffsetTag::Wrap& wrap) {
  if (wrap.at != nullptr) {
    stored_wraps_[address] = wrap;
  } else {
    stored_wraps_.erase(address);
  }
}

// Where a kernel wraps on purpose, as in a hash or to take half of a packed pair, exact arithmetic leads into
// no tensor.
void CallTrace::note_wrapped_access(const OffsetTag::Wrap& wrap, uint64_t address, bool has_faulted,
                                    const std::function<std::string()>& chain) {
  const auto is_known = [&](const TracedEvent& event) { return is_same_place(event.spot, wrap.at->spot); };
  if (wrap.is_shifted ||
      (!has_faulted && (wraps_.size() >= kMostWraps || std::ranges::any_of(wraps_, is_known))))
    return;
  const uint64_t exact = address + wrap.excess;
  const auto* const tensor = tensor_at(exact);
  if (tensor == nullptr || (!has_faulted && tensor->second.bytes < kFarBytes)) return;
  std::erase_if(wraps_, is_known);
  // A pointer differs from run to run.
  const std::string value =
      tensor_at(wrap.result) != nullptr ? "a pointer" : fmt::format("the offset {}", wrap.result);
  wraps_.insert(has_faulted ? wraps_.begin() : wraps_.end(),
                {wrap.at->spot, fmt::format("{} wraps in 32 bits, so the access at {} misses {}", value,
                                            chain(), describe_address(exact))});
}

void CallTrace::note_fault(const OffsetTag::Load& load) {
  fault_sources_.push_back({load.at->spot, fmt::format("the address depends on the value {}, loaded from {}",
                                                       load.value, describe_address(load.address))});
}

// One tag of each story that has reached the results. NaN comes before infinity, and then the most frequent.
std::vector<NumberTag> CallTrace::wrong_results() const {
  // A launcher may copy a buffer of its own to the output. So without a wrong number in a tensor, what the
  // last launch left in scratch memory counts, and if no launch stored to a tensor, then what any launch
  // left.
  const auto rank_of = [&](const StoredByte& byte) {
    const bool is_minus_infinity = byte.tag.number_class() == NumberClass::minus_infinity;
    if (byte.tag.number_class() == NumberClass::unknown ||
        (is_minus_infinity && stories_[byte.tag.story].begins_harmlessly()))
      return 0;
    if (!byte.is_scratch) return launch_ + 1;
    return byte.launch == last_storing_launch_ || !has_stored_to_tensor_ ? byte.launch : 0;
  };
  int best = 1;
  for (const auto& [address, byte] : stored_) best = std::max(best, rank_of(byte));

  struct Group {
    NumberTag first;  // that has the lowest address
    int64_t count = 0;
  };
  std::map<std::pair<uint64_t, bool>, Group> groups;
  for (const auto& [address, byte] : stored_) {
    if (rank_of(byte) != best) continue;
    Group& group = groups[{uint64_t{byte.tag.story}, byte.tag.number_class() == NumberClass::nan}];
    if (group.count++ == 0 || byte.tag.detail < group.first.detail) group.first = byte.tag;
  }
  std::vector<Group> sorted;
  for (const auto& [key, group] : groups) sorted.push_back(group);
  std::ranges::stable_sort(sorted, {}, [](const Group& group) {
    return std::tuple(group.first.number_class() != NumberClass::nan, -group.count);
  });
  std::vector<NumberTag> tags;
  for (const Group& group : sorted) tags.push_back(group.first);
  return tags;
}

std::vector<TracedEvent> CallTrace::events() const {
  std::vector<TracedEvent> events = wraps_;
  events.insert(events.end(), fault_sources_.begin(), fault_sources_.end());

  // An unrolled loop has many instructions for one line, so each line speaks once in each role.
  std::vector<CodeSpot> starts;
  std::vector<CodeSpot> mixings;
  const auto add = [&](std::vector<CodeSpot>& seen, const CodeSpot& spot, std::string what) {
    if (std::ranges::any_of(seen, [&](const CodeSpot& old) { return is_same_place(old, spot); })) return;
    seen.push_back(spot);
    events.push_back({spot, std::move(what)});
  };
  for (const NumberTag tag : wrong_results()) {
    const Story& story = stories_[tag.story];
    const auto add_mixing = [&] {
      if (story.mixing.at != nullptr) add(mixings, story.mixing.at->spot, story.describe_mixing());
    };
    if (story.begins_harmlessly()) add_mixing();
    add(starts, story.start.at->spot, story.describe_start(tag.detail, describe_address(tag.detail)));
    add_mixing();
  }
  events.resize(std::min(events.size(), kMostEvents));
  return events;
}

}  // namespace attncheck::emulator::ptx::tracing
