#include "core/dtype.h"

#include "core/text.h"

namespace attncheck {
namespace {

const Names& names() {
  static const Names all{"f64",  "f32", "f16", "bf16", "e4m3fn", "e4m3fnuz",
                         "e5m2", "i32", "i64", "u8",   "bool",   "i8"};
  return all;
}

const Names& safetensors_names() {
  static const Names all{"F64",     "F32", "F16", "BF16", "F8_E4M3", "F8_E4M3FNUZ",
                         "F8_E5M2", "I32", "I64", "U8",   "BOOL",    "I8"};
  return all;
}

}  // namespace

const std::string& name_of(DType dtype) { return names().at(static_cast<size_t>(dtype)); }
const std::string& safetensors_name_of(DType dtype) {
  return safetensors_names().at(static_cast<size_t>(dtype));
}
DType dtype_named(std::string_view name) { return enum_named<DType>("dtype", name, names()); }
DType dtype_from_safetensors(std::string_view name) {
  return enum_named<DType>("dtype", name, safetensors_names());
}

}  // namespace attncheck
