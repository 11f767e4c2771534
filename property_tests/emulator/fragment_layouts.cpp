// attncheck-fragment-layouts FILE: holds the emulated matrix instructions to lane maps from the vendors'
// tools. FILE is JSON in which layouts[name].map[lane][element] is [row, column]. Without it, the status is
// 77, which ctest shows as skipped.
#include <fmt/core.h>

#include <array>
#include <bit>
#include <cstring>
#include <filesystem>
#include <string>
#include <utility>
#include <vector>

#include "core/files.h"
#include "core/formats.h"
#include "core/json.h"
#include "emulator/device/warp_instructions.h"

namespace attncheck::emulator {
namespace {

int a_at(int m, int k) { return (m * 7 + k * k * 3 + m * k) % 61 - 30; }
int b_at(int k, int n) { return (k * 5 + n * n * 11 + k * n * 2) % 59 - 29; }
int c_at(int m, int n) { return m * 100 + n; }

// `A` is one lane's registers of the first operand.
template <class A, class Instruction>
bool product_matches(const Json& layouts, const std::string& name, const char* result, const Format& format,
                     const Architecture& architecture, Instruction instruction) {
  const Vendor& vendor = architecture.vendor;
  struct Registers {
    std::array<uint16_t, sizeof(A) / 2> a;
    std::array<uint16_t, 4> b;
    std::array<float, 4> c;
  };
  std::vector<Registers> registers(vendor.lanes);
  const auto each = [&](const std::string& operand, auto visit) {
    const Json& map = layouts.at(name + "." + operand).at("map");
    for (size_t lane = 0; lane < registers.size(); ++lane) {
      for (size_t e = 0; e < map.at(lane).size(); ++e)
        visit(registers[lane], e, map[lane][e][0].get<int>(), map[lane][e][1].get<int>());
    }
  };
  each("A", [&](Registers& r, size_t e, int m, int k) { r.a[e] = encode(format, a_at(m, k)); });
  each("B", [&](Registers& r, size_t e, int k, int n) { r.b[e] = encode(format, b_at(k, n)); });
  each(result, [](Registers& r, size_t e, int m, int n) { r.c[e] = static_cast<float>(c_at(m, n)); });
  Lanes<A> a{};
  Lanes<uint64_t> b{};
  Lanes<Fragment> c{};
  for (int lane = 0; lane < vendor.lanes; ++lane) {
    a[lane] = std::bit_cast<A>(registers[lane].a);
    b[lane] = std::bit_cast<uint64_t>(registers[lane].b);
    c[lane] = std::bit_cast<Fragment>(registers[lane].c);
  }
  instruction(architecture.matrix_unit, a, b, c, c);
  for (int lane = 0; lane < vendor.lanes; ++lane)
    registers[lane].c = std::bit_cast<std::array<float, 4>>(c[lane]);
  bool right = true;
  each(result, [&](Registers& r, size_t e, int m, int n) {
    int sum = c_at(m, n);
    for (int k = 0; k < 16; ++k) sum += a_at(m, k) * b_at(k, n);
    right = right && r.c[e] == static_cast<float>(sum);
  });
  return right;
}

bool ldmatrix_matches(const Json& layout, void (*instruction)(const Lanes<Fragment>&, Lanes<Fragment>&)) {
  std::array<uint16_t, 256> memory{};
  for (size_t i = 0; i < memory.size(); ++i) memory[i] = i;
  Lanes<Fragment> rows{};
  std::memcpy(rows.data(), memory.data(), sizeof memory);
  Lanes<Fragment> loaded{};
  instruction(rows, loaded);
  const auto results = std::bit_cast<Lanes<std::array<uint16_t, 8>>>(loaded);
  for (size_t i = 0; i < memory.size(); ++i) {
    const Json& element = layout.at("map").at(i / 8).at(i % 8);
    if (results[i / 8][i % 8] != element[0].get<int>() * 8 + element[1].get<int>()) return false;
  }
  return true;
}

int check(const Json& layouts) {
  int wrong = 0;
  const auto report = [&](const std::string& name, bool right) {
    fmt::print("{}  {}\n", right ? "pass" : "FAIL", name);
    wrong += right ? 0 : 1;
  };
  report("ldmatrix.x4", ldmatrix_matches(layouts.at("ldmatrix.x4"), ldmatrix_x4<false>));
  report("ldmatrix.x4.trans", ldmatrix_matches(layouts.at("ldmatrix.x4.trans"), ldmatrix_x4<true>));
  for (const bool bf16 : {false, true}) {
    const Format format = bf16 ? kBF16 : kF16;
    const std::string type = bf16 ? "bf16" : "f16";
    const std::string mma = "mma.m16n8k16." + type;
    report(mma, product_matches<Fragment>(layouts, mma, "C", format, kSm80,
                                          bf16 ? mma_m16n8k16<true> : mma_m16n8k16<false>));
    for (const auto& [name, architecture] :
         {std::pair{"mfma.gfx90a.16x16x16." + type + (bf16 ? "_1k" : ""), kGfx90a},
          {"mfma.gfx942.16x16x16." + type, kGfx942}}) {
      report(name, product_matches<uint64_t>(layouts, name, "D", format, architecture,
                                             bf16 ? mfma_16x16x16<true> : mfma_16x16x16<false>));
    }
  }
  return wrong;
}

}  // namespace
}  // namespace attncheck::emulator

// NOLINTNEXTLINE(bugprone-exception-escape): an unreadable file should abort the test
int main(int argc, char** argv) {
  if (argc != 2) return 2;
  if (!std::filesystem::exists(argv[1])) {
    fmt::print("skipped: there are no lane maps at {}; set ATTNCHECK_FRAGMENT_LAYOUTS to their file\n",
               argv[1]);
    return 77;
  }
  return attncheck::emulator::check(
             attncheck::Json::parse(attncheck::read_text_file(argv[1])).at("layouts")) == 0
             ? 0
             : 1;
}
