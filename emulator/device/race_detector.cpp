#include "emulator/device/race_detector.h"

#include <fmt/core.h>

#include <utility>

namespace attncheck::emulator {

void RaceDetector::Shadow::reset(int bytes) {
  for (size_t page = 0; page < touched_.size(); ++page) {
    if (std::exchange(touched_[page], Touched::no) == Touched::yes) pages_[page].stamps.fill(0);
  }
  touched_.resize((bytes + kPageBytes - 1) / kPageBytes);
  if (pages_.size() < touched_.size()) pages_.resize(touched_.size());
}

void RaceDetector::reset(int bytes) {
  writers_.reset(bytes);
  readers_.reset(bytes);
}

std::string RaceDetector::describe_conflict(int thread, int64_t offset, Access access) const {
  const Stamp me = stamp_of(thread);
  for (;; ++offset) {
    const Stamp writer = writers_.get<1>(offset)[0];
    const Stamp reader = readers_.get<1>(offset)[0];
    if ((writer & kInFlight) != 0) {
      return fmt::format(
          "missing wait: {} shared byte {} while an async copy by thread {} is in flight to it",
          verb_of(access), offset, writer - kInFlight - 1);
    }
    const bool written = conflicts_with_writer(writer, me, access);
    if (!written && !conflicts_with_reader(reader, me, access)) continue;
    const Stamp other = written ? writer : reader;
    return fmt::format("shared-memory race: {} byte {}, which {} {} with no barrier in between",
                       verb_of(access), offset,
                       other >= kSeveral ? "other threads" : fmt::format("thread {}", other - 1),
                       written ? "wrote" : "read");
  }
}

}  // namespace attncheck::emulator
