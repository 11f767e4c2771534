#include "harness/ops/speculative/tree_spec.h"

#include <algorithm>
#include <set>

#include "core/error.h"
#include "harness/generate/batch_spec.h"
#include "harness/generate/shuffle.h"

namespace attncheck {
namespace {

using Children = std::vector<std::vector<int64_t>>;

// Nodes are numbered so that every link ascends. Parents are mostly shallow enough to be reached.
Children grow_tree(const TreeSpec& spec, int64_t linked, int64_t vocab, KeyedRandom random) {
  Children children(linked);
  std::vector<int64_t> depths(linked);
  for (int64_t node = 1; node < linked; ++node) {
    const KeyedRandom mine = random[node];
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

void build_request(const TreeSpec& spec, const DraftTree& tree, int64_t b, int64_t vocab,
                   KeyedRandom random) {
  const int64_t padded = spec.padding ? 1 + random("padded").below(std::max<int64_t>(spec.nodes - 3, 1)) : 0;
  const Children children =
      grow_tree(spec, std::max<int64_t>(spec.nodes - padded, 1), vocab, random("shape"));
  std::vector<int64_t> labels = random_order(spec.nodes - 1, random("labels"));
  for (int64_t& label : labels) ++label;
  if (!spec.unordered_links) std::sort(labels.begin(), labels.end());
  labels.insert(labels.begin(), 0);
  if (spec.unordered_links && !links_descend(children, labels)) std::sort(labels.rbegin(), labels.rend() - 1);

  const auto put = [&](const Tensor& table, int64_t node, int64_t value) {
    table.write(table.at(b, labels[node]), static_cast<double>(value));
  };
  put(tree.candidates, 0, edge_token(random("root"), vocab));
  for (int64_t node = 0; node < std::ssize(children); ++node) {
    std::set<int64_t> taken;
    for (size_t i = 0; i < children[node].size(); ++i) {
      const int64_t child = children[node][i];
      const KeyedRandom mine = random("token")[child];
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

// Which of a spec's features the trees have.
TreeSpec shape_of(const TreeArgs& args) {
  const auto& [tree, requests] = args;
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
  return seen;
}

bool is_shuffled(const TreeArgs& args) {
  const Tensor indices = args.tree.retrieve_index.reshaped({args.tree.batch() * args.tree.nodes()});
  for (int64_t i = 0; i < indices.shape[0]; ++i) {
    if (indices.integer(i) != i) return true;
  }
  return false;
}

}  // namespace

SettingRows<TreeSpec, TreeArgs> TreeSpec::settings() {
  using S = TreeSpec;
  using A = TreeArgs;
  SettingRows<S, A> rows;
  const auto add_feature = [&](const char* name, bool S::* feature) {
    rows.add(Setting::flag(name))
        .member(feature)
        .read([feature](const A& a) { return shape_of(a).*feature; })
        .shown();
  };
  rows.add(Setting::integer("nodes", 1, limits::kTreeNodes))
      .classes(size_classes::kNodes)
      .read([](const A& a) { return a.tree.nodes(); });
  rows.add(Setting::integer("steps", 0, limits::kTreeSteps))
      .classes(size_classes::kSteps)
      .read([](const A& a) { return a.tree.steps; });
  add_feature("padding", &S::padding);
  rows.add(Setting::flag("shuffled_index")).member(&S::shuffled_index).read(is_shuffled).shown();
  add_feature("unordered_links", &S::unordered_links);
  add_feature("duplicate_siblings", &S::duplicate_siblings);
  add_feature("branching", &S::branching);
  return rows;
}

std::string TreeSpec::describe(const DraftTree& tree) {
  return fmt::format("{}, {}", count_of(tree.nodes(), "node"), count_of(tree.steps, "step"));
}

TreeSpec TreeSpec::draw(Draw& d, int64_t most_nodes, int64_t vocab) {
  TreeSpec s;
  s.nodes = d.integer("nodes", [&] { return d.chance(0.03) ? 1 : d.log_between(2, most_nodes); });
  s.steps = d.integer("steps", [&] { return d.log_between(1, std::min<int64_t>(s.nodes + 1, 10)); });
  s.padding = d.flag_if(s.nodes > 1, "padding", s.nodes > 3 ? 0.15 : 0);
  const bool roomy = s.nodes - (s.padding ? 1 : 0) >= 3;
  s.duplicate_siblings = d.flag_if(roomy, "duplicate_siblings", 0.2);
  s.branching = d.flag_if(roomy && (vocab > 1 || s.duplicate_siblings), "branching", 0.85);
  if (s.duplicate_siblings && !s.branching) d.rule_out("duplicate_siblings");
  s.unordered_links = d.flag_if(roomy, "unordered_links", 0.4);
  s.shuffled_index = d.flag_if(s.nodes > 1, "shuffled_index", 0.3);
  return s;
}

std::vector<TreeSpec> TreeSpec::shrinks() const {
  Shrinks<TreeSpec> shrinks(*this);
  shrinks.lower(&TreeSpec::nodes, 1);
  shrinks.lower(&TreeSpec::steps, 1);
  settings_of<TreeSpec>().shrink(shrinks);
  return shrinks.take();
}

// Shuffled within each request or, half the time, across the batch.
Tensor TreeSpec::retrieve_index(const RowsSpec& rows) const {
  const KeyedRandom random = KeyedRandom(rows.seed)("retrieve_index");
  const int64_t count = rows.batch * nodes;
  const int64_t span = random.chance(0.5) ? nodes : count;
  std::vector<int64_t> indices;
  for (int64_t first = 0; first < count; first += span) {
    std::vector<int64_t> part = random_order(span, random[first]);
    if (!shuffled_index) std::sort(part.begin(), part.end());
    if (shuffled_index && std::is_sorted(part.begin(), part.end())) std::reverse(part.begin(), part.end());
    for (const int64_t index : part) indices.push_back(first + index);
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
    build_request(*this, tree, b, rows.vocab, rows.request_random(b)("tree"));
  return tree;
}

std::vector<int64_t> drafted_tokens(const DraftTree& tree, int64_t request, int64_t node) {
  std::vector<int64_t> tokens = tree.children(request, node);
  for (int64_t& entry : tokens) entry = tree.candidates.integer(request, entry);
  return tokens;
}

}  // namespace attncheck
