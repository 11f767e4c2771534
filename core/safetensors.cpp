#include "core/safetensors.h"

#include <algorithm>
#include <bit>
#include <cstring>
#include <tuple>

#include "core/error.h"
#include "core/foreign_safetensors.h"
#include "core/json.h"
#include "core/limits.h"

namespace attncheck {
namespace {

static_assert(std::endian::native == std::endian::little, "safetensors is little-endian");

constexpr int64_t kLengthBytes = 8;

std::string_view header_of(const Bytes& bytes) {
  if (bytes.size < kLengthBytes) reject("truncated: {} bytes are too few for a safetensors file", bytes.size);
  const std::string_view text(reinterpret_cast<const char*>(bytes.data.get()), bytes.size);
  if (text.starts_with("PK\3\4"))
    reject("this is a zip file, as torch.save writes; use safetensors.torch.save_file");
  uint64_t length = 0;
  std::memcpy(&length, text.data(), sizeof length);
  if (length > limits::kHeaderBytes) {
    reject("not a safetensors file: its header claims {} bytes, and the limit is {}", length,
           limits::kHeaderBytes);
  }
  if (length > text.size() - kLengthBytes) {
    reject("truncated: the header claims {} bytes, but {} follow", length, bytes.size - kLengthBytes);
  }
  return text.substr(kLengthBytes, length);
}

using TypeReader = DType (*)(std::string_view name);

DType foreign_dtype(std::string_view name) {
  if (name == "I8") return DType::u8;
  if (name == "U32") return DType::i32;
  return name == "U64" ? DType::i64 : dtype_from_safetensors(name);
}

Tensor parse_tensor(const Json& entry, const Bytes& bytes, int64_t data_start, TypeReader read_type) {
  const DType dtype = read_type(json_text(field(entry, "dtype", "its entry"), "dtype"));
  const Shape shape = json_sizes(field(entry, "shape", "its entry"), "shape");
  const Shape offsets = json_sizes(field(entry, "data_offsets", "its entry"), "data_offsets");
  const int64_t needed = checked_bytes(dtype, shape);
  if (offsets.size() != 2 || offsets[1] - offsets[0] != needed) {
    reject("shape {} of {} takes {} bytes, but data_offsets is {}", to_string(shape), name_of(dtype), needed,
           to_string(offsets));
  }
  if (offsets[1] > bytes.size - data_start) {
    reject("truncated: its data ends at byte {}, but the file holds {}", offsets[1], bytes.size - data_start);
  }
  return {dtype, shape, compact_strides(shape), bytes.data.get() + data_start + offsets[0], bytes.data, {}};
}

void expect_exact_cover(const Tensors& tensors, const std::byte* begin, const std::byte* end) {
  std::vector<std::tuple<const std::byte*, int64_t, std::string_view>> extents;
  for (const auto& [name, tensor] : tensors) {
    if (tensor.bytes() > 0) extents.emplace_back(tensor.data, tensor.bytes(), name);
  }
  std::sort(extents.begin(), extents.end());
  for (const auto& [data, bytes, name] : extents) {
    if (data != begin)
      reject("tensor '{}' {} the one before it", name, data < begin ? "overlaps" : "leaves a gap after");
    begin += bytes;
  }
  if (begin != end) reject("{} after the last tensor", count_of(end - begin, "stray byte"));
}

Safetensors parse_container(const Bytes& bytes, TypeReader read_type) {
  const std::string_view text = header_of(bytes);
  const int64_t data_start = kLengthBytes + std::ssize(text);
  const Json header = parse_json_object(text, "the header");
  Safetensors file;
  for (const auto& item : header.items()) {
    if (item.key() != "__metadata__") {
      file.tensors[item.key()] = in_context(fmt::format("tensor '{}'", item.key().substr(0, 80)), [&] {
        return parse_tensor(item.value(), bytes, data_start, read_type);
      });
    } else if (!item.value().is_null()) {
      expect_object(item.value(), "__metadata__");
      for (const auto& entry : item.value().items()) {
        file.metadata[entry.key()] =
            json_text(entry.value(), fmt::format("metadata '{}'", entry.key().substr(0, 80)));
      }
    }
  }
  expect_exact_cover(file.tensors, bytes.data.get() + data_start, bytes.data.get() + bytes.size);
  return file;
}

}  // namespace

Safetensors parse_safetensors(const Bytes& bytes) { return parse_container(bytes, dtype_from_safetensors); }

Safetensors parse_foreign_safetensors(const Bytes& bytes) { return parse_container(bytes, foreign_dtype); }

void write_safetensors(const Safetensors& file, const ByteSink& sink) {
  // Widest types first, so that every tensor is aligned.
  std::vector<const Tensors::value_type*> order;
  for (const auto& entry : file.tensors) order.push_back(&entry);
  std::stable_sort(order.begin(), order.end(), [](const auto* a, const auto* b) {
    return size_of(a->second.dtype) > size_of(b->second.dtype);
  });

  Json header = {{"__metadata__", Json::object()}};
  for (const auto& [key, value] : file.metadata) header["__metadata__"][key] = value;
  int64_t offset = 0;
  for (const auto* entry : order) {
    const Tensor& tensor = entry->second;
    header[entry->first] = {{"dtype", safetensors_name_of(tensor.dtype)},
                            {"shape", tensor.shape},
                            {"data_offsets", {offset, offset + tensor.bytes()}}};
    offset += tensor.bytes();
  }
  std::string text = to_text(header);
  const int64_t length = round_up(std::ssize(text), kLengthBytes);
  if (length > limits::kHeaderBytes)
    reject("the header would take {} bytes; the limit is {}", length, limits::kHeaderBytes);
  text.resize(length, ' ');

  sink(&length, kLengthBytes);
  sink(text.data(), length);
  for (const auto* entry : order) {
    const Tensor tensor = entry->second.compact();
    sink(tensor.data, tensor.bytes());
  }
}

}  // namespace attncheck
