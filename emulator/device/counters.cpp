#include "emulator/device/counters.h"

#include <fmt/core.h>

#include <string_view>

namespace attncheck::emulator {

Counts& Counts::operator+=(const Counts& other) {
  for (const auto field :
       {&Counts::bytes_read, &Counts::bytes_written, &Counts::sectors, &Counts::shared_requests,
        &Counts::bank_conflicts, &Counts::mmas, &Counts::bytes_overlapped, &Counts::bytes_exposed}) {
    this->*field += other.*field;
  }
  return *this;
}

std::string to_string(const Counters& counters) {
  constexpr std::string_view kRow = "{:<23} {:<28}{:>12}{:>14}{:>10}{:>16}{:>15}{:>10}{:>17}{:>14}\n";
  std::string table =
      fmt::format(kRow, "kernel", "site", "bytes read", "bytes written", "sectors", "shared requests",
                  "bank conflicts", "MMAs", "bytes overlapped", "bytes exposed");
  for (const auto& [where, c] : counters) {
    table += fmt::format(kRow, where.kernel, where.site, c.bytes_read, c.bytes_written, c.sectors,
                         c.shared_requests, c.bank_conflicts, c.mmas, c.bytes_overlapped, c.bytes_exposed);
  }
  return table;
}

}  // namespace attncheck::emulator
