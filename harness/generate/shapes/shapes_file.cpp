#include "harness/generate/shapes/shapes_file.h"

#include "core/error.h"
#include "core/files.h"
#include "harness/generate/shapes/batch_collector.h"

namespace attncheck {
namespace {

constexpr int64_t kMostShapesBytes = int64_t{256} << 20;

}  // namespace

ShapesFile read_shapes(const std::filesystem::path& path) {
  const Bytes bytes = map_file(path);
  return in_context(path.string(), [&] {
    if (bytes.size > kMostShapesBytes)
      reject("is past the limit of {} MiB; take a sample of its batches", kMostShapesBytes >> 20);
    std::string_view text(reinterpret_cast<const char*>(bytes.data.get()), bytes.size);
    if (text.starts_with("\xff\xfe") || text.starts_with("\xfe\xff")) reject("is UTF-16; save it as UTF-8");
    if (text.find('\0') != std::string_view::npos)
      reject("is not text; expected CSV or JSON lines, in UTF-8 and not compressed");
    if (text.starts_with("\xef\xbb\xbf")) text.remove_prefix(3);
    size_t first = text.find_first_not_of(" \t\r\n");
    while (first != std::string_view::npos && starts_remark(text.substr(first)))
      first = text.find_first_not_of(" \t\r\n", text.find('\n', first));
    BatchCollector batches;
    if (first != std::string_view::npos)
      (text[first] == '{' || text[first] == '[' ? collect_json : collect_csv)(text, batches);
    return batches.finish();
  });
}

}  // namespace attncheck
