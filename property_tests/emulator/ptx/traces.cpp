// The events of traced calls. Each wrong kernel has a right twin, which must give none.
#include <sys/mman.h>

#include <array>
#include <memory>

#include "emulator/ptx/trace/call_trace.h"
#include "property_tests/emulator/ptx/small_kernel.h"

namespace attncheck::emulator::ptx {
namespace {

// Launches one warp for each body, as one call. `in` has 8 GiB, which are zeros but for the words that are
// set. Scratch memory begins 4096 bytes into `out`.
class TracedCall {
 public:
  static constexpr int64_t kInBytes = int64_t{8} << 30;

  TracedCall& set(int64_t index, uint32_t word) {
    in_.get()[index] = word;
    return *this;
  }

  // A line for each event, which starts with its line of the source.
  std::string events(const std::vector<std::string>& bodies, std::span<const CodeEdit> edits = {}) {
    std::vector<uint32_t> out(SmallKernel::kWords);
    const std::array addresses{in_.get(), out.data()};
    Allocations tensors;
    tensors.add({reinterpret_cast<std::byte*>(in_.get()), kInBytes, "in"});
    tensors.add({reinterpret_cast<std::byte*>(out.data()), 4 * SmallKernel::kWords, "out"});
    tracing::CallTrace trace;
    coverage.clear();
    std::string text;
    try {
      for (const std::string& body : bodies) {
        const Module module(SmallKernel{.body = body}.text());
        launch(module, *module.find_kernel("k"),
               {.block = {32, 1, 1},
                .parameters = std::as_bytes(std::span(addresses)),
                .tensors = &tensors,
                .edits = edits,
                .coverage = &coverage,
                .trace = &trace,
                .is_scratch = [&](const void* address) { return offset_in(out.data(), address) >= 4096; }});
      }
    } catch (const Fault&) {
      text = "fault\n";
    }
    for (const TracedEvent& event : trace.events()) {
      for (const KernelCoverage& kernel : coverage) {
        if (kernel.listing->id == event.spot.kernel)
          text += std::to_string(kernel.listing->places[event.spot.place].line) + " " + event.what + "\n";
      }
    }
    return text;
  }

  std::vector<KernelCoverage> coverage;

 private:
  static void unmap(uint32_t* data) { munmap(data, kInBytes); }

  std::unique_ptr<uint32_t, void (*)(uint32_t*)> in_{
      static_cast<uint32_t*>(mmap(nullptr, kInBytes, PROT_READ | PROT_WRITE,
                                  MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0)),
      unmap};
};

constexpr uint32_t kQuietNan = 0x7fc00000;

// The result is %r1.
std::string storing(const std::string& body) { return body + "\nst.global.b32 [%my_out], %r1;"; }

TEST(PtxTrace, PoisonCountsOnlyIfItReachesTheResult) {
  TracedCall call;
  call.set(5, kQuietNan);
  const std::string load = "ld.global.b32 %r1, [%my_in];\nshfl.sync.bfly.b32 %r1, %r1, 3, 31, -1;\n";
  const std::string wrong = load + "fma.rn.f32 %r1, %r1, 0f00000000, 0f3f800000;";
  EXPECT_EQ(call.events({storing(wrong)}),
            "1 loads NaN from in, at byte 20\n3 mixes the NaN with other numbers: 0 times NaN\n");
  EXPECT_EQ(call.events({storing(wrong + "setp.eq.u32 %p1, %t, 6; selp.b32 %r1, 0xff800000, %r1, %p1;")}),
            "");
  EXPECT_EQ(call.events({storing(wrong + "max.f32 %r1, %r1, 0fff800000;")}), "");
  EXPECT_EQ(call.events({storing(wrong) + "st.global.b32 [%my_out], 0;"}), "");
}

TEST(PtxTrace, AnIntegerIsNotANan) {
  EXPECT_EQ(TracedCall()
                .set(5, ~0U)
                .set(6, kQuietNan)
                .events({storing("ld.global.b32 %r1, [%my_in]; add.s32 %r1, %r1, 0;")}),
            "");
}

TEST(PtxTrace, TheHalvesOfAWordHaveTheirOwnTags) {
  TracedCall call;
  call.set(2, 0x7fc13f80);
  const auto widened = [](const std::string& how) {
    return storing("ld.global.b32 %r1, [%my_in];\n" + how + "\nadd.f32 %r1, %r1, 0f3f800000;");
  };
  for (const char* upper : {"and.b32 %r1, %r1, 0xffff0000;", "prmt.b32 %r1, 0, %r1, 0x7600;",
                            "{ .reg .b16 a, b; mov.b32 {a, b}, %r1; mov.b32 %r1, {0, b}; }"})
    EXPECT_TRUE(has(call.events({widened(upper)}), "1 loads NaN from in, at byte 10\n")) << upper;
  EXPECT_EQ(call.events({widened("shl.b32 %r1, %r1, 16;")}), "");
}

TEST(PtxTrace, ArithmeticSaysWhatItDid) {
  const auto events = [](const std::string& body) { return TracedCall().events({storing(body)}); };
  EXPECT_EQ(events("mov.b32 %r1, 0xff800000;\nsub.f32 %r1, %r1, %r1;\nex2.approx.ftz.f32 %r1, %r1;"),
            "2 computes -inf minus -inf, which is NaN\n");
  EXPECT_EQ(events("div.full.ftz.f32 %r1, 0f00000000, 0f00000000;"), "1 computes 0 / 0, which is NaN\n");
  EXPECT_EQ(events("ex2.approx.ftz.f32 %r1, 0f43033333;\nmul.f32 %r1, %r1, 0f00000000;"),
            "1 ex2 of 131.2 overflows f32\n2 computes 0 times inf, which is NaN\n");
  EXPECT_EQ(events("cvt.rn.f16x2.f32 %r1, 0fc788b800, 0f3f800000;"),
            "1 the conversion of -70000 overflows f16\n");
  EXPECT_EQ(events("ex2.approx.f32 %r1, 0f43033333; rcp.rn.f32 %r1, %r1;"), "");
  EXPECT_EQ(events("lg2.approx.f32 %r1, 0f00000000;"), "");  // the LSE of an empty row
  EXPECT_EQ(events("mov.b32 %r1, 0x7f800000; add.f32 %r1, %r1, 0f3f800000;"), "");
}

TEST(PtxTrace, PoisonPassesThroughCopiesAndMatrices) {
  const auto product = [](const std::string& rows, const std::string& stored) {
    return "setp.lt.u32 %p1, %t, " + rows + R"(; selp.b32 %r1, 16, 0, %p1; mad.lo.u32 %r2, %t, 12, %mine;
      mad.wide.u32 %rd1, %t, 16, %in; cp.async.cg.shared.global [%r2], [%rd1], 16, %r1;
      cp.async.wait_all; bar.sync 0; ldmatrix.sync.aligned.m8n8.x2.trans.shared.b16 {%r3, %r4}, [%r2]; mov.b32 %r0, 0;
      mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {%r5, %r6, %r7, %r8}, {%r0, %r0, %r0, %r0}, {%r3, %r4}, {%r0, %r0, %r0, %r0};
      st.global.b32 [%my_out], )" +
           stored + ";";
  };
  TracedCall call;
  call.set(13 * 4 + 2, 0x7fc00000);  // row 13, column 5
  EXPECT_EQ(call.events({product("16", "%r8")}),
            "2 loads NaN from in, at byte 218\n4 mixes the NaN with other numbers: 0 times NaN\n");
  EXPECT_EQ(call.events({product("16", "%r7")}), "");  // the even columns
  EXPECT_EQ(call.events({product("13", "%r8")}), "");
}

TEST(PtxTrace, UnwrittenSharedMemoryIsAnOrigin) {
  const std::string use = storing("ld.shared.b32 %r1, [%mine];\nadd.f32 %r1, %r1, 0f3f800000;");
  EXPECT_TRUE(
      has(TracedCall().events({use}), "fault\n1 reads shared memory that no thread has written\n2 mixes"));
  EXPECT_EQ(TracedCall().events({"st.shared.b32 [%mine], 0; " + use}), "");
}

TEST(PtxTrace, TagsLastFromOneLaunchToTheNext) {
  const std::string partial =
      "\n\ndiv.rn.f32 %r1, 0f00000000, 0f00000000; st.global.b32 [%my_out+4096], %r1;";
  const std::string load = "ld.global.b32 %r1, [%my_out+4096];";
  const std::string event = "2 computes 0 / 0, which is NaN\n";
  EXPECT_EQ(TracedCall().events({partial, storing(load)}), event);
  EXPECT_EQ(TracedCall().events({partial, storing(load + "max.f32 %r1, %r1, 0f00000000;")}), "");
  EXPECT_EQ(TracedCall().events({partial}), event);  // the launcher may copy it to the output
  EXPECT_EQ(TracedCall().events(
                {"st.global.b32 [%my_out+4096], 0xff800000;", storing(load + "\nsub.f32 %r1, %r1, %r1;")}),
            "2 computes -inf minus -inf, which is NaN\n");
}

TEST(PtxTrace, AWrapCountsIfAnAccessMissesItsPlace) {
  const auto events = [](uint32_t page, const std::string& offset) {
    return TracedCall().set(0, page).events(
        {"ld.global.b32 %r1, [%in];\n" + offset + "\nadd.s64 %rd1, %in, %rd1; ld.global.b32 %r1, [%rd1+8];"});
  };
  const std::string missed =
      "2 the offset 4294971392 wraps in 32 bits, so the access at k.cu:3 misses in, at byte 4294971400\n";
  const std::string wide = "mul.wide.s32 %rd1, %r1, 4096; ";
  const std::string narrow = "mul.lo.s32 %r1, %r1, 4096; ";
  for (const std::string& offset :
       {narrow + "cvt.s64.s32 %rd1, %r1;", std::string("shl.b32 %r1, %r1, 12; mul.wide.u32 %rd1, %r1, 1;"),
        narrow + "st.shared.b32 [%mine], %r1; ld.shared.s32 %rd1, [%mine];", wide + "cvt.s64.s32 %rd1, %rd1;",
        wide + "shl.b64 %rd1, %rd1, 32; shr.s64 %rd1, %rd1, 32;"}) {
    EXPECT_EQ(events(0x100001, offset), missed) << offset;
    EXPECT_EQ(events(0x1001, offset), "") << offset;
  }
  EXPECT_EQ(events(0x100001, wide), "");
  EXPECT_EQ(events(0xfffff, narrow + "cvt.u64.u32 %rd1, %r1;"), "");  // it fits without a sign
  EXPECT_TRUE(
      has(events(0xfffff, narrow + "cvt.s64.s32 %rd1, %r1;"), "fault\n2 the offset 4294963200 wraps"));
  EXPECT_EQ(events(0x100001, narrow + "and.b32 %r1, %r1, 0xfff0; cvt.u64.u32 %rd1, %r1;"), "");  // a hash
  EXPECT_EQ(events(0x100001, narrow + "setp.eq.u32 %p1, %r1, 0; cvt.s64.s32 %rd1, %r1; @!%p1 ret;"), "");
  EXPECT_EQ(events(77, "mov.b64 %rd1, {16, %r1}; cvt.s64.s32 %rd1, %rd1;"), "");  // half of a packed pair
}

TEST(PtxTrace, AFaultNamesTheLoadThatItsAddressCameFrom) {
  const std::string body = R"(ld.global.b32 %r1, [%my_in];
    ld.global.b32 %r2, [%in+256]; add.s32 %r1, %r1, %r2;
    mad.wide.s32 %rd1, %r1, 64, %in; ld.global.b32 %r1, [%rd1];)";
  EXPECT_EQ(TracedCall().set(3, ~0U).events({body}),
            "fault\n1 the address depends on the value -1, loaded from in, at byte 12\n");
  EXPECT_EQ(TracedCall().set(3, 1).events({body}), "");
}

TEST(PtxTrace, AnEditIsTracedAsItRuns) {
  const std::string body = storing("mov.b32 %r1, 0;");
  TracedCall call;
  EXPECT_EQ(call.events({body}), "");
  const KernelListing& listing = *call.coverage.at(0).listing;
  const std::array edits{CodeEdit{listing.id, static_cast<int32_t>(listing.statements.size()) - 2,
                                  "rcp.rn.f32 %r1, 0f00000000"}};
  EXPECT_EQ(call.events({body}, edits), "1 computes 1 / 0, which is inf\n");
}

}  // namespace
}  // namespace attncheck::emulator::ptx
