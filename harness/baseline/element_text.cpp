#include "harness/baseline/element_text.h"

#include <algorithm>
#include <charconv>
#include <cstring>

#include "core/error.h"
#include "core/text.h"

namespace attncheck::baseline {
namespace {

constexpr std::string_view kBitsPrefix = "bits ";
constexpr std::string_view kDigits = "0123456789abcdef";

void write_bits(const Tensor& tensor, int64_t flat, int64_t bits) {
  std::memcpy(tensor.data + flat * size_of(tensor.dtype), &bits, size_of(tensor.dtype));
}

std::optional<std::string> as_runs(const Tensor& tensor, size_t most) {
  std::string text;
  const int64_t count = tensor.numel();
  for (int64_t begin = 0; begin < count;) {
    const int64_t first = bits_at(tensor, begin);
    const auto run = [&](int64_t step) {
      int64_t length = 1;
      while (begin + length < count && first <= INT64_MAX - length - 1 &&
             bits_at(tensor, begin + length) == first + step * length)
        ++length;
      return length;
    };
    const int64_t same = run(0);
    const int64_t rising = run(1);
    text += begin == 0 ? "" : " ";
    text += same > 1     ? fmt::format("{}x{}", first, same)
            : rising > 1 ? fmt::format("{}:{}", first, first + rising)
                         : std::to_string(first);
    if (text.size() > most) return std::nullopt;
    begin += std::max(same, rising);
  }
  return text;
}

std::optional<std::string> as_bits(const Tensor& tensor, size_t most) {
  const int64_t count = tensor.numel();
  if (kBitsPrefix.size() + ceil_div(count, 4) > most) return std::nullopt;
  std::string digits(ceil_div(count, 4), 0);
  for (int64_t i = 0; i < count; ++i) {
    const int64_t bit = bits_at(tensor, i);
    if (bit != 0 && bit != 1) return std::nullopt;
    digits[i / 4] += static_cast<char>(bit << i % 4);
  }
  for (char& digit : digits) digit = kDigits[digit];
  return std::string(kBitsPrefix) + digits;
}

void read_bits(std::string_view digits, const Tensor& tensor) {
  const int64_t count = tensor.numel();
  if (std::ssize(digits) != ceil_div(count, 4) || digits.find_first_not_of(kDigits) != std::string_view::npos)
    reject("its bits are not {} hexadecimal digits", ceil_div(count, 4));
  for (int64_t i = 0; i < count; ++i) write_bits(tensor, i, kDigits.find(digits[i / 4]) >> i % 4 & 1U);
}

// Takes the number from the start of the text.
int64_t take_number(std::string_view& text) {
  int64_t number = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), number);
  if (error != std::errc()) reject("its elements have '{}' in place of a number", text.substr(0, 20));
  text.remove_prefix(end - text.data());
  return number;
}

bool take(std::string_view& text, char letter) {
  const bool is_there = text.starts_with(letter);
  text.remove_prefix(is_there ? 1 : 0);
  return is_there;
}

}  // namespace

int64_t bits_at(const Tensor& tensor, int64_t flat) {
  int64_t bits = 0;
  std::memcpy(&bits, tensor.data + flat * size_of(tensor.dtype), size_of(tensor.dtype));
  return tensor.dtype == DType::i32 ? static_cast<int32_t>(bits) : bits;
}

double value_of(DType dtype, int64_t bits) {
  return is_real(dtype) ? Tensor{dtype}.read_real(reinterpret_cast<const std::byte*>(&bits))
                        : static_cast<double>(bits);
}

std::optional<std::string> element_text(const Tensor& tensor, size_t most) {
  const Tensor compact = tensor.compact();
  const std::optional<std::string> runs = as_runs(compact, most);
  const std::optional<std::string> bits = as_bits(compact, runs ? runs->size() : most);
  return bits ? bits : runs;
}

void read_elements(std::string_view text, const Tensor& tensor) {
  if (text.starts_with(kBitsPrefix)) {
    read_bits(text.substr(kBitsPrefix.size()), tensor);
    return;
  }
  const int64_t count = tensor.numel();
  int64_t done = 0;
  for (; !text.empty(); take(text, ' ')) {
    const int64_t first = take_number(text);
    const int64_t step = take(text, ':') ? 1 : 0;
    int64_t length = step == 1 || take(text, 'x') ? take_number(text) : 1;
    if (__builtin_sub_overflow(length, step * first, &length) || length < 1 || length > count - done)
      reject("its runs do not fit its {}", count_of(count, "element"));
    for (int64_t i = 0; i < length; ++i) write_bits(tensor, done++, first + step * i);
  }
  if (done < count) reject("it has {} of its {}", done, count_of(count, "element"));
}

}  // namespace attncheck::baseline
