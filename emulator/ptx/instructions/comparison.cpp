// Comparisons, and choices between two values.
#include <algorithm>

#include "emulator/ptx/instructions/instructions.h"
#include "emulator/ptx/instructions/lanewise.h"
#include "emulator/ptx/instructions/numbers.h"

namespace attncheck::emulator::ptx {
namespace comparison {

// Whether the comparison holds, as 0 or 1, for each way in which two values can stand.
struct Truth {
  uint32_t less, equal, greater, unordered;
};

template <class T>
uint32_t compare(Truth truth, T a, T b) {
  const uint32_t otherwise = std::is_integral_v<T> || a > b ? truth.greater : truth.unordered;
  return a < b ? truth.less : a == b ? truth.equal : otherwise;
}

template <class T>
T select(T a, T b, uint32_t choice) {
  const T chosen = T{0} - (choice & 1U);
  return (a & chosen) | (b & ~chosen);
}

float low_half(uint32_t pair) { return from_f16(pair); }
float high_half(uint32_t pair) { return from_f16(pair >> 16U); }

struct Classes {
  uint8_t zero, subnormal, normal, infinite, nan;
};

template <class T>
uint32_t test(Classes wanted, T a) {
  if (!std::isfinite(a)) return std::isnan(a) ? wanted.nan : wanted.infinite;
  return std::isnormal(a) ? wanted.normal : a == 0 ? wanted.zero : wanted.subnormal;
}

Truth need_comparison(Statement& s, Type type) {
  static constexpr Truth kOrdered[] = {{0, 1, 0, 0}, {1, 0, 1, 0}, {1, 0, 0, 0},
                                       {1, 1, 0, 0}, {0, 0, 1, 0}, {0, 1, 1, 0}};
  constexpr int kCount = std::size(kOrdered);
  if (!is_float(type)) {
    const bool has_no_order = name_of(type).starts_with('b');
    const int which = s.need_choice(has_no_order      ? "eq ne"
                                    : is_signed(type) ? "eq ne lt le gt ge"
                                                      : "eq ne lt le gt ge lo ls hi hs");
    return kOrdered[which < kCount ? which : which - 4];
  }
  const int which = s.need_choice("eq ne lt le gt ge equ neu ltu leu gtu geu num nan");
  if (which >= 2 * kCount) return which == 2 * kCount ? Truth{1, 1, 1, 0} : Truth{0, 0, 0, 1};
  Truth truth = kOrdered[which % kCount];
  truth.unordered = which / kCount;
  return truth;
}

Handler compare_handler(Type type) {
  if (!is_float(type)) return ATTNCHECK_FOR_INTEGER(compare, type);
  return is_wide(type) ? lanewise<compare<double>> : lanewise<compare<float>>;
}

constexpr const char* kComparable = "b16 b32 b64 s16 u16 s32 u32 s64 u64 f16 f16x2 f32 f64";

// What setp and set share. A pair of halves gives two answers.
class Comparison {
 public:
  Comparison(Statement& s, Type type)
      : s_(s),
        type_(type),
        truth_(need_comparison(s, type)),
        logic_(s.take_choice("and or xor")),
        values_(float_sources(s, 2, type, is_float(type) && !is_wide(type) && s.take("ftz"))) {}

  // The second answer is that of the upper halves, or else the opposite of the first.
  void emit(Ref output, bool is_second) const {
    Refs values = values_;
    for (Ref& value : values) {
      value = type_ == Type::f16 || type_ == Type::f16x2
                  ? s_.compute(is_second ? lanewise<high_half> : lanewise<low_half>, false, {value})
                  : s_.extended(value, type_);
    }
    const uint32_t flip = is_second && !is_pair(type_) ? 1 : 0;
    const Truth truth{truth_.less ^ flip, truth_.equal ^ flip, truth_.greater ^ flip,
                      truth_.unordered ^ flip};
    if (logic_ < 0) {
      s_.emit(compare_handler(type_), {output}, values).with(truth);
    } else {
      const Ref answer = s_.compute(compare_handler(type_), false, values, truth);
      s_.emit(logic_handler(logic_, false), {output}, {answer, s_.input(3, Type::pred)});
    }
  }

  Ref answer(bool is_second) const {
    const Ref result = s_.temporary();
    emit(result, is_second);
    return result;
  }

 private:
  Statement& s_;
  Type type_;
  Truth truth_;
  int logic_;
  Refs values_;
};

void decode_setp(Statement& s) {
  const Type type = s.need_type(kComparable);
  const Comparison comparison(s, type);
  if (s.operand(0).second.empty() || type == Type::f16)
    return comparison.emit(s.output(0, Type::pred), false);
  const Ref second = comparison.answer(true);  // before the first output is written, which may be an input
  comparison.emit(s.output(0, Type::pred), false);
  s.emit(move_handler(false), {s.second_output(0)}, {second});
}

// True is 1 in a floating-point result, and all ones in an integer.
void decode_set(Statement& s) {
  const Type result = s.need_type("u32 s32 f32 f16 f16x2");
  const Type type = s.need_type(result == Type::f16 ? "f16" : result == Type::f16x2 ? "f16x2" : kComparable);
  const Comparison comparison(s, type);
  const uint32_t yes = result == Type::f32 ? code_of(1.0F) : is_float(result) ? to_f16(1.0F) : ~0U;
  const auto value = [&](bool is_second) {
    return s.compute(lanewise<select<uint32_t>>, false,
                     {s.constant(yes), s.constant(0), comparison.answer(is_second)});
  };
  const Ref low = value(false);
  if (is_pair(type)) {
    s.emit(lanewise<pair_of>, {s.output(0, result)}, {low, value(true)});
  } else {
    s.emit(move_handler(false), {s.output(0, result)}, {low});
  }
}

template <class Word>
void run_select(const Instruction& instruction, Warp& warp) {
  warp.note_choice(instruction, instruction.operands[3]);
  lanewise<select<Word>>(instruction, warp);
}

// selp chooses by a predicate, and slct by a sign.
void decode_select(Statement& s) {
  const Type type = s.need_type("b16 b32 b64 s16 u16 s32 u32 s64 u64 f32 f64");
  Ref choice;
  if (s.opcode() == "selp") {
    choice = s.input(3, Type::pred);
  } else {
    const Type tested = s.need_type("s32 f32");
    choice = s.input(3, tested);
    if (tested == Type::f32 && s.take("ftz")) choice = s.compute(flush_handler(tested), false, {choice});
    choice = s.compute(compare_handler(tested), false, {choice, s.constant(0)}, Truth{0, 1, 1, 0});
  }
  s.emit(is_wide(type) ? run_select<uint64_t> : run_select<uint32_t>, {s.output(0, type)},
         {s.input(1, type), s.input(2, type), choice});
}

void decode_testp(Statement& s) {
  static constexpr Classes kClasses[] = {{1, 1, 1, 0, 0}, {0, 0, 0, 1, 0}, {1, 1, 1, 1, 0},
                                         {0, 0, 0, 0, 1}, {1, 0, 1, 0, 0}, {0, 1, 0, 0, 0}};
  const Classes& wanted = kClasses[s.need_choice("finite infinite number notanumber normal subnormal")];
  const Type type = s.need_type("f32 f64");
  s.emit(is_wide(type) ? lanewise<test<double>> : lanewise<test<float>>, {s.output(0, Type::pred)},
         s.sources(1, type))
      .with(wanted);
}

constexpr Opcode kOpcodes[] = {{"setp", decode_setp},
                               {"set", decode_set},
                               {"selp", decode_select},
                               {"slct", decode_select},
                               {"testp", decode_testp}};

}  // namespace comparison

Opcodes comparison_opcodes() { return comparison::kOpcodes; }

Ref compute_equal(Statement& statement, Ref a, Ref b) {
  return statement.compute(comparison::compare_handler(Type::u32), false, {a, b},
                           comparison::Truth{0, 1, 0, 0});
}

}  // namespace attncheck::emulator::ptx
