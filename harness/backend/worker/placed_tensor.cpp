#include "harness/backend/worker/placed_tensor.h"

#include <sys/mman.h>

#include <algorithm>
#include <cstring>

#include "core/error.h"
#include "harness/backend/worker/plugin.h"

namespace attncheck {
namespace {

constexpr int64_t kGuardBytes = 4096;
constexpr int64_t kFenceBytes = int64_t{1} << 20;  // on the host: no access at all, beyond the guards

// Unlike an ordinary result, so that even a write of NaN or 0 shows.
void fill_guard(std::byte* data, int64_t bytes, DType dtype, Poison poison) {
  const Tensor guard{dtype, {bytes / size_of(dtype)}, {1}, data, {}, {}};
  if (is_real(dtype) && poison != Poison::nan) {
    guard.fill(poison_value(dtype, poison));
  } else {
    fill_unwritten(guard);
  }
}

}  // namespace

PlacedTensor::PlacedTensor(const attncheck_backend& backend, std::string name, const Tensor& logical,
                           const Placement& placement)
    : backend_(backend),
      name_(std::move(name)),
      logical_(logical),
      shape_(logical.shape),
      strides_(placement.layout_of(name_, logical).strides),
      first_(kGuardBytes + placement.layout_of(name_, logical).offset * size_of(logical.dtype)),
      end_(kGuardBytes + placement.reach(name_, logical) * size_of(logical.dtype)) {
  const int64_t shift = placement.shift_of(name_);
  if (shift > 0) {
    shape_[0] += shift;
  } else {
    axis_ = far_axis({logical.dtype, shape_, strides_, nullptr, {}, {}});
  }
  for (const Run& run : find_runs(placement.far_pages ? placement.far_pages->first : 0, shift)) {
    Tensor placed = logical_.slice(axis_, run.begin, run.end);
    placed.strides = strides_;
    const int64_t end = run.offset + placed.span() * size_of(logical_.dtype) + kGuardBytes;
    if (segments_.empty() || run.offset - kGuardBytes > segments_.back().offset + segments_.back().bytes) {
      segments_.push_back({run.offset - kGuardBytes, 0, {}, {}});
    }
    segments_.back().bytes = std::max(segments_.back().bytes, end - segments_.back().offset);
    segments_.back().runs.push_back(run);
  }

  allocate(end_ + kGuardBytes);
  for (Segment& segment : segments_) {
    segment.image = allocate_bytes(segment.bytes);
    fill_guard(segment.image.get(), segment.bytes, logical_.dtype, placement.poison);
    for (const Run& run : segment.runs)
      view(run, segment, segment.image.get()).copy_from(logical_.slice(axis_, run.begin, run.end));
    if (backend_.device == ATTNCHECK_CPU) {
      std::memcpy(memory_.get() + segment.offset, segment.image.get(), segment.bytes);
    } else {
      call_backend(backend_.upload, memory_.get() + segment.offset, segment.image.get(), segment.bytes);
    }
  }
}

std::vector<PlacedTensor::Run> PlacedTensor::find_runs(int64_t first_moved, int64_t shift) const {
  if (logical_.numel() == 0) return {{0, 0, first_}};
  const int64_t size = size_of(logical_.dtype);
  Tensor row = logical_.slice(axis_, 0, 1);
  row.strides = strides_;
  const bool apart = (strides_[axis_] - row.span()) * size > 2 * kGuardBytes;
  std::vector<Run> runs;
  const int64_t rows = logical_.shape[axis_];
  for (int64_t begin = 0; begin < rows; begin = runs.back().end) {
    const int64_t stop = shift > 0 && begin < first_moved ? std::min(first_moved, rows) : rows;
    runs.push_back({begin, apart ? begin + 1 : stop,
                    first_ + (begin + (begin >= first_moved ? shift : 0)) * strides_[axis_] * size});
  }
  return runs;
}

Tensor PlacedTensor::view(const Run& run, const Segment& segment, std::byte* image) const {
  Shape shape = logical_.shape;
  shape[axis_] = run.end - run.begin;
  return {logical_.dtype, shape, strides_, image + (run.offset - segment.offset), {}, {}};
}

void PlacedTensor::allocate(int64_t bytes) {
  if (backend_.device != ATTNCHECK_CPU) {
    void* memory = nullptr;
    call_backend(backend_.allocate, bytes, &memory);
    memory_ = {static_cast<std::byte*>(memory), backend_.release};
    return;
  }
  const int64_t total = bytes + 2 * kFenceBytes;
  void* mapped = mmap(nullptr, total, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (mapped == MAP_FAILED) reject("cannot map {} MiB for {}", total >> 20, name_);
  memory_ = {static_cast<std::byte*>(mapped) + kFenceBytes,
             [mapped, total](std::byte* /*usable*/) { munmap(mapped, total); }};
  if (mprotect(memory_.get(), bytes, PROT_READ | PROT_WRITE) != 0)
    reject("cannot map {} MiB for {}", total >> 20, name_);
}

attncheck_tensor PlacedTensor::describe() const {
  return {sizeof(attncheck_tensor), name_.c_str(),
          memory_.get() + first_,   static_cast<attncheck_dtype>(logical_.dtype),
          backend_.device,          0,
          logical_.rank(),          shape_.data(),
          strides_.data()};
}

Bytes PlacedTensor::memory() const { return {memory_, end_ + kGuardBytes}; }

std::vector<std::pair<int64_t, int64_t>> PlacedTensor::ranges() const {
  std::vector<std::pair<int64_t, int64_t>> all;
  for (const Segment& segment : segments_) all.emplace_back(segment.offset, segment.offset + segment.bytes);
  return all;
}

std::string PlacedTensor::read_back(bool writable) {
  std::string damage;
  for (const Segment& segment : segments_) {
    std::shared_ptr<std::byte> downloaded;
    std::byte* after = memory_.get() + segment.offset;
    if (backend_.device != ATTNCHECK_CPU) {
      downloaded = allocate_bytes(segment.bytes);
      call_backend(backend_.download, downloaded.get(), after, segment.bytes);
      after = downloaded.get();
    }
    std::byte* before = segment.image.get();
    for (size_t i = 0; writable && i < segment.runs.size(); ++i) {
      const Run& run = segment.runs[i];
      logical_.slice(axis_, run.begin, run.end).copy_from(view(run, segment, after));
      view(run, segment, before).copy_from(view(run, segment, after));
    }
    if (!damage.empty() || std::memcmp(before, after, segment.bytes) == 0) continue;
    const int64_t offset =
        segment.offset + (std::mismatch(before, before + segment.bytes, after).first - before);
    if (offset < first_) {
      damage =
          fmt::format("underrun: the kernel wrote {} before {}", count_of(first_ - offset, "byte"), name_);
    } else if (offset >= end_) {
      damage = fmt::format("overrun: the kernel wrote at byte {} past the end of {}", offset - end_, name_);
    } else {
      damage = fmt::format("the kernel wrote {} {}, at element offset {}",
                           writable ? "between the rows of" : "to its input", name_,
                           (offset - first_) / size_of(logical_.dtype));
    }
  }
  return damage;
}

}  // namespace attncheck
