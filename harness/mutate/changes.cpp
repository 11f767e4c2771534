#include "harness/mutate/changes.h"

#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <bit>
#include <charconv>
#include <cmath>
#include <limits>
#include <optional>
#include <utility>

#include "harness/mutate/ptx_statement.h"

namespace attncheck {
namespace {

struct Word {
  std::string_view ptx, plain;
};

// Each word may become the other of its pair.
using Pairs = std::initializer_list<std::pair<Word, Word>>;

template <class Number>
std::optional<Number> number_in(std::string_view text, int base) {
  Number number{};
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), number, base);
  return error == std::errc() && end == text.data() + text.size() ? std::optional(number) : std::nullopt;
}

class ChangeList {
 public:
  explicit ChangeList(std::string_view text) : old_(PtxStatement::parse(text)) {
    compare_otherwise();
    change_constants();
    drop_predicate();
    swap_operands();
    narrow_offset();
    remove_barrier();
    round_otherwise();
  }

  std::vector<Change> take() { return std::move(changes_); }

 private:
  void add(ChangeKind kind, std::string name, std::string words, std::string text) {
    changes_.push_back({kind, std::move(name), std::move(words), std::move(text)});
  }
  void add(ChangeKind kind, const std::string& words, std::string text) {
    add(kind, words, words, std::move(text));
  }

  void exchange_modifiers(ChangeKind kind, Pairs pairs) {
    for (const auto& [one, other] : pairs) {
      for (const auto& [from, to] : {std::pair{one, other}, {other, one}}) {
        if (!old_.has(from.ptx)) continue;
        PtxStatement changed = old_;
        *std::ranges::find(changed.modifiers, from.ptx) = to.ptx;
        add(kind, fmt::format("{} becomes {}", from.plain, to.plain), changed.text());
      }
    }
  }

  void compare_otherwise() {
    if (old_.is_one_of({"setp", "set"})) {
      exchange_modifiers(ChangeKind::comparison, {{{"lt", "<"}, {"le", "<="}},
                                                  {{"gt", ">"}, {"ge", ">="}},
                                                  {{"eq", "=="}, {"ne", "!="}},
                                                  {{"lo", "<"}, {"ls", "<="}},
                                                  {{"hi", ">"}, {"hs", ">="}},
                                                  {{"ltu", "<"}, {"leu", "<="}},
                                                  {{"gtu", ">"}, {"geu", ">="}},
                                                  {{"equ", "=="}, {"neu", "!="}}});
    } else if (old_.is_one_of({"min", "max"})) {
      PtxStatement changed = old_;
      changed.opcode = old_.opcode == "min" ? "max" : "min";
      add(ChangeKind::comparison, old_.opcode + " becomes " + changed.opcode, changed.text());
    }
  }

  void set_operand(size_t index, std::string_view how, const std::string& words, std::string operand) {
    PtxStatement changed = old_;
    changed.operands[index] = std::move(operand);
    add(ChangeKind::constant, fmt::format("operand {} {}", index, how), words, changed.text());
  }

  void change_integer(size_t index, int64_t value, int64_t least) {
    for (const int64_t step : {1, -1}) {
      int64_t changed = 0;
      if (__builtin_add_overflow(value, step, &changed) || changed < least) continue;
      set_operand(index, step > 0 ? "up" : "down", fmt::format("{} becomes {}", value, changed),
                  std::to_string(changed));
    }
  }

  // A wrong start for a sum or a maximum, or a factor that is 1% or 2% off.
  void change_float(size_t index, uint32_t bits) {
    constexpr uint32_t kStep = 1U << 17U;
    const auto value = std::bit_cast<float>(bits);
    const auto set = [&](std::string_view how, float changed) {
      set_operand(index, how, fmt::format("{:.4g} becomes {:.4g}", value, changed),
                  fmt::format("0f{:08X}", std::bit_cast<uint32_t>(changed)));
    };
    if (std::isinf(value) || value == 1) set("to 0", 0);
    if (value == 0) {
      set("to 1", 1);
      set("to -inf", -std::numeric_limits<float>::infinity());
    }
    if (!std::isnormal(value)) return;
    set("up", std::bit_cast<float>(bits + kStep));
    set("down", std::bit_cast<float>(bits - kStep));
  }

  void change_constants() {
    const bool is_wait = old_.has("wait_group");
    if (!is_wait && !old_.is_one_of({"add", "sub", "mul", "mad", "fma", "div", "rem", "min", "max", "shl",
                                     "shr", "and", "or", "xor", "bfe", "setp", "selp", "mov", "shfl"}))
      return;
    if (old_.has("pred")) return;
    const bool is_count = is_wait || old_.is_one_of({"shl", "shr", "bfe", "shfl"});
    const size_t end = old_.opcode == "shfl" ? 3 : old_.operands.size();  // not its masks
    for (size_t index = 0; index < std::min(end, old_.operands.size()); ++index) {
      const std::string_view operand = old_.operands[index];
      const bool is_float = operand.starts_with("0f") || operand.starts_with("0F");
      const bool is_hexadecimal = is_float || operand.starts_with("0x");
      const auto value = number_in<int64_t>(operand.substr(is_hexadecimal ? 2 : 0), is_hexadecimal ? 16 : 10);
      if (value && is_float) change_float(index, static_cast<uint32_t>(*value));
      if (value && !is_float) change_integer(index, *value, is_count ? 0 : INT64_MIN);
    }
  }

  void keep_operand(size_t index, const std::string& words) {
    if (old_.operands.size() < 3) return;
    add(ChangeKind::predicate, words,
        PtxStatement{old_.guard, "mov", old_.modifiers, {old_.operands[0], old_.operands[index]}}.text());
  }

  void drop_predicate() {
    if (!old_.guard.empty() && old_.is_one_of({"bra", "ret", "exit"})) {
      add(ChangeKind::predicate, "the branch is never taken", "");
    } else if (!old_.guard.empty()) {
      PtxStatement changed = old_;
      changed.guard.clear();
      add(ChangeKind::predicate, "its guard is dropped", changed.text());
    } else if (old_.opcode == "selp") {
      keep_operand(1, "it always selects its first value");
      keep_operand(2, "it always selects its second value");
    } else if (old_.is_one_of({"and", "or"}) && old_.has("pred")) {
      keep_operand(1, "its second condition is dropped");
      keep_operand(2, "its first condition is dropped");
    }
  }

  void swap_operands() {
    const bool is_ordered = old_.opcode == "setp" && !old_.has("eq") && !old_.has("ne") && !old_.has("equ") &&
                            !old_.has("neu") && !old_.has("nan") && !old_.has("num");
    const bool takes_addend = old_.opcode == "fma" || (old_.opcode == "mad" && old_.has("lo"));
    if (!is_ordered && !takes_addend && !old_.is_one_of({"sub", "div", "rem", "selp", "cvt", "prmt"})) return;
    const size_t first = takes_addend ? 2 : 1;
    if (old_.operands.size() < first + 2 || old_.operands[first] == old_.operands[first + 1]) return;
    PtxStatement changed = old_;
    std::swap(changed.operands[first], changed.operands[first + 1]);
    add(ChangeKind::operands,
        takes_addend ? "a factor and the addend are swapped" : "its operands are swapped", changed.text());
  }

  // A product of 64 bits is nearly always an offset.
  void narrow_offset() {
    const bool is_wide = old_.has("wide")
                             ? old_.has("s32") || old_.has("u32")
                             : !old_.has("hi") && (old_.has("s64") || old_.has("u64") || old_.has("b64"));
    if (!old_.is_one_of({"mul", "mad", "shl"}) || !is_wide || !old_.guard.empty()) return;
    const std::string words = "its product is held in 32 bits";
    const std::string& result = old_.operands[0];
    PtxStatement product = old_;
    std::string rest = fmt::format("; cvt.s64.s32 {0}, {0}", result);
    if (old_.opcode == "mad") {
      if (product.operands.back() == result) return;
      rest += fmt::format("; add.s64 {0}, {0}, {1}", result, product.operands.back());
      product.opcode = "mul";
      product.operands.pop_back();
    }
    add(ChangeKind::offset, words, product.text() + rest);
  }

  void remove_barrier() {
    if (old_.is_one_of({"bar", "barrier"}) && old_.has("sync"))
      add(ChangeKind::barrier, "the barrier is removed", "");
    if (old_.has("wait_group") || old_.has("wait_all")) add(ChangeKind::barrier, "the wait is removed", "");
  }

  void round_otherwise() {
    if (old_.opcode == "cvt" && !old_.has("satfinite")) {  // FP8 can only be rounded to nearest
      exchange_modifiers(ChangeKind::rounding,
                         {{{"rn", "rounding to nearest"}, {"rz", "rounding toward zero"}},
                          {{"rni", "rounding to nearest"}, {"rzi", "rounding toward zero"}},
                          {{"rmi", "rounding down"}, {"rpi", "rounding up"}}});
    }
    if (old_.is_one_of({"add", "sub", "mul", "fma", "div", "rcp", "ex2", "lg2", "tanh"}) && old_.has("f32") &&
        old_.guard.empty()) {
      add(ChangeKind::rounding, "its result is cut to bf16",
          fmt::format("{0}; and.b32 {1}, {1}, 0xffff0000", old_.text(), old_.operands[0]));
    }
  }

  PtxStatement old_;
  std::vector<Change> changes_;
};

// Triton gives each register of a load a value first, even if the load has no mask.
bool is_overwritten_by_load(const KernelListing& listing, int32_t statement) {
  const Names written = PtxStatement::parse(listing.text_of(statement)).written_registers();
  for (int32_t next = statement + 1; next < std::ssize(listing.statements) && written.size() == 1; ++next) {
    const PtxStatement later = PtxStatement::parse(listing.text_of(next));
    if (contains(later.read_registers(), written[0])) return false;
    if (later.opcode != "mov")
      return later.opcode == "ld" && later.guard.empty() && contains(later.written_registers(), written[0]);
  }
  return false;
}

}  // namespace

std::vector<Change> changes_of(const KernelListing& listing, int32_t statement) {
  const std::string_view text = listing.text_of(statement);
  if (text.find(';') != std::string_view::npos) return {};  // it is an edit's
  std::vector<Change> changes = ChangeList(text).take();
  if (!changes.empty() && text.starts_with("mov") && is_overwritten_by_load(listing, statement)) return {};
  return changes;
}

}  // namespace attncheck
