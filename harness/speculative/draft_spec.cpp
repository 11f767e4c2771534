#include "harness/speculative/draft_spec.h"

#include <algorithm>
#include <numeric>
#include <set>

#include "core/limits.h"

namespace attncheck {
namespace {

constexpr int64_t kLargeVocabulary = 30000;  // real models start here
constexpr int64_t kFewestTrials = 1024;

// Probabilities or logits in a case, unless pins or the fewest trials need more.
int64_t budget(const GeneratorSettings& settings, bool trials, bool large) {
  if (settings.size == Size::full) return int64_t{1} << (trials ? 26 : 24);
  return int64_t{1} << (trials ? 21 : large ? 19 : 16);
}

// Every fourth batch of trials is long and narrow, so that any few cases in a row see a small bias.
bool is_long(const GeneratorSettings& settings) { return settings.index % 4 == 0; }

int64_t propose_vocab(Draw& d, const GeneratorSettings& settings, bool trials, bool large) {
  if (large) return trials ? 32000 : d.one_of({32000, 50257, 128256, 151936, 201088, 262143, 262144});
  if (trials && is_long(settings)) return d.between(3, 4);
  if (d.chance(trials ? 0.6 : 0.25)) return d.between(trials ? 2 : 1, 16);
  const int64_t octaves = trials && settings.size == Size::quick ? 10 : 13;
  if (d.chance(0.5)) return d.log_between(17, int64_t{1} << octaves);
  return (int64_t{1} << d.between(4, octaves)) + d.between(-1, 1);
}

// A shuffle of `count` numbers from `first` on.
std::vector<int64_t> shuffled(int64_t first, int64_t count, Noise noise) {
  std::vector<int64_t> order(count);
  std::iota(order.begin(), order.end(), first);
  for (int64_t i = 1; i < count; ++i) std::swap(order[i], order[noise[i].below(i + 1)]);
  return order;
}

using Children = std::vector<std::vector<int64_t>>;

// Nodes are numbered so that every link ascends. Parents are mostly shallow enough to be reached.
Children grow_tree(const TreeSpec& spec, int64_t linked, int64_t vocab, Noise noise) {
  Children children(linked);
  std::vector<int64_t> depths(linked);
  for (int64_t node = 1; node < linked; ++node) {
    const Noise mine = noise[node];
    int64_t parent = node - 1;
    if (spec.branching && node == 2) parent = 0;
    if (spec.branching && node > 2 && (depths[parent] >= spec.steps || mine("branch").chance(0.6))) {
      parent = std::min(mine("a").below(node), mine("b").below(node));
    }
    if (!spec.duplicate_siblings && std::ssize(children[parent]) == vocab) parent = node - 1;
    children[parent].push_back(node);
    depths[node] = depths[parent] + 1;
  }
  return children;
}

bool links_descend(const Children& children, const std::vector<int64_t>& labels) {
  for (size_t node = 0; node < children.size(); ++node) {
    int64_t from = labels[node];
    for (const int64_t child : children[node]) {
      if (labels[child] < std::exchange(from, labels[child])) return true;
    }
  }
  return false;
}

void build_request(const TreeSpec& spec, const DraftTree& tree, int64_t b, int64_t vocab, Noise noise) {
  const int64_t padded = spec.padding ? 1 + noise("padded").below(std::max<int64_t>(spec.nodes - 3, 1)) : 0;
  const Children children = grow_tree(spec, std::max<int64_t>(spec.nodes - padded, 1), vocab, noise("shape"));
  std::vector<int64_t> labels = shuffled(1, spec.nodes - 1, noise("labels"));
  if (!spec.unordered_links) std::sort(labels.begin(), labels.end());
  labels.insert(labels.begin(), 0);
  if (spec.unordered_links && !links_descend(children, labels)) std::sort(labels.rbegin(), labels.rend() - 1);

  const auto put = [&](const Tensor& table, int64_t node, int64_t value) {
    table.write(table.at(b, labels[node]), static_cast<double>(value));
  };
  put(tree.candidates, 0, edge_token(noise("root"), vocab));
  for (int64_t node = 0; node < std::ssize(children); ++node) {
    std::set<int64_t> taken;
    for (size_t i = 0; i < children[node].size(); ++i) {
      const int64_t child = children[node][i];
      const Noise mine = noise("token")[child];
      int64_t token = edge_token(mine, vocab);
      while (!spec.duplicate_siblings && taken.contains(token)) token = (token + 1) % vocab;
      if (spec.duplicate_siblings && i > 0 && (child == 2 || mine("again").chance(0.3)))
        token = *taken.begin();
      taken.insert(token);
      put(tree.candidates, child, token);
      put(i == 0 ? tree.next_token : tree.next_sibling, i == 0 ? node : children[node][i - 1], labels[child]);
    }
  }
}

}  // namespace

int64_t edge_token(Noise noise, int64_t vocab) {
  const int64_t anywhere = noise("anywhere").below(vocab);
  const int64_t unit = int64_t{32} << noise("unit").below(8);
  switch (noise("kind").below(8)) {
    case 0: return 0;
    case 1: return vocab - 1;
    case 2: return anywhere / unit * unit;
    case 3: return std::min(anywhere | (unit - 1), vocab - 1);
    default: return anywhere;
  }
}

Knobs acceptance_knobs(const std::vector<Knobs>& more, const Names& calls) {
  Knobs knobs{Knob::integer("batch", 0, limits::kRequests), Knob::integer("vocab", 1, limits::kVocabulary),
              Knob::flag("large_vocab"), Knob::choice("index_dtype", names_of(kIndexTypes))};
  for (const Knobs& part : more) knobs.insert(knobs.end(), part.begin(), part.end());
  return with_placement_knobs(knobs, calls);
}

Traits acceptance_traits(const Tensor& rows, const std::vector<Traits>& more) {
  Traits traits{
      {"batch", rows.shape[0]}, {"vocab", rows.shape[2]}, {"large_vocab", rows.shape[2] >= kLargeVocabulary}};
  for (const Traits& part : more) traits.insert(traits.end(), part.begin(), part.end());
  return traits;
}

std::string acceptance_summary(const Tensor& rows, const std::string& size, const Traits& traits) {
  Names parts{fmt::format("{} of {}", count_of(rows.shape[0], "request"), size),
              fmt::format("vocabulary {}", rows.shape[2]), name_of(rows.dtype)};
  for (const auto& [name, value] : traits) {
    if (value == Value(true) && name != "large_vocab") parts.push_back(name);
    if (std::holds_alternative<double>(value) && value != Value(1.0))
      parts.push_back(fmt::format("{} {:g}", name, std::get<double>(value)));
  }
  return join(parts, "; ");
}

Traits index_traits(const std::vector<std::optional<Tensor>>& indices) {
  Traits traits;
  for (const std::optional<Tensor>& tensor : indices) {
    if (tensor) traits.emplace_back("index_dtype", name_of(tensor->dtype));
  }
  return traits;
}

int64_t RowsSpec::draw_rows(Draw& d, const GeneratorSettings& settings) {
  seed = d.bits();
  trials = settings.contract.conventions.coins == "own";
  const bool full = settings.size == Size::full;
  const int64_t period = trials ? 20 : full ? 2 : 25;
  const bool wanted = d.flag("large_vocab", settings.index % period == 1 && (full || !trials) ? 1 : 0);
  vocab = d.integer("vocab", [&] { return propose_vocab(d, settings, trials, wanted); });
  const bool large = vocab >= kLargeVocabulary;
  d.require("large_vocab", large);
  index_dtype = dtype_named(d.choice("index_dtype", {{"i32", 2}, {"i64", 1}}));
  placement = PlacementSpec::draw(d, settings);
  const int64_t affordable = budget(settings, trials, large) / vocab / (trials ? kFewestTrials : 1);
  const int64_t most = trials ? (is_long(settings) ? 3 : 8) : full ? 256 : 70;
  return std::clamp<int64_t>(affordable, trials ? 2 : 3, most);
}

void RowsSpec::draw_batch(Draw& d, const GeneratorSettings& settings, int64_t rows, int64_t most) {
  const bool full = settings.size == Size::full;
  const int64_t affordable = budget(settings, trials, vocab >= kLargeVocabulary) / vocab / rows;
  batch = d.integer("batch", [&]() -> int64_t {
    if (trials) {
      const int64_t enough = (is_long(settings) ? 65536
                              : vocab <= 16     ? 8192
                                                : kFewestTrials) *
                             (full ? 8 : 1);
      return std::clamp(affordable, vocab > 2 * kLargeVocabulary ? 1 : kFewestTrials, enough);
    }
    if (settings.index % 100 == 50) return 0;
    const int64_t usual = full ? 256 : vocab <= 16 ? 140 : 9;
    return d.log_between(1, std::clamp<int64_t>(affordable, 1, std::min(most, usual)));
  });
  constexpr double kMostNumbers = 0x1p30;
  if (static_cast<double>(batch * rows) * static_cast<double>(vocab) > kMostNumbers ||
      batch * rows > limits::kTokens / 2) {
    d.rule_out("batch");
  }
}

Tensor RowsSpec::unused(const std::string& name, DType dtype, const Shape& shape,
                        const Contract& contract) const {
  const Poison poison = placement.poison_for(name, contract);
  return Tensor::full(dtype, shape,
                      poison == Poison::stale && is_real(dtype) ? 0.5 : poison_value(dtype, poison));
}

Knobs TreeSpec::knobs() {
  return {Knob::integer("nodes", 1, limits::kDraftNodes),
          Knob::integer("steps", 0, limits::kDraftNodes),
          Knob::flag("branching"),
          Knob::flag("duplicate_siblings"),
          Knob::flag("unordered_links"),
          Knob::flag("shuffled_index"),
          Knob::flag("padding")};
}

Traits TreeSpec::traits_of(const DraftTree& tree, int64_t requests) {
  TreeSpec seen;
  for (int64_t b = 0; b < requests; ++b) {
    const std::vector<int64_t> linked = tree.linked(b);
    seen.padding |= std::ssize(linked) < tree.nodes();
    for (const int64_t node : linked) {
      const std::vector<int64_t> tokens = drafted_tokens(tree, b, node);
      seen.branching |= tokens.size() > 1;
      seen.duplicate_siblings |= std::set(tokens.begin(), tokens.end()).size() < tokens.size();
      for (const int64_t next : {tree.next_token.integer(b, node), tree.next_sibling.integer(b, node)})
        seen.unordered_links |= next >= 0 && next < node;
    }
  }
  const Tensor indices = tree.retrieve_index.reshaped({tree.batch() * tree.nodes()});
  for (int64_t i = 0; i < indices.shape[0]; ++i) seen.shuffled_index |= indices.integer(i) != i;
  Traits traits = index_traits({tree.candidates, tree.retrieve_index, tree.next_token, tree.next_sibling});
  traits.insert(traits.end(), {{"nodes", tree.nodes()},
                               {"steps", tree.steps},
                               {"branching", seen.branching},
                               {"duplicate_siblings", seen.duplicate_siblings},
                               {"unordered_links", seen.unordered_links},
                               {"shuffled_index", seen.shuffled_index},
                               {"padding", seen.padding}});
  return traits;
}

std::string TreeSpec::describe(const DraftTree& tree) {
  return fmt::format("{}, {}", count_of(tree.nodes(), "node"), count_of(tree.steps, "step"));
}

TreeSpec TreeSpec::draw(Draw& d, int64_t most_nodes, int64_t vocab) {
  TreeSpec s;
  s.nodes = d.integer("nodes", [&] { return d.chance(0.03) ? 1 : d.log_between(2, most_nodes); });
  s.steps = d.integer("steps", [&] { return d.log_between(1, std::min<int64_t>(s.nodes + 1, 10)); });
  const auto feature = [&](const char* name, bool possible, double probability) {
    const bool on = d.flag(name, possible ? probability : 0);
    if (on && !possible) d.rule_out(name);
    return on;
  };
  s.padding = feature("padding", s.nodes > 1, s.nodes > 3 ? 0.15 : 0);
  const bool roomy = s.nodes - (s.padding ? 1 : 0) >= 3;
  s.duplicate_siblings = feature("duplicate_siblings", roomy, 0.2);
  s.branching = feature("branching", roomy && (vocab > 1 || s.duplicate_siblings), 0.85);
  if (s.duplicate_siblings && !s.branching) d.rule_out("duplicate_siblings");
  s.unordered_links = feature("unordered_links", roomy, 0.4);
  s.shuffled_index = feature("shuffled_index", s.nodes > 1, 0.3);
  return s;
}

std::vector<TreeSpec> TreeSpec::shrinks() const {
  Shrinks<TreeSpec> shrinks(*this);
  shrinks.lower(&TreeSpec::nodes, 1);
  shrinks.lower(&TreeSpec::steps, 1);
  for (const auto flag : {&TreeSpec::padding, &TreeSpec::shuffled_index, &TreeSpec::unordered_links,
                          &TreeSpec::duplicate_siblings, &TreeSpec::branching}) {
    shrinks.set(flag, false);
  }
  return shrinks.take();
}

// Shuffled within each request or, half the time, across the batch.
Tensor TreeSpec::retrieve_index(const RowsSpec& rows) const {
  const Noise noise = Noise(rows.seed)("retrieve_index");
  const int64_t count = rows.batch * nodes;
  const int64_t span = noise.chance(0.5) ? nodes : count;
  std::vector<int64_t> indices;
  for (int64_t first = 0; first < count; first += span) {
    std::vector<int64_t> part = shuffled(first, span, noise[first]);
    if (!shuffled_index) std::sort(part.begin(), part.end());
    if (shuffled_index && std::is_sorted(part.begin(), part.end())) std::reverse(part.begin(), part.end());
    indices.insert(indices.end(), part.begin(), part.end());
  }
  return Tensor::of(rows.index_dtype, indices).reshaped({rows.batch, nodes});
}

DraftTree TreeSpec::build(Case& c, const RowsSpec& rows, const Contract& contract) const {
  const Shape shape{rows.batch, nodes};
  DraftTree tree{c.inputs["candidates"] = rows.unused("candidates", rows.index_dtype, shape, contract),
                 c.inputs["retrieve_index"] = retrieve_index(rows),
                 c.inputs["next_token"] = Tensor::full(rows.index_dtype, shape, -1),
                 c.inputs["next_sibling"] = Tensor::full(rows.index_dtype, shape, -1), steps};
  c.params["steps"] = steps;
  for (int64_t b = 0; b < rows.batch; ++b)
    build_request(*this, tree, b, rows.vocab, rows.request_noise(b)("tree"));
  return tree;
}

std::vector<int64_t> drafted_tokens(const DraftTree& tree, int64_t request, int64_t node) {
  std::vector<int64_t> tokens = tree.children(request, node);
  for (int64_t& entry : tokens) entry = tree.candidates.integer(request, entry);
  return tokens;
}

}  // namespace attncheck
