// How floating-point instructions start, pass on and drop the tags of NaNs and infinities.
#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>

#include "emulator/device/warp_instructions.h"
#include "emulator/ptx/instructions/numbers.h"
#include "emulator/ptx/machine/thread_block.h"
#include "emulator/ptx/trace/block_trace.h"

namespace attncheck::emulator::ptx::tracing {
namespace {

int elements_in(Type type) { return is_pair(type) ? 2 : 1; }
int element_bytes(Type type) { return bits_of(type) / 8 / elements_in(type); }

// A number is not finite if it has all of these bits.
uint64_t non_finite_bits(Type type) {
  switch (type) {
    case Type::f64: return uint64_t{0x7ff} << 52U;
    case Type::f16:
    case Type::f16x2: return 0x7c00;
    case Type::bf16:
    case Type::bf16x2: return 0x7f80;
    case Type::e4m3:
    case Type::e4m3x2: return 0x7f;
    case Type::e5m2:
    case Type::e5m2x2: return 0x7c;
    default: return 0x7f800000;
  }
}

// Of the number in the low bits.
double value_of(uint64_t bits, Type type) {
  const auto code = static_cast<uint32_t>(bits);
  switch (non_finite_bits(type)) {
    case 0x7f800000: return float_of(code);
    case 0x7f80: return from_bf16(code);
    case 0x7c00: return from_f16(code);
    case 0x7c: return from_f16(code << 8U);
    case 0x7f:  // the bias of e4m3 is 8 less than that of fp16
      return (code & 0x7fU) == 0x7f ? NAN : from_f16((code & 0x7fU) << 7U | (code & 0x80U) << 8U) * 256;
    default: return std::bit_cast<double>(bits);
  }
}

Mask non_finite_lanes(const Warp& warp, Ref ref, Type type) {
  if (ref.is_wide())
    return lanes_where([&](int lane) { return !std::isfinite(warp.lanes<double>(ref)[lane]); });
  const auto low = static_cast<uint32_t>(non_finite_bits(type));
  const uint32_t high = is_pair(type) ? low << (8 * element_bytes(type)) : low;
  const uint32_t* const words = warp.lanes(ref);
  return lanes_where([&](int lane) {
    return static_cast<int>((words[lane] & low) == low) | static_cast<int>((words[lane] & high) == high);
  });
}

Type type_of(Element element) {
  switch (element) {
    case Element::f16: return Type::f16;
    case Element::bf16: return Type::bf16;
    case Element::e4m3: return Type::e4m3;
    case Element::e5m2: return Type::e5m2;
    default: return Type::f32;
  }
}

}  // namespace

// A tag has the address of a number's top byte. The number may since have been widened with a shift, so
// memory is asked how much of it came from there.
uint64_t WarpTrace::start_of_loaded(uint64_t top, uint64_t code, int bytes) const {
  for (int size = bytes; size > 1; size /= 2) {
    const auto* const start = std::bit_cast<const std::byte*>(top + 1 - size);
    const Buffer& buffer = warp_.block().grid().buffer_of(start, size);
    const int64_t offset = offset_in(buffer.data, start);
    const uint64_t upper = code >> (8 * (bytes - size));
    if ((top + 1) % size == 0 && offset >= 0 && offset <= buffer.bytes - size &&
        std::memcmp(start, &upper, size) == 0)
      return top + 1 - size;
  }
  return top;
}

Number WarpTrace::number_in(int index, int lane, Type type, int element) {
  const int bytes = element_bytes(type);
  const uint64_t code = inputs_[index][lane] >> (8 * bytes * element);
  const double value = value_of(code, type);
  if (std::isfinite(value)) return {value, {}};
  NumberTag tag = numbers_.get(input(index), lane)[bytes * (element + 1) - 1];
  if (tag.story == 0 || tag.number_class() != NumberClass::unknown) return {value, tag};
  if (call_.stories()[tag.story].origin == Origin::load)
    tag.detail = start_of_loaded(tag.detail, code, bytes);
  return {value, call_.stories().confirm(tag, value)};
}

void WarpTrace::follow_floating() {
  const Meaning& at = *meaning_;
  const Mask wrong = warp_.active() & non_finite_lanes(warp_, output(), at.to);
  numbers_.clear(output(), warp_.active() & ~wrong);
  offsets_.clear(output(), warp_.active());
  if (wrong == 0) return;
  const int bytes = element_bytes(at.to);
  const int count = input_count();
  // A conversion of two numbers has the upper one first. copysign has the sign first.
  const bool takes_one = at.operation == Operation::move || at.opcode == "copysign";
  for_lanes(wrong, [&](int lane) {
    ByteTags tags;
    for (int element = 0; element < elements_in(at.to); ++element) {
      const double value = value_of(result(lane) >> (8 * bytes * element), at.to);
      if (std::isfinite(value)) continue;
      const auto operand = [&](int index) {
        return number_in(index, lane, at.from, is_pair(at.from) ? element : 0);
      };
      NumberTag& tag = tags[bytes * (element + 1) - 1];
      if (count == 1 || takes_one) {
        tag = call_.stories().follow(at, at.operation, operand(std::max(count - 1 - element, 0)), nullptr,
                                     value);
      } else if (count == 2) {
        Number first = operand(0);
        Number second = operand(1);
        if (at.operation == Operation::pick) {  // the operand that lost has no say
          if (class_of(first.value) != class_of(value)) first = {};
          if (class_of(second.value) != class_of(value)) second = {};
        }
        tag = call_.stories().follow(at, at.operation, first, &second, value);
      } else {
        tag = call_.stories().follow_fma(at, operand(0), operand(1), operand(2), value);
      }
    }
    set_numbers(output(), lane, tags);
  });
}

// One element of an mma's result, as a chain of multiply-adds. The inputs are four registers of A, and two of
// B.
NumberTag WarpTrace::follow_sum(int row, int column, Type a, Type b, Number sum, double result) {
  const int in_word = 4 / element_bytes(a);
  for (int k = 0; k < 8 * in_word && (!std::isnan(sum.value) || sum.tag.story == 0); ++k) {
    const int word = k / in_word;
    const Number left = number_in(row / 8 + word / 4 * 2, row % 8 * 4 + word % 4, a, k % in_word);
    const Number right = number_in(4 + word / 4, column * 4 + word % 4, b, k % in_word);
    const double next = sum.value + left.value * right.value;
    sum = {next,
           std::isfinite(next) ? NumberTag{} : call_.stories().follow_fma(*meaning_, left, right, sum, next)};
  }
  return call_.stories().follow(*meaning_, Operation::other, sum, nullptr, result);
}

void WarpTrace::follow_mma() {
  const auto [a, b, sum, saturates] = instruction_->detail<MmaForm>();
  if (sum == Element::s32) return forget(*instruction_, kAllLanes);
  const Type type = sum == Element::f16 ? Type::f16x2 : Type::f32;
  const int bytes = element_bytes(type);
  const int words = 4 / elements_in(type);
  std::array<Mask, 4> wrong{};
  for (int word = 0; word < words; ++word) wrong[word] = non_finite_lanes(warp_, output(word), type);
  if (wrong == std::array<Mask, 4>{}) return forget(*instruction_, kAllLanes);

  std::array<PerLane<ByteTags>, 4> tags;
  for (int i = 0; i < 4; ++i) {  // each lane has two columns of two rows
    const int word = i / elements_in(type);
    const int element = i % elements_in(type);
    for_lanes(wrong[word], [&](int lane) {
      const double value = value_of(result(lane, word) >> (8 * bytes * element), type);
      if (std::isfinite(value)) return;
      tags[word][lane][bytes * (element + 1) - 1] =
          follow_sum(lane / 4 + i / 2 * 8, lane % 4 * 2 + i % 2, type_of(a), type_of(b),
                     number_in(6 + word, lane, type, element), value);
    });
  }
  forget(*instruction_, kAllLanes);
  for (int word = 0; word < words; ++word)
    for_lanes(wrong[word], [&](int lane) { set_numbers(output(word), lane, tags[word][lane]); });
}

}  // namespace attncheck::emulator::ptx::tracing
