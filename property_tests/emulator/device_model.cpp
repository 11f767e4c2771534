// Drives emulator/device alone, as an interpreter would: a warp at a time, with bare addresses, masks of
// lanes, and line numbers for sites. The program is not linked with the fibers.
#include <gtest/gtest.h>

#include <array>
#include <barrier>
#include <bit>
#include <cstring>
#include <functional>
#include <numeric>
#include <string>
#include <thread>
#include <utility>

#include "core/device_error.h"
#include "core/formats.h"
#include "emulator/device/allocations.h"
#include "emulator/device/block.h"
#include "emulator/device/warp_instructions.h"

namespace attncheck::emulator {
namespace {

Launch launch_of(const Architecture& architecture, int threads = 64, int shared_bytes = 4096) {
  const auto name_site = [](Site site) { return "k.ptx:" + std::to_string(static_cast<uint64_t>(site)); };
  return {"k", architecture, {2, 1, 1}, threads, shared_bytes, name_site};
}

// The message of the Failure that `action` throws, or "" if it throws nothing.
template <class Failure = gpu::Error>
std::string error_of(const std::function<void()>& action) {
  try {
    action();
  } catch (const Failure& error) {
    return error.what();
  }
  return "";
}

class DeviceModel : public ::testing::Test {
 protected:
  void SetUp() override { block_.start(launch_, {1, 0, 0}, &recorder_); }

  void add_buffer(int first, int bytes, const char* name) {
    allocations_.add({&memory_[first], bytes, name});
  }

  void load(int thread, int byte, int bytes, Site site = Site{7}) {
    const void* address = &memory_[byte];
    block_.check_global(thread, allocations_.find(address, bytes), address, bytes, Access::read, site);
  }

  std::string invalid_load(int byte, int bytes) {
    return error_of<gpu::InvalidAccess>([&] { load(3, byte, bytes); });
  }

  alignas(128) std::array<std::byte, 4096> memory_{};
  Launch launch_ = launch_of(kSm80);
  Allocations allocations_;
  Recorder recorder_;
  Block block_;
};

TEST_F(DeviceModel, ABareAddressIsHeldToTheNearestAllocation) {
  const std::string where = "kernel k, block (1,0,0), thread 3 at k.ptx:7: out of bounds: ";
  EXPECT_NE(invalid_load(0, 4).find("of an absent tensor"), std::string::npos);
  add_buffer(1024, 40, "seq_lens");
  add_buffer(256, 512, "q");
  for (const int byte : {256, 764, 1024, 1060}) EXPECT_EQ(invalid_load(byte, 4), "");
  EXPECT_EQ(invalid_load(252, 4), where + "reads 4 bytes at byte -4 of q, which has 512");
  EXPECT_EQ(invalid_load(768, 4), where + "reads 4 bytes at byte 512 of q, which has 512");
  EXPECT_EQ(invalid_load(1020, 4), where + "reads 4 bytes at byte -4 of seq_lens, which has 40");
  EXPECT_EQ(invalid_load(1056, 16), where + "reads 16 bytes at byte 32 of seq_lens, which has 40");
  allocations_.remove(&memory_[256]);
  EXPECT_EQ(invalid_load(256, 4), where + "reads 4 bytes at byte -768 of seq_lens, which has 40");
}

TEST_F(DeviceModel, AnAccessMayBeInAnyOfSeveralOverlappingBuffers) {
  add_buffer(0, 1024, "cache");
  add_buffer(64, 8, "scales");
  EXPECT_EQ(invalid_load(64, 16), "");
  EXPECT_EQ(invalid_load(512, 16), "");
  EXPECT_NE(invalid_load(1024, 16).find("at byte 1024 of cache"), std::string::npos);
}

TEST_F(DeviceModel, AMisalignedAccessIsAnErrorButNotAnInvalidAccess) {
  add_buffer(0, 64, "q");
  EXPECT_THROW(invalid_load(4, 8), gpu::Error);
  EXPECT_TRUE(error_of([&] { load(3, 4, 8); }).ends_with("misaligned access: reads 8 bytes at byte 4 of q"));
}

TEST_F(DeviceModel, ARaceNamesTheCallersSite) {
  block_.check_shared<4, Access::write>(0, 16, Site{11});
  const auto read = [&] { block_.check_shared<16, Access::read>(40, 16, Site{12}); };
  EXPECT_EQ(
      error_of(read),
      "kernel k, block (1,0,0), thread 40 at k.ptx:12: shared-memory race: reads byte 16, which thread 0 "
      "wrote with no barrier in between");
  block_.pass_barrier();
  EXPECT_EQ(error_of(read), "");
}

TEST_F(DeviceModel, ACopyLandsAtItsWait) {
  add_buffer(0, 16, "k_cache");
  memory_[15] = std::byte{42};
  block_.start_copy(5, 32, allocations_.find(memory_.data(), kCopyBytes), memory_.data(), true, Site{3});
  block_.commit_copies(5);
  block_.pass_barrier();
  EXPECT_EQ(block_.shared_memory()[47], std::byte{0xff});
  EXPECT_NE(error_of([&] { block_.check_shared<1, Access::read>(6, 47, Site{4}); }).find("missing wait"),
            std::string::npos);
  EXPECT_NE(error_of([&] { block_.end_thread(5); }).find("missing wait"), std::string::npos);
  block_.wait_copies(5, 0);
  EXPECT_EQ(block_.shared_memory()[47], std::byte{42});
  EXPECT_EQ(error_of([&] { block_.end_thread(5); }), "");
}

TEST_F(DeviceModel, ARequestHasOnlyTheLanesThatMadeIt) {
  add_buffer(0, 4096, "q");
  constexpr LaneMask kFiveLanes = 0x80010103;
  for (const int first_thread : {32, 0}) {
    for (int lane = 0; lane < 32; ++lane) {
      if (has_lane(kFiveLanes, lane)) load(first_thread + lane, 128 * lane, 4, Site{20});
    }
    block_.count_warp_requests();
    for (int lane = 0; lane < 32; ++lane) {
      if (has_lane(kFiveLanes, lane))
        block_.check_shared<4, Access::read>(first_thread + lane, int64_t{128} * lane, Site{21});
    }
    block_.count_warp_requests();
    block_.count_mma(first_thread, Site{22});
  }
  const Counters counters = recorder_.take_counters();
  ASSERT_EQ(counters.size(), 3);
  EXPECT_EQ(counters.at({"k", "k.ptx:20"}).bytes_read, 2 * 5 * 4);
  EXPECT_EQ(counters.at({"k", "k.ptx:20"}).sectors, 2 * 5);
  EXPECT_EQ(counters.at({"k", "k.ptx:21"}).shared_requests, 2);
  EXPECT_EQ(counters.at({"k", "k.ptx:21"}).bank_conflicts, 2 * 4);
  EXPECT_EQ(counters.at({"k", "k.ptx:22"}).mmas, 2);
  EXPECT_TRUE(recorder_.take_counters().empty());
}

TEST_F(DeviceModel, LanesOutsideTheMaskTakeNoPart) {
  constexpr LaneMask kMask = 0b10110;
  Lanes<uint32_t> values{};
  std::iota(values.begin(), values.end(), 100);
  Lanes<int> sources{};
  sources.fill(-1);
  sources[1] = 4;
  sources[2] = 1;
  sources[4] = 2;
  shuffle(kMask, values, sources, values);
  EXPECT_EQ((std::array{values[0], values[1], values[2], values[3], values[4]}),
            (std::array<uint32_t, 5>{100, 104, 101, 103, 102}));

  const auto shuffle_from = [&](int lane) {
    return error_of([&] { block_.check_shuffle(1, kMask, lane, Site{5}); });
  };
  EXPECT_EQ(shuffle_from(4), "");
  EXPECT_TRUE(shuffle_from(3).ends_with("shuffle from lane 3, which does not take part"));
  for (const int lane : {-1, 32, 65})
    EXPECT_TRUE(shuffle_from(lane).ends_with("shuffle from a lane outside the warp"));

  const Lanes<uint32_t> votes{9, 7, 7, 9, 0};
  EXPECT_EQ(ballot(kMask, votes), 0b00110);
  EXPECT_EQ(ballot(whole_warp(kAmd), values), ~LaneMask{0});
  EXPECT_EQ(ballot(whole_warp(kNvidia), values), 0xffffffff);
  EXPECT_EQ(error_of([&] { block_.check_uniform(1, 0b00110, votes, Site{6}); }), "");
  EXPECT_TRUE(
      error_of([&] { block_.check_uniform(1, kMask, votes, Site{6}); }).ends_with("declared uniform"));
}

// With every element of A and B the same, each sum is 16 a b, whatever the layout. fragment_layouts.cpp tests
// the layouts.
TEST(MatrixInstructions, AccumulateInPlaceAndFlushOnlyOnCdna2) {
  const auto in_every_lane = []<class T>(T value) {
    Lanes<T> lanes;
    lanes.fill(value);
    return lanes;
  };
  const auto four = [](double value) {
    return 0x0001000100010001 * static_cast<uint64_t>(encode(kF16, value));
  };
  const auto sums = [&](float value) { return in_every_lane(Fragment{} + std::bit_cast<uint32_t>(value)); };
  const auto last_sum = [](const Fragment& lane) { return std::bit_cast<float>(uint32_t{lane[3]}); };
  const Lanes<uint64_t> subnormal = in_every_lane(four(0x1p-20));
  const Lanes<uint64_t> b = in_every_lane(four(0x1p15));

  Lanes<Fragment> c = sums(1);
  mma_m16n8k16<false>(MatrixUnit::ampere, in_every_lane(Fragment{} + static_cast<uint32_t>(subnormal[0])), b,
                      c, c);
  EXPECT_EQ(last_sum(c[31]), 1.5F);
  EXPECT_EQ(last_sum(c[32]), 1.0F);
  for (const bool flush : {false, true}) {
    c = sums(1);
    mfma_16x16x16<false>(flush ? MatrixUnit::cdna2 : MatrixUnit::cdna3, subnormal, b, c, c);
    EXPECT_EQ(last_sum(c[63]), flush ? 1.0F : 1.5F);
  }
}

// The two take each step together, at the same offsets, where any state that they shared would show.
TEST(Blocks, RunAtOnceOnTwoThreads) {
  constexpr int kSteps = 200;
  const Launch launch = launch_of(kSm90);
  std::barrier together(2);
  struct Result {
    int intact = 0;  // steps in which the block read what it had written
    std::string race;
    Counters counters;
  };
  const auto run = [&](int x, Result& result) {
    Recorder recorder;
    Block block;
    block.start(launch, {x, 0, 0}, &recorder);
    for (int step = 0; step < kSteps; ++step) {
      const int value = 2 * step + x;
      block.check_shared<4, Access::write>(x, 0, Site{1});
      std::memcpy(block.shared_memory(), &value, sizeof value);
      block.count_warp_requests();
      together.arrive_and_wait();
      result.intact += std::memcmp(block.shared_memory(), &value, sizeof value) == 0 ? 1 : 0;
      if (x == 0 || step + 1 < kSteps) block.pass_barrier();  // block 1 misses its last barrier
      together.arrive_and_wait();
    }
    result.race = error_of([&] { block.check_shared<4, Access::read>(9, 0, Site{2}); });
    result.counters = recorder.take_counters();
  };
  std::array<Result, 2> results;
  std::thread other([&] { run(1, results[1]); });
  run(0, results[0]);
  other.join();
  for (const Result& result : results) {
    EXPECT_EQ(result.intact, kSteps);
    EXPECT_EQ(result.counters.at({"k", "k.ptx:1"}).shared_requests, kSteps);
  }
  EXPECT_EQ(results[0].race, "");
  EXPECT_TRUE(
      results[1].race.starts_with("kernel k, block (1,0,0), thread 9 at k.ptx:2: shared-memory race"));
}

TEST(Blocks, HaveAsMuchSharedMemoryAsTheirArchitecture) {
  Block block;  // which grows and shrinks from one launch to the next
  for (const auto& [architecture, kib] : {std::pair{kSm86, 99}, {kSm90, 227}, {kGfx942, 64}, {kSm80, 163}}) {
    const int bytes = kib * 1024;
    const Launch too_large = launch_of(architecture, 48, bytes + 1);
    EXPECT_TRUE(error_of([&] {
                  check_limits(too_large);
                }).ends_with(std::string(architecture.name) + " allows 0 to " + std::to_string(bytes)));
    const Launch launch = launch_of(architecture, 48, bytes);  // the last warp may lack lanes
    EXPECT_EQ(error_of([&] { check_limits(launch); }), "");

    block.start(launch, {});
    const auto write = [&](int thread, int offset) {
      block.check_shared<16, Access::write>(thread, offset, Site{1});
    };
    EXPECT_EQ(block.shared_memory()[bytes - 1], std::byte{0xff});
    EXPECT_EQ(error_of([&] { write(47, bytes - 16); }), "");
    EXPECT_NE(error_of([&] { write(46, bytes - 16); }).find("shared-memory race"), std::string::npos);
    EXPECT_THROW(write(47, bytes), gpu::InvalidAccess);
  }
}

}  // namespace
}  // namespace attncheck::emulator
