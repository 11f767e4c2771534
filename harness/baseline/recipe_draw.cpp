// How a recipe is chosen. Unlike how it is read, this may change in any release.
#include <algorithm>
#include <cmath>
#include <unordered_map>

#include "core/error.h"
#include "core/limits.h"
#include "core/microscaling.h"
#include "harness/baseline/element_text.h"
#include "harness/baseline/filler.h"
#include "harness/baseline/recipe.h"
#include "harness/check/case_check.h"
#include "harness/ops/input_contents.h"

namespace attncheck::baseline {
namespace {

constexpr size_t kShortText = 1024;        // a tensor that takes no more letters is stored as it is
constexpr size_t kRecipeText = 48 * 1024;  // a typical recipe takes 2 KB

// Some of the numbers in one field of the rows. Poison is left out, since it may outnumber the data.
std::vector<double> sample_of(const Tensor& tensor, int64_t offset, const RowField& field) {
  constexpr int64_t kDraws = 2048;
  const int64_t row_bytes = tensor.shape.back() * size_of(tensor.dtype);
  const int64_t rows = tensor.bytes() / row_bytes;
  const Tensor numbers{field.dtype};
  const bool is_e8m0 = field.dtype == DType::u8;
  const double huge = poison_value(is_e8m0 ? DType::f32 : field.dtype, Poison::huge);
  const double stale = poison_value(field.dtype, Poison::stale);
  std::vector<double> sample;
  for (int64_t i = 0; i < kDraws && field.count > 0; ++i) {
    const std::byte* first = tensor.data + mix(0, i) % rows * row_bytes + offset;
    double value = numbers.read_real(first + mix(1, i) % field.count * size_of(field.dtype));
    if (is_e8m0 && value != 0) value = e8m0::decode(static_cast<uint32_t>(value));
    if (value != 0 && value != huge && value != stale && value < kInfinity) sample.push_back(value);
  }
  return sample;
}

// Scales and coins may have to be positive, powers of two or below 1, so they keep some of their own values.
Json factors_like(const std::vector<double>& sample, DType dtype) {
  constexpr size_t kChoices = 16;
  const auto code_of = [&](double value) {
    return dtype == DType::u8 ? e8m0::encode(value) : encode(format_of(dtype), value);
  };
  std::vector<int64_t> choices;
  for (const double value : sample) {
    if (value > 0 && choices.size() < kChoices) choices.push_back(code_of(value));
  }
  if (choices.empty()) choices.push_back(code_of(0.5));
  return {{"kind", "choice"}, {"choices", choices}};
}

// Other numbers keep only their size, and their share of -inf.
Json numbers_like(std::vector<double> sample) {
  constexpr double kFillersMedian = 0.8;  // of its magnitudes, at exponent 0
  const int64_t all = std::ssize(sample);
  const auto hidden = static_cast<int64_t>(std::erase(sample, -kInfinity));
  Json json = {{"kind", "normal"}};
  if (sample.empty()) return json;
  const auto middle = sample.begin() + std::ssize(sample) / 2;
  std::ranges::nth_element(sample, middle, {}, [](double value) { return std::abs(value); });
  json["exponent"] = std::lround(std::log2(std::abs(*middle) / kFillersMedian));
  if (hidden > 0) json["hidden"] = ceil_div(256 * hidden, all);
  return json;
}

// A finite bias that hides its key says nothing of the others' size, and one as large may overflow a logit.
Json biases_like(std::vector<double> sample) {
  constexpr double kHiding = -1000;
  std::ranges::replace_if(sample, [](double bias) { return bias <= kHiding; }, -kInfinity);
  return numbers_like(std::move(sample));
}

Json filling_like(const Tensor& tensor, int64_t offset, const RowField& field) {
  Json json = {{"dtype", name_of(field.dtype)}, {"count", field.count}};
  switch (field.holds) {
    case RowField::Holds::numbers: json.update(numbers_like(sample_of(tensor, offset, field))); break;
    case RowField::Holds::biases: json.update(biases_like(sample_of(tensor, offset, field))); break;
    case RowField::Holds::factors:
      json.update(factors_like(sample_of(tensor, offset, field), field.dtype));
      break;
    case RowField::Holds::probabilities: json["kind"] = "distribution"; break;
    case RowField::Holds::any_bits: json["kind"] = "bytes"; break;
  }
  return json;
}

// Numbers the pages in the order in which the table names them, and returns how many pages there may be.
int64_t renumber_pages(const Tensor& table) {
  const Tensor flat = table.reshaped({table.numel()});
  std::unordered_map<int64_t, int64_t> numbers;
  int64_t pages = 1;
  for (int64_t i = 0; i < flat.numel(); ++i) {
    const int64_t page = flat.integer(i);
    if (page < 0 || page >= limits::kTokens) continue;  // poison
    pages = std::max(pages, page + 1);
    flat.write(flat.at(i), static_cast<double>(numbers.emplace(page, numbers.size()).first->second));
  }
  return pages;
}

// Nothing, if the tensor can neither be filled nor be written out.
std::optional<Json> input_json(const Case& c, const std::string& name, const CaseInfo& info) {
  Tensor tensor = c.inputs.at(name).compact();
  Json json = {{"dtype", name_of(tensor.dtype)}, {"shape", tensor.shape}};
  const bool is_paged = info.tables.size() == 1 && info.slots.empty();  // so one tensor names all the pages
  if (is_paged && contains(info.tables, name)) {
    tensor = tensor.clone();
    json["shuffle"] = renumber_pages(tensor);
  }
  const std::vector<RowField> fields = tensor.numel() == 0 ? std::vector<RowField>() : fields_of(c, name);
  // Once the pages are shuffled, a kernel would read their poison.
  const bool must_fill =
      is_paged && !fields.empty() &&
      (contains(info.row_tensors, name) || (contains(info.caches, name) && name.ends_with("_cache")));
  const size_t most = fields.empty() ? kRecipeText : must_fill ? 0 : kShortText;
  if (const auto text = element_text(tensor, most)) {
    json["elements"] = *text;
    return json;
  }
  if (fields.empty()) return std::nullopt;
  int64_t elements = 0;
  for (const RowField& field : fields) elements += field.count * size_of(field.dtype) / size_of(tensor.dtype);
  tensor = tensor.reshaped({tensor.numel() / elements, elements});  // so that a row may be a page
  int64_t offset = 0;
  for (const RowField& field : fields) {
    json["fill"].push_back(filling_like(tensor, offset, field));
    offset += field.count * size_of(field.dtype);
  }
  return json;
}

std::optional<Json> recipe_of(const CaseCheck& check, int64_t key) {
  const Case& c = check.record();
  Placement placement = check.placement();
  placement.calls = Calls::once;
  Json recipe = {{"key", key}, {"params", Json::object()}, {"placement", Json::parse(placement.to_json())}};
  for (const auto& [name, value] : c.params) recipe["params"][name] = to_json(value);
  for (const auto& input : c.inputs) {
    const std::optional<Json> json = input_json(c, input.first, check.info());
    if (!json) return std::nullopt;
    recipe["inputs"][input.first] = *json;
  }
  return to_text(recipe).size() > kRecipeText ? std::nullopt : std::optional(recipe);
}

// The filler may break a rule of the operation, as by hiding every logit of a row.
bool is_inside(const Json& recipe, const CaseSource& source) {
  try {
    return CaseCheck(case_from_recipe(source.operation->name, recipe), source.contract).unsupported().empty();
  } catch (const BadInput&) {
    return false;
  }
}

// The other families set a few numbers with care. Filled at their size, they would test less.
CaseSource with_ordinary_values(const CaseSource& source) {
  CaseSource ordinary = source;
  try {
    ordinary.allowed.pin("family=normal");
    ordinary.expect_cases();
    return ordinary;
  } catch (const BadInput&) {
    return source;
  }
}

}  // namespace

std::optional<Json> draw_recipe(const CaseSource& source, int64_t index) {
  CaseSource drawn = with_ordinary_values(source);
  if (drawn.allowed.has("non_finite")) drawn.allowed.restrict("non_finite", false);  // it promises no bits
  for (;; drawn.size = Size::quick) {
    const CaseCheck check(drawn.generate(index), source.contract);
    if (check.is_empty()) return std::nullopt;
    std::optional<Json> recipe = recipe_of(check, static_cast<int64_t>(mix(source.seed, index) >> 32U));
    if (recipe && is_inside(*recipe, source)) return recipe;
    if (drawn.size == Size::quick) return std::nullopt;
  }
}

}  // namespace attncheck::baseline
