// Built once for each vendor.
#include <gtest/gtest.h>

#include <array>
#include <functional>
#include <set>

#include "emulator/device/recorder.h"
#include "optimized/gpu/block.h"
#include "optimized/gpu/launch.h"

namespace attncheck::gpu {
namespace {

using emulator::source::settings;

template <int kBlockThreads = 2 * kLanes, int kBytes = 8192>
struct Kernel {
  static constexpr const char* kName = "probe";
  static constexpr int kThreads = kBlockThreads;
  static constexpr int kSharedBytes = kBytes;
  std::function<void()> body;
  void operator()() const { body(); }
};

class Emulator : public ::testing::Test {
 protected:
  void SetUp() override { settings = {}; }

  template <class K = Kernel<>>
  static std::string error_of(const std::function<void()>& body, Grid grid = {}) {
    try {
      launch(K{body}, grid, nullptr);
    } catch (const Error& error) {
      return error.what();
    }
    return "";
  }

  // Whatever the schedule.
  static void expect_error(const std::string& text, const std::function<void()>& body) {
    for (settings.seed = 0; settings.seed < 4; ++settings.seed) {
      const std::string error = error_of(body);
      EXPECT_TRUE(error.starts_with("kernel probe") && error.find(text) != std::string::npos)
          << text << " is not in: " << error;
    }
  }

  // Of one warp.
  static emulator::Counters counters_of(const std::function<void()>& body) {
    emulator::Recorder recorder;
    settings.recorder = &recorder;
    EXPECT_EQ(error_of<Kernel<kLanes>>(body), "");
    settings.recorder = nullptr;
    return recorder.take_counters();
  }

  static void multiply() {
#ifdef GPU_AMD
    mfma_16x16x16<F16>({}, {}, {});
#else
    mma_m16n8k16<F16>({}, {}, {});
#endif
  }

  static Shared<int> shared() { return shared_memory<int>(); }
  Global<int> global() { return Global<int>(memory_, sizeof memory_, "the buffer"); }

  alignas(128) int memory_[2048] = {1, 2, 3, 4};
};

TEST_F(Emulator, RacesAreFoundInEveryOrder) {
  for (const int other : {1, kLanes}) {
    expect_error("shared-memory race", [=] {
      if (thread_id() == 0) shared().store(0, 1);
      if (thread_id() == other) shared().load(0);
    });
    expect_error("shared-memory race", [=] {
      if (thread_id() == 0) shared().load(3);
      if (thread_id() == other) shared().store(0, Words<4>{});
    });
  }
  expect_error("shared-memory race", [] { shared().store(0, 1); });
  expect_error("shared-memory race", [] { shared().load(shared().atomic_add(0, 0) * 0); });
}

TEST_F(Emulator, EveryByteOfAVectorIsWatchedUntilTheNextBarrier) {
  for (int byte = 8176; byte < 8192; ++byte) {
    const auto exchange = [=](bool with_barrier) {
      if (thread_id() == 1) shared_memory<uint8_t>().store(byte, uint8_t{1});
      if (with_barrier) barrier();
      if (thread_id() == 2) shared().load<Words<4>>(8176 / 4);
    };
    expect_error("reads byte " + std::to_string(byte), [&] { exchange(false); });
    EXPECT_EQ(error_of([&] { exchange(true); }), "");
  }
}

TEST_F(Emulator, BarriersAtomicsAndNeighbouringBytesAreNoRace) {
  EXPECT_EQ(error_of([&] {
              shared_memory<uint8_t>().store(64 + thread_id(), uint8_t{1});
              if (thread_id() == 0) shared().store(0, 0);
              barrier();
              shared().atomic_add(0, shared_memory<uint8_t>().load(64 + (thread_id() ^ 1)));
              barrier();
              global().store(thread_id(), shared().load(0));
            }),
            "");
  EXPECT_EQ(memory_[5], 2 * kLanes);
}

// Neighbouring ranges join, and any other order or grouping spoils the result for good.
TEST_F(Emulator, BlockScansAndReductionsCombineInThreadOrder) {
  using Range = std::array<int, 2>;
  const auto join = [](Range a, Range b) {
    if (a[0] == a[1]) return b;
    return a[1] == b[0] ? Range{a[0], b[1]} : Range{-9, -7};
  };
  constexpr int kThreads = 3 * kLanes;
  using Block = Kernel<kThreads, kBlockScratchBytes<kThreads>>;
  EXPECT_EQ(error_of<Block>([&] {
              const int id = thread_id();
              const auto scan = scan_block<kThreads>(Range{id, id + 1}, Range{}, join, shared());
              EXPECT_EQ(scan.exclusive, (Range{0, id}));
              EXPECT_EQ(scan.inclusive, (Range{0, id + 1}));
              EXPECT_EQ(scan.total, (Range{0, kThreads}));
              EXPECT_EQ(reduce_block<kThreads>(Range{id, id + 1}, join, shared()), scan.total);
              EXPECT_EQ(reduce_block<kThreads>(7 - id, Min{}, shared()), 8 - kThreads);
            }),
            "");
}

TEST_F(Emulator, AFloatScanLeavesNoGapBetweenThreads) {
  constexpr int kThreads = 2 * kLanes;
  Scan<float> scans[kThreads];
  EXPECT_EQ(error_of([&] {
              const float weight = 1 / (3.0F + static_cast<float>(thread_id()));
              scans[thread_id()] = scan_block<kThreads>(weight, 0.0F, Sum{}, shared_memory<std::byte>());
            }),
            "");
  for (int id = 1; id < kThreads; ++id) EXPECT_EQ(scans[id].exclusive, scans[id - 1].inclusive);
  EXPECT_EQ(scans[kThreads - 1].inclusive, scans[0].total);
}

TEST_F(Emulator, SharedMemoryStartsPoisonedInEveryBlock) {
  EXPECT_EQ(error_of(
                [&] {
                  if (thread_id() > 0) return;
                  global().store(block_x(), shared().load(7));
                  shared().store(7, 0);
                },
                {2}),
            "");
  EXPECT_EQ(memory_[0] & memory_[1], -1);
}

#ifdef GPU_NVIDIA
TEST_F(Emulator, ACopyLandsAtItsWaitAndNeedsABarrierAfterIt) {
  const auto start = [&] {
    if (thread_id() != 0) return;
    copy_async(shared(), global(), true);
    commit_copies();
    copy_async(shared() + 4, global(), false);
    commit_copies();
  };
  expect_error("missing wait", [&] { start(); });
  expect_error("missing wait", [&] {
    start();
    wait_copies<1>();
    barrier();
    shared().load(4);
  });
  expect_error("shared-memory race", [&] {
    start();
    barrier();
    wait_copies<0>();
    if (thread_id() == 1) shared().load(0);
  });
  EXPECT_EQ(error_of([&] {
              start();
              wait_copies<0>();
              barrier();
              if (thread_id() < 8) global().store(8 + thread_id(), shared().load(thread_id()) + 10);
            }),
            "");
  EXPECT_EQ(std::vector(memory_ + 10, memory_ + 14), (std::vector{13, 14, 10, 10}));
}
#endif

TEST_F(Emulator, DivergenceIsAnError) {
  for (const int threads : {1, kLanes}) {
    expect_error("divergent barrier", [=] {
      if (thread_id() < threads) barrier();
    });
  }
  expect_error("divergent barrier", [] {
    if (warp_id() == 0) barrier();
    if (warp_id() == 1) barrier();
  });
  expect_error("divergent warp", [] {
    if (lane_id() != 3) ballot(true);
  });
  for (const int odd_lane : {0, 3, kLanes - 1}) {
    expect_error("divergent warp", [=] {
      if (lane_id() == odd_lane) ballot(true);
      if (lane_id() != odd_lane) ballot(true);
    });
    expect_error("divergent warp", [=, site = Site::current()] {
      lane_id() == odd_lane ? ballot(true, site) : shuffle_word(0, 0, site);
    });
  }
  expect_error("declared uniform", [] { uniform(lane_id() / (kLanes - 1)); });
  expect_error("divergent warp", [] {
    if (lane_id() > 0) uniform(1);
  });
  EXPECT_EQ(error_of([] { EXPECT_EQ(uniform(-warp_id()), -warp_id()); }), "");
  expect_error("shuffle from a lane outside the warp", [] { shuffle_word(0, kLanes); });
}

TEST_F(Emulator, AccessesMustBeInsideAndAligned) {
  expect_error("out of bounds: reads 4 bytes at byte 8192 of the buffer", [&] { global().load(2048); });
  expect_error("out of bounds: writes 4 bytes at byte -4 of the buffer", [&] { global().store(-1, 0); });
  expect_error("out of bounds: reads 4 bytes at byte 8192 of shared memory", [] { shared().load(2048); });
  expect_error("out of bounds: reads 4 bytes at byte 8192 of the buffer", [&] { global().fetch(2048); });
  expect_error("misaligned access: reads 16 bytes", [&] { global().load<Words<4>>(2); });
  expect_error("misaligned access: reads 8 bytes", [] { shared().load<Words<2>>(1); });
  EXPECT_THROW(launch(Kernel<>{[&] { global().load(2048); }}, {}, nullptr), InvalidAccess);
  EXPECT_THROW(launch(Kernel<>{[] { shared().load(2048); }}, {}, nullptr), InvalidAccess);
}

TEST_F(Emulator, LaunchesMustFitTheVendor) {
  const auto nothing = [] {};
  EXPECT_NE(error_of<Kernel<2048>>(nothing).find("2048 threads a block"), std::string::npos);
  EXPECT_NE(error_of(nothing, {1, 65536}).find("65536 blocks in y"), std::string::npos);
  EXPECT_EQ((error_of<Kernel<64, 65 * 1024>>(nothing).empty()), kLanes == 32);
  EXPECT_NE((error_of<Kernel<64, 100 * 1024>>(nothing).find("bytes of shared memory")), std::string::npos);
  EXPECT_THROW(launch(Kernel<64, 16>{nothing}, {}, nullptr, {128, 16}), Error);
  EXPECT_THROW(launch(Kernel<64, 16>{nothing}, {}, nullptr, {64, 32}), Error);
}

TEST_F(Emulator, TheSeedFixesTheOrderOfBlocksAndWarps) {
  std::set<std::vector<int>> orders;
  for (const uint64_t seed : {1, 2, 3, 1}) {
    settings.seed = seed;
    std::vector<int> order;
    error_of(
        [&] {
          if (lane_id() == 0) order.push_back(2 * block_x() + warp_id());
        },
        {8});
    orders.insert(order);
  }
  EXPECT_EQ(orders.size(), 3);
}

TEST_F(Emulator, CountersFollowTheVendorsRules) {
  const auto count = [](const std::function<void()>& body) {
    const emulator::Counters counters = counters_of(body);
    EXPECT_EQ(counters.size(), 1);
    return counters.begin()->second;
  };
  const emulator::Counts dense = count([&] { global().load<Words<4>>(4 * int64_t{lane_id()}); });
  EXPECT_EQ(dense.bytes_read, 16 * kLanes);
  EXPECT_EQ(dense.sectors, 16);
  EXPECT_EQ(count([&] { global().store(16 * int64_t{lane_id()}, 0); }).sectors, kLanes);
  EXPECT_EQ(count([] { shared().load(lane_id()); }).bank_conflicts, 0);
  EXPECT_EQ(count([] { shared().load(5); }).bank_conflicts, 0);
  EXPECT_EQ(count([] { shared().load<Words<4>>(4 * int64_t{lane_id()}); }).bank_conflicts, 0);
  EXPECT_EQ(count([] { shared().load(32 * int64_t{lane_id()}); }).bank_conflicts, 31 * kLanes / 32);
  EXPECT_EQ(count(multiply).mmas, 1);

  // Lanes 0 and 4 want the same banks. AMD serves their 16-byte reads apart, and 0's with 20's.
  const auto conflicts = [&](int other, bool write) {
    const auto body = [=] {
      if (lane_id() != 0 && lane_id() != other) return;
      const Shared<int> row = shared() + 32 * int64_t{lane_id()};
      write ? row.store(0, Words<4>{}) : void(row.load<Words<4>>(0));
    };
    return count(body).bank_conflicts;
  };
  EXPECT_EQ(conflicts(4, true), 1);
  EXPECT_EQ(conflicts(4, false), kLanes == 32 ? 1 : 0);
  EXPECT_EQ(conflicts(20, false), kLanes == 32 ? 0 : 1);

  // Each turn of a loop is a request, however few lanes are left in it.
  const emulator::Counts turns = count([&] {
    for (int i = 0; i < (lane_id() == 9 ? 3 : 1); ++i) global().load(0);
  });
  EXPECT_EQ(turns.sectors, 3);
}

TEST_F(Emulator, ALoadIsOverlappedOnlyByAMatrixInstructionBeforeItsFirstUse) {
  using Bytes = std::array<int64_t, 2>;  // overlapped and exposed, for each lane
  const auto count = [](const std::function<void()>& body) {
    emulator::Counts counts;
    for (const auto& site : counters_of(body)) counts += site.second;
    return Bytes{counts.bytes_overlapped / kLanes, counts.bytes_exposed / kLanes};
  };
  const auto fetch_loop = [&](bool early) {
    for (int step = 0; step < 3; ++step) {
      const Pending<Words<2>> next = global().fetch<Words<2>>(2);
      global().load(0);
      if (early) next.get();
      multiply();
      EXPECT_EQ(next.get().at[0] + decltype(next)(next).get().at[1] + decltype(next)().get().at[0], 7);
    }
  };
  EXPECT_EQ(count([&] { fetch_loop(false); }), (Bytes{24, 0}));
  EXPECT_EQ(count([&] { fetch_loop(true); }), (Bytes{0, 16}));
#ifdef GPU_NVIDIA
  const auto copy_loop = [&](bool early) {
    for (int step = 0; step < 3; ++step) {
      copy_async(shared() + 4 * int64_t{lane_id()}, global(), true);
      commit_copies();
      if (early) wait_copies<0>();
      multiply();
      wait_copies<0>();
    }
  };
  EXPECT_EQ(count([&] { copy_loop(false); }), (Bytes{48, 0}));
  EXPECT_EQ(count([&] { copy_loop(true); }), (Bytes{0, 32}));
#endif
}

TEST_F(Emulator, ACaptureRecordsTheLaunchesOfItsOwnStream) {
  int threads = 0;
  const auto launch_on = [&](void* stream) { launch(Kernel<>{[&] { ++threads; }}, {}, stream); };
  const Graph graph = capture(launch_on);
  EXPECT_EQ(threads, 0);
  graph();
  graph();
  EXPECT_EQ(threads, 2 * Kernel<>::kThreads);
  EXPECT_THROW(capture([&](void* /*stream*/) { launch_on(nullptr); }), Error);
  launch_on(nullptr);
  EXPECT_EQ(threads, 3 * Kernel<>::kThreads);
}

}  // namespace
}  // namespace attncheck::gpu
