#include "harness/run/served.h"

#include <algorithm>
#include <set>

#include "core/error.h"
#include "core/json.h"
#include "harness/generate/shapes/shapes_file.h"
#include "harness/ops/attention/attention_spec.h"

namespace attncheck {
namespace {

// The widest window whose edge drawn lengths are taken to, by Size. Each is about its longest request.
constexpr int64_t kWidestReachedWindow[] = {8192, 131072};

Names model_notes(const ServedModel& model, const CaseOptions& options) {
  Names notes{fmt::format("model {}{}{}", options.model.string(), model.type.empty() ? "" : ": " + model.type,
                          options.tp > 1 ? fmt::format(", on one of {} ranks", options.tp) : "")};
  for (const LayerKind& kind : model.kinds)
    notes.push_back(fmt::format("  {}: {}", kind.name(), kind.description()));
  for (const std::string& what : model.assumed) notes.push_back("  assumed: " + what);
  for (const std::string& what : model.unexpressed) notes.push_back("  NOT checked: " + what);
  return notes;
}

int64_t longest_request(const ShapesFile& file) {
  int64_t longest = 0;
  for (const GivenBatch& batch : file.batches)
    longest = std::max(longest, std::ranges::max(batch.requests, {}, &GivenBatch::Request::keys).keys);
  return longest;
}

std::string shapes_note(const ShapesFile& file, const std::filesystem::path& path) {
  int64_t requests = 0;
  GivenBatch::Request sum;
  for (const GivenBatch& batch : file.batches) {
    requests += std::ssize(batch.requests);
    for (const auto& [queries, keys] : batch.requests) sum = {sum.queries + queries, sum.keys + keys};
  }
  return fmt::format("shapes {}: {} with {}, {} and {}, the longest with {}; {}", path.string(),
                     count_of(std::ssize(file.batches), "batch", "batches"), count_of(requests, "request"),
                     count_of(sum.queries, "query", "queries"), count_of(sum.keys, "key"),
                     longest_request(file), file.reading);
}

// Such requests are legal, but more often the columns are swapped, or the keys leave out the queries' own.
void note_excess_queries(const ShapesFile& file, Names& notes) {
  int64_t count = 0;
  int64_t first_line = 0;
  for (const GivenBatch& batch : file.batches) {
    if (count == 0) first_line = batch.line;
    count += std::ranges::count_if(batch.requests, [](const auto& r) { return r.queries > r.keys; });
  }
  if (count == 0) return;
  notes.push_back(
      fmt::format("  more queries than keys in {}, the first in the batch of line {}. Do the keys include "
                  "the queries' own?",
                  count_of(count, "request"), first_line));
}

bool is_off(const Value& value) {
  return value == Value(false) || value == Value(int64_t{-1}) || value == Value(int64_t{0}) ||
         value == Value(0.0) || value == Value(std::string("none"));
}

std::string assignment_of(const std::string& name, const Value& value) {
  return name + "=" + (std::holds_alternative<double>(value) ? to_text(to_json(value)) : to_string(value));
}

std::string ruled_out(const std::string& name) {
  return name.find(' ') != std::string::npos ? "the limit is " + name
                                             : fmt::format("'{}' conflicts with the rest of the case", name);
}

std::string evident_misfit(const AllowedSettings& allowed, const GivenBatch& batch) {
  if (!allowed.allows("batch", std::ssize(batch.requests))) return "the contract or --set limits 'batch'";
  const bool has_queries = allowed.has("lq");
  for (const auto& [queries, keys] : batch.requests) {
    if (has_queries && !allowed.allows("lq", queries)) return "the contract or --set limits 'lq'";
    if (!allowed.allows("lk", keys)) return "the contract or --set limits 'lk'";
  }
  return "";
}

bool can_pass_window(const CaseSource& source, int64_t window) {
  const AllowedSettings& allowed = source.allowed;
  const std::vector<Value> lengths = allowed.listed("lk");
  if (!lengths.empty()) return std::ranges::max(lengths) > Value(window);
  return window <= kWidestReachedWindow[static_cast<size_t>(source.size)] &&
         allowed.nearest("lk", 2 * window) > window &&
         (window < kLongContext || allowed.allows("long_context", true)) &&
         (window < kManyTiles || allowed.allows("many_tiles", true));
}

// Coverage should not ask for a feature that no layer has.
void limit_to_kinds(CaseSource& source, const std::vector<LayerPins>& layers) {
  std::map<std::string, Json> values;
  std::map<std::string, size_t> pinned_in;
  for (const LayerPins& layer : layers) {
    for (const auto& [name, value] : layer.values) {
      if (!source.allowed.has(name) || source.allowed.is_pinned(name)) continue;
      Json& list = values[name];
      if (std::find(list.begin(), list.end(), to_json(value)) == list.end()) list.push_back(to_json(value));
      ++pinned_in[name];
    }
  }
  for (const auto& [name, list] : values) {
    if (pinned_in[name] == layers.size()) source.allowed.restrict(name, list);
  }
}

}  // namespace

Served::Served(const CaseOptions& options) : cases_(options.cases) {
  if (!options.model.empty()) {
    model_ = read_model(options.model, options.tp);
    notes_ = model_notes(*model_, options);
  }
  if (!options.shapes.empty()) {
    ShapesFile file = read_shapes(options.shapes);
    notes_.push_back(shapes_note(file, options.shapes));
    note_excess_queries(file, notes_);
    longest_ = longest_request(file);
    batches_ = std::make_shared<const std::vector<GivenBatch>>(std::move(file.batches));
  }
}

std::string Served::irrelevant_to(const std::string& op) const {
  if (batches_ && !takes_shapes(op)) return "--shapes does not apply";
  if (model_ && takes_model(op) && pins_of(*model_, op).empty()) return "the model has no such layer";
  return model_ && !batches_ && !takes_model(op) ? "--model does not apply" : "";
}

void Served::expect_taken_by(const Names& ops) const {
  if (model_ && std::ranges::none_of(ops, takes_model)) reject("--model pins nothing in {}", join(ops));
  if (batches_ && std::ranges::none_of(ops, takes_shapes))
    reject("--shapes does not apply to {}: it needs requests with keys", join(ops));
}

CaseKind Served::kind_for(const CaseSource& source, const LayerPins& layer, Names& notes) const {
  const AllowedSettings& allowed = source.allowed;
  const auto is_set = [&](const std::string& name) { return allowed.has(name) && allowed.is_pinned(name); };
  const Json limits = allowed.to_json();
  CaseKind kind;
  Names shown;
  Names replaced;
  for (const auto& [name, value] : layer.values) {
    if (!allowed.has(name)) {
      if (!is_off(value)) reject("the operation has no {}", name);
      continue;
    }
    const std::string pin = assignment_of(name, value);
    if (is_set(name) && limits.at(name) != Json::array({to_json(value)})) {
      replaced.push_back(pin);
    } else if (!allowed.allows(name, value)) {
      reject("the contract rules out {}{}", pin, allowed.opt_in_hint(name));
    } else {
      if (!is_set(name)) kind.pins.push_back(pin);
      if (!is_off(value) || name == "causal") shown.push_back(pin);
    }
  }
  const bool has_scale =
      layer.scale > 0 && (!allowed.has("custom_scale") || allowed.allows("custom_scale", true));
  if (has_scale) {
    kind.given.scale = layer.scale;
    shown.push_back(fmt::format("and the scale {:g}", layer.scale));
  }
  const bool has_window =
      layer.window > 0 && (layer.is_chunked ? allowed.allows("chunk", layer.window)
                                            : allowed.allows("window_left", layer.window - 1));
  const bool reaches_window =
      has_window && (batches_ ? longest_ > layer.window : can_pass_window(source, layer.window));
  if (reaches_window) kind.given.window = layer.window;
  if (const std::string conflict = source.conflict(kind, nullptr); !conflict.empty())
    reject("{}", ruled_out(conflict));
  if (batches_ && takes_shapes(source.operation->name)) add_batches(source, kind);

  if (layer.values.empty()) return kind;
  const std::string where = fmt::format("{}, for {}", source.operation->name, layer.layers);
  if (!shown.empty()) notes.push_back(fmt::format("pinned in {}: {}", where, join(shown, " ")));
  if (!replaced.empty()) notes.push_back(fmt::format("  --set replaces the model's {}", join(replaced, " ")));
  if (has_window && !reaches_window)
    notes.push_back(fmt::format("  NOT checked: the {}'s edge, since no request is made longer than {} keys",
                                layer.is_chunked ? "chunk" : "window", layer.window));
  return kind;
}

void Served::add_batches(const CaseSource& source, CaseKind& kind) const {
  CaseSource alone = source;
  alone.kinds.clear();
  kind.batches = std::make_shared<BatchOrder>(
      batches_, source.seed, [&](const GivenBatch& batch) { return evident_misfit(source.allowed, batch); },
      [alone, kind](const GivenBatch& batch) {
        const std::string conflict = alone.conflict(kind, &batch);
        return conflict.empty() ? conflict : ruled_out(conflict);
      });
  if (kind.batches->for_case(0) != nullptr) return;
  Names reasons;
  for (const auto& [reason, left_out] : kind.batches->left_out()) reasons.push_back(reason);
  reject("no batch of --shapes fits: {}", join(reasons, "; "));
}

Names Served::coverage_notes(const CaseSource& source, const Names& layers) const {
  constexpr int64_t kRounds = 4;  // each takes every batch that fits
  const int64_t total = std::ssize(*batches_);
  std::set<const GivenBatch*> taken;
  for (int64_t index = 0; index < std::min(cases_, kRounds * total * std::ssize(layers)); ++index)
    taken.insert(source.batch_of(index));
  Names notes{fmt::format("{}: {} {} of {}{}", source.operation->name,
                          cases_ == 1 ? "case 0 covers" : fmt::format("cases 0 to {} cover", cases_ - 1),
                          taken.size(), count_of(total, "batch", "batches"),
                          std::ssize(taken) == cases_ && cases_ < total ? ", drawn at random" : "")};
  for (size_t k = 0; k < layers.size(); ++k) {
    for (const auto& [reason, left_out] : source.kinds[k].batches->left_out()) {
      notes.push_back(fmt::format(
          "  NOT checked{}: {}, the first on line {}: {}", layers.size() > 1 ? " for " + layers[k] : "",
          count_of(left_out.batches, "batch", "batches"), left_out.first_line, reason));
    }
  }
  return notes;
}

Names Served::narrow(CaseSource& source) const {
  const std::string& op = source.operation->name;
  const bool has_layers = model_ && takes_model(op);
  const bool has_batches = batches_ && takes_shapes(op);
  Names notes;
  if (model_ && !has_layers) notes.push_back(op + ": --model does not apply");
  if (batches_ && !has_batches) notes.push_back(op + ": --shapes does not apply");
  if (!has_layers && !has_batches) return notes;

  std::vector<LayerPins> wanted = has_layers ? pins_of(*model_, op) : std::vector<LayerPins>(1);
  if (wanted.empty()) reject("the model has no layer that this operation serves");
  std::vector<LayerPins> kept;
  Names names;
  Names misfits;
  for (LayerPins& layer : wanted) {
    if (source.allowed.has("head_dim_v") && source.allowed.is_pinned("head_dim_v"))  // that follows from it
      std::erase_if(layer.values, [](const auto& value) { return value.first == "unequal_head_dims"; });
    try {
      source.kinds.push_back(kind_for(source, layer, notes));
      kept.push_back(layer);
      names.push_back(layer.layers);
    } catch (const BadInput& misfit) {
      misfits.push_back(has_layers ? fmt::format("for {}, {}", layer.layers, misfit.what()) : misfit.what());
    }
  }
  if (kept.empty()) reject("{}", join(misfits, "; "));
  limit_to_kinds(source, kept);
  for (const std::string& misfit : misfits) notes.push_back(fmt::format("NOT checked in {}: {}", op, misfit));
  if (cases_ < std::ssize(kept)) {
    notes.push_back(fmt::format("NOT checked in {}: the last {} of its {} kinds of layer, for lack of cases",
                                op, std::ssize(kept) - cases_, kept.size()));
  }
  if (has_batches) {
    const Names coverage = coverage_notes(source, names);
    notes.insert(notes.end(), coverage.begin(), coverage.end());
  }
  return notes;
}

}  // namespace attncheck
