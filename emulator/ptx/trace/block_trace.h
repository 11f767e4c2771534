// The tags of one block's registers and memory, and how each instruction moves them.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <deque>
#include <optional>
#include <vector>

#include "emulator/ptx/machine/addresses.h"
#include "emulator/ptx/machine/warp.h"
#include "emulator/ptx/trace/call_trace.h"

namespace attncheck::emulator::ptx::tracing {

// Shared memory, and then each thread's local memory.
struct BlockTags {
  std::vector<NumberTag> bytes;
  std::vector<OffsetTag> words;
};

class WarpTrace {
 public:
  WarpTrace(CallTrace& call, BlockTags& memory, Warp& warp);

  void start();

  // Around each instruction. It ends with one of the last two.
  void before(const Instruction& instruction);
  void after();
  void note_fault(const Fault& fault);

  // While it runs, an access to memory tells its addresses, and then where they lead.
  void note_addresses(Ref base, const PerLane<uint64_t>& addresses);
  void note_access(const Located& located, int bytes, Access access);

  // The outputs of these lanes lose their tags.
  void forget(const Instruction& instruction, Mask lanes);

 private:
  struct Addresses {
    Ref base;
    PerLane<uint64_t> values;
  };

  struct Accessed {
    Located located;
    int bytes;
    Access access;
  };

  int input_count() const { return instruction_->operand_count - instruction_->output_count; }
  Ref input(int index) const { return instruction_->operands[instruction_->output_count + index]; }
  Ref output(int index = 0) const { return instruction_->operands[index]; }
  uint64_t result(int lane, int index = 0) const;

  // The active lanes in which some input has a tag.
  template <class Tag>
  Mask tagged_inputs(const RegisterTags<Tag>& tags) const {
    Mask lanes = 0;
    for (int i = 0; i < input_count(); ++i) lanes |= tags.tagged(input(i));
    return lanes & warp_.active();
  }

  // In block_trace.cpp: instructions that move values between registers.
  void set_numbers(Ref ref, int lane, const ByteTags& tags);
  void set_offset(Ref ref, int lane, const OffsetTag& tag);
  void follow_select();
  void follow_shuffle();
  void follow_transpose();
  void follow_bytes();

  // In arithmetic.cpp.
  Number number_in(int index, int lane, Type type, int element);
  uint64_t start_of_loaded(uint64_t top, uint64_t code, int bytes) const;
  void follow_floating();
  NumberTag follow_sum(int row, int column, Type a, Type b, Number sum, double result);
  void follow_mma();

  // In offsets.cpp.
  OffsetTag::Wrap wrap_in(int lane) const;
  Mask lanes_that_may_wrap() const;
  void follow_integers();
  void check_address(int lane, bool has_faulted);

  // In transfers.cpp.
  std::optional<size_t> place_in_block(int lane) const;
  NumberTag read_byte(int lane, int offset);
  void follow_load();
  void follow_matrix_load();
  void follow_store(int first_value, int count);
  void follow_copy();
  void follow_access();

  CallTrace& call_;
  BlockTags& memory_;
  Warp& warp_;
  RegisterTags<ByteTags> numbers_;
  RegisterTags<OffsetTag> offsets_;

  // Of the instruction that is running.
  const Instruction* instruction_ = nullptr;
  const Meaning* meaning_ = nullptr;
  std::array<PerLane<uint64_t>, Instruction::kMostOperands> inputs_{};  // as they were before it
  std::optional<Addresses> addresses_;                                  // the latest
  std::optional<Accessed> accessed_;
};

class BlockTrace {
 public:
  BlockTrace(CallTrace& call, ThreadBlock& block, std::deque<Warp>& warps);
  BlockTrace(const BlockTrace&) = delete;
  BlockTrace& operator=(const BlockTrace&) = delete;

  // Each warp, which has just started, is traced until it starts again.
  void start();

 private:
  BlockTags memory_;
  std::deque<WarpTrace> warps_;
};

}  // namespace attncheck::emulator::ptx::tracing
