#include "harness/ops/registry.h"

namespace attncheck {

// One line for each operation, in the order of reports. Its own file defines the struct.
// clang-format off
constexpr Operation (*kDefinitions[])() = {
    define_operation<struct AttentionOp>,
    define_operation<struct MergeStatesOp>,
    define_operation<struct CascadeAttentionOp>,
    define_operation<struct DcpAttentionOp>,
    define_operation<struct SplitPlanOp>,
    define_operation<struct MlaDecodeOp>,
    define_operation<struct MlaPrefillOp>,
    define_operation<struct SparseMlaOp>,
    define_operation<struct WriteKvCacheOp>,
    define_operation<struct WriteMlaCacheOp>,
    define_operation<struct CompressKvOp>,
    define_operation<struct KvIndicesOp>,
    define_operation<struct DraftKvIndicesOp>,
    define_operation<struct PadSequencesOp>,
    define_operation<struct HadamardOp>,
    define_operation<struct QuantizeOp>,
    define_operation<struct IndexProjectOp>,
    define_operation<struct WriteIndexCacheOp>,
    define_operation<struct IndexLogitsOp>,
    define_operation<struct TopkOp>,
    define_operation<struct IndexerOp>,
    define_operation<struct BlockScoresOp>,
    define_operation<struct BuildTreeOp>,
    define_operation<struct TargetProbsOp>,
    define_operation<struct VerifyGreedyOp>,
    define_operation<struct VerifySamplingOp>,
    define_operation<struct VerifyChainOp>,
    define_operation<struct CommitOp>,
    define_operation<struct MoveKvOp>,
};
// clang-format on

const std::vector<Operation>& operations() {
  static const std::vector<Operation> table = [] {
    std::vector<Operation> all;
    for (const auto define : kDefinitions) all.push_back(define());
    for (Operation& operation : all) {
      operation.schema.operation = operation.name;
      for (const Operation& each : all) operation.schema.operations.push_back(each.name);
    }
    return all;
  }();
  return table;
}

const Operation& operation_named(std::string_view name) {
  Names names;
  for (const Operation& operation : operations()) names.push_back(operation.name);
  return operations()[enum_named<size_t>("operation", name, names)];
}

}  // namespace attncheck
