#include "harness/ops/indexer/indexer.h"

#include "core/error.h"
#include "core/limits.h"
#include "harness/ops/indexer/index_batch.h"
#include "harness/ops/indexer/index_logits.h"
#include "harness/ops/indexer/indexer_spec.h"
#include "harness/ops/indexer/indexer_verdict.h"
#include "harness/ops/indexer/projection_spec.h"
#include "reference/indexer/indexer.h"

namespace attncheck {
namespace {

IndexerArgs indexer_args(const Case& c) { return IndexerArgs::read(c.inputs, c.params); }

CaseInfo validate_indexer(const Case& c, const Contract& contract) {
  const IndexerArgs a = indexer_args(c);
  a.check_values();
  CaseInfo info{a.params,
                a.outputs(),
                ProjectionSpec::setting_values_of(a.project),
                {"hidden", "q_latent", "wq", "wk", "w_gate", "q_codes"}};
  describe_requests(info, a.requests, a.tokens(), a.cache, contract);
  if (!a.is_quantized() && !contains(info.row_tensors, "cache")) info.row_tensors.emplace_back("cache");
  info.slots = {"slot_mapping"};
  info.page_size = a.page_size();

  bool long_positions = false;
  for (int64_t t = 0; t < a.tokens(); ++t)
    long_positions = long_positions || a.project.positions.integer(t) > kLongPosition;
  const std::string& form = kIndexerFormNames[static_cast<size_t>(a.form)];
  SettingValues& setting_values = info.setting_values;
  setting_values.insert(setting_values.end(), {{"form", form},
                                               {"k", a.k},
                                               {"chunk_rows", a.chunk_rows},
                                               {"keys_only", a.is_keys_only()},
                                               {"long_positions", long_positions},
                                               {"index_dtype", name_of(a.project.positions.dtype)},
                                               {"index_dtype", name_of(a.mapping.slots.dtype)}});
  Names parts{info.summary, fmt::format("k {}", a.k), form};
  if (has_ranks(a.form)) {
    setting_values.emplace_back("ranks", a.ranks);
    parts.back() += " on " + count_of(a.ranks, "rank");
  }
  if (a.chunk_rows > 0) parts.push_back("chunks of " + count_of(a.chunk_rows, "row"));
  if (a.is_quantized()) {
    setting_values.insert(setting_values.end(),
                          {{"format", name_of(a.scaling.format)}, {"pow2_scale", a.scaling.pow2}});
    parts.push_back(name_of(a.scaling.format) + (a.scaling.pow2 ? " with pow2_scale" : ""));
  }
  parts.push_back(ProjectionSpec::summary_of(a.project));
  info.summary = join(parts, "; ");
  return info;
}

// The intermediates are specified only in rows that are scored.
Tensors defined_indexer(const Case& c, const Contract& /*contract*/, const Tensors& actual) {
  const IndexerArgs a = indexer_args(c);
  const std::vector<KeyWindow> windows = a.windows();
  const int64_t real_rows = a.requests.cu_seqlens_q.integer(a.requests.paging.batch);
  Tensors kept{{"cache", actual.at("cache")}, {"indices", actual.at("indices").slice(0, 0, real_rows)}};
  for (const std::string& name : IndexerArgs::kIntermediates) {
    if (a.is_keys_only() || !actual.contains(name)) continue;
    const Tensor& copy = kept[name] =
        name == "logits" ? inside_windows(actual.at(name), windows) : actual.at(name).clone();
    for (int64_t t = 0; t < a.tokens(); ++t) {
      if (windows[t].end == 0) copy.select(0, t).fill(0);
    }
  }
  return kept;
}

}  // namespace

Operation indexer_operation() {
  Settings settings = ProjectionSpec::settings();
  settings.insert(settings.end(),
                  {Setting::choice("form", kIndexerFormNames), Setting::integer("k", 1, limits::kRequests),
                   Setting::choice("format", {"e4m3fn", "e4m3fnuz"}), Setting::flag("pow2_scale"),
                   Setting::integer("chunk_rows", 0, limits::kTokens, int64_t{0}),
                   Setting::integer("ranks", 1, IndexerArgs::kMostRanks), Setting::flag("keys_only"),
                   Setting::flag("long_positions"), Setting::choice("cached_keys", kCachedKeysNames)});
  Names fields = kLogitsFields;
  fields.emplace_back("weights");
  return {.name = "indexer",
          .schema = {.settings = with_batch_settings(settings, {"once", "twice"}),
                     .inputs = {"hidden", "q_latent", "cache", "block_table"},
                     .optional_outputs = IndexerArgs::kIntermediates,
                     .fields = fields},
          .outputs = [](const Case& c, const Contract& /*contract*/) { return indexer_args(c).outputs(); },
          .validate = validate_indexer,
          .reference = [](const Case& c) { return reference::indexer(indexer_args(c)); },
          .judge = [](const Case& c, const Contract& contract,
                      const Tensors& actual) { return judge_indexer(indexer_args(c), contract, actual); },
          .generator = draw_indexer,
          .defined_outputs = defined_indexer};
}

}  // namespace attncheck
