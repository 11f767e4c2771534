// Follows integers to the addresses that they become: what wrapped on the way, and which load they came from.
#include <array>
#include <optional>
#include <tuple>

#include "emulator/ptx/machine/thread_block.h"
#include "emulator/ptx/trace/block_trace.h"

namespace attncheck::emulator::ptx::tracing {
namespace {

using Terms = std::array<uint64_t, 3>;

uint64_t sign_extended(uint64_t word) { return static_cast<uint64_t>(int64_t{static_cast<int32_t>(word)}); }

// In 64 bits. Nothing for an operation, such as a mask or a remainder, after which a wrap no longer shows.
std::optional<uint64_t> exactly(Operation operation, int count, const Terms& terms) {
  const auto [a, b, c] = terms;
  if (count == 1) return operation == Operation::move ? std::optional(a) : std::nullopt;
  switch (operation) {
    case Operation::add: return a + b;
    case Operation::sub: return a - b;
    case Operation::mul:
    case Operation::mad: return a * b + c;
    case Operation::shl: return b < 64 ? std::optional(a << b) : std::nullopt;
    case Operation::bit_or:
      return (a & b) == 0 ? std::optional(a + b) : std::nullopt;  // a compiler's addition
    default: return std::nullopt;
  }
}

// A value that no table should hold is a likelier cause than any other, and then a later load than an
// earlier.
auto suspicion_of(const OffsetTag::Load& load) {
  constexpr int64_t kHuge = 1 << 30;
  return std::tuple(load.value < 0 || (load.value >= kHuge && load.value <= INT32_MAX), load.time);
}

}  // namespace

OffsetTag::Wrap WarpTrace::wrap_in(int lane) const {
  const Operation operation = meaning_->operation;
  const int count = input_count();
  if (count > 3) return {};
  OffsetTag::Wrap wrap;
  Terms as_signed{};  // PTX does not say whether 32 bits have a sign: add.s32 serves both
  Terms as_unsigned{};
  for (int i = 0; i < count; ++i) {
    const OffsetTag::Wrap own = offsets_.get(input(i), lane).wrap;
    if (wrap.at == nullptr) wrap = own;
    as_signed[i] = (input(i).is_wide() ? inputs_[i][lane] : sign_extended(inputs_[i][lane])) + own.excess;
    as_unsigned[i] = own.at != nullptr ? as_signed[i] : inputs_[i][lane];
  }

  // Compilers also extend the sign of the low half with a shift left by 32, and then one to the right.
  if (wrap.is_shifted) {
    if (operation == Operation::add) return wrap;
    if (operation != Operation::shr || count != 2 || inputs_[1][lane] > 32) return {};
    return {wrap.at, wrap.result, wrap.excess << (32 - inputs_[1][lane])};
  }
  if (operation == Operation::shl && output().is_wide() && count == 2 && inputs_[1][lane] == 32) {
    const uint64_t lost = as_signed[0] - sign_extended(inputs_[0][lane]);
    if (wrap.at == nullptr) wrap = {meaning_, static_cast<int64_t>(as_signed[0])};
    return lost == 0 ? OffsetTag::Wrap{} : OffsetTag::Wrap{wrap.at, wrap.result, lost, true};
  }

  const std::optional<uint64_t> exact = exactly(operation, count, as_signed);
  const std::optional<uint64_t> other = exactly(operation, count, as_unsigned);
  const uint64_t actual = output().is_wide() ? result(lane) : sign_extended(result(lane));
  if (!exact || exact == actual || other == actual || (output().is_wide() && wrap.at == nullptr)) return {};
  if (wrap.at == nullptr) wrap = {meaning_, static_cast<int64_t>(*exact)};
  wrap.excess = *exact - actual;
  return wrap;
}

// Those in which an untagged result may be other than exact. This only saves time.
Mask WarpTrace::lanes_that_may_wrap() const {
  const Operation operation = meaning_->operation;
  const int count = input_count();
  if (count == 0 || count > 3 || operation == Operation::other) return 0;
  if (output().is_wide())
    return operation == Operation::shl && inputs_[1][first_of(warp_.active())] == 32 ? kAllLanes : 0;
  if (operation == Operation::shl)
    return lanes_where(
        [&](int lane) { return (inputs_[0][lane] | 1U) << (inputs_[1][lane] % 32) > INT32_MAX; });
  const uint64_t safe = operation == Operation::mul || operation == Operation::mad ? 1U << 15U : 1U << 30U;
  Mask lanes = 0;
  for (int i = 0; i < count; ++i) lanes |= lanes_where([&](int lane) { return inputs_[i][lane] >= safe; });
  return lanes;
}

void WarpTrace::follow_integers() {
  const Mask lanes = tagged_inputs(offsets_) | (lanes_that_may_wrap() & warp_.active());
  offsets_.clear(output(), warp_.active() & ~lanes);
  for_lanes(lanes, [&](int lane) {
    OffsetTag tag{meaning_->operation == Operation::other ? OffsetTag::Wrap{} : wrap_in(lane), {}};
    for (int i = 0; i < input_count(); ++i) {
      if (meaning_->operation == Operation::pick && inputs_[i][lane] != result(lane)) continue;
      const OffsetTag::Load load = offsets_.get(input(i), lane).load;
      if (suspicion_of(load) > suspicion_of(tag.load)) tag.load = load;
    }
    set_offset(output(), lane, tag);
  });
}

void WarpTrace::check_address(int lane, bool has_faulted) {
  const OffsetTag tag = offsets_.get(addresses_->base, lane);
  if (tag.wrap.at != nullptr && addresses_->base.is_wide()) {
    call_.note_wrapped_access(tag.wrap, addresses_->values[lane], has_faulted,
                              [&] { return warp_.block().describe(instruction_->location); });
  }
  if (has_faulted && tag.load.at != nullptr) call_.note_fault(tag.load);
}

void WarpTrace::note_fault(const Fault& fault) {
  if (addresses_ && (fault.kind == FaultKind::invalid_access || fault.kind == FaultKind::misaligned))
    check_address(fault.thread % kLanes, true);
}

}  // namespace attncheck::emulator::ptx::tracing
