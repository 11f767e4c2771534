#include "reference/mla/mla.h"

#include <cmath>

#include "reference/attention/attention.h"
#include "reference/attention/computed_head.h"

namespace attncheck::reference {
namespace {

// What a kernel holds if it computes these numbers in fp32, and then converts them to `dtype`.
Matrix rounded_to(DType dtype, Matrix numbers) {
  for (const DType step : {DType::f32, dtype}) {
    const Tensor codes = Tensor::zeros(step, {numbers.size()});
    codes.write_row(codes.data, numbers.data());
    codes.read_row(codes.data, numbers.data());
  }
  return numbers;
}

// One head of one request, whose keys and values are projections of its latents. Row i is query i.
class ProjectedHead : public ComputedHead {
 public:
  ProjectedHead(std::shared_ptr<const MlaArgs> args, const std::optional<Arithmetic>& arithmetic,
                std::shared_ptr<ComputedBlocks> blocks, const Request& of, int64_t head)
      : ComputedHead(std::move(blocks), of.keys),
        args_(std::move(args)),
        a_(args_->attention),
        arithmetic_(arithmetic),
        request_(of),
        head_(head),
        descale_(a_.k_descale ? a_.k_descale->real(0, 0) : 1) {
    request = of.index;
    rows = of.queries;
    head_dim = a_.head_dim();
    head_dim_v = args_->head_dim_v();
    scale = a_.scale;
    inexact = arithmetic.has_value();
  }

  void query(int64_t row, double* values) const override {
    a_.q.read_row(a_.q.at(request_.first_token + row, head_), values);
  }
  KeyRange range(int64_t row) const override { return request_.range(row); }
  bool is_plain() const override { return request_.is_dense(); }
  void bias(int64_t row, int64_t first, std::span<double> biases) const override {
    for (int64_t i = 0; i < std::ssize(biases); ++i)
      biases[i] = request_.visible(row, first + i) ? 0 : -kInfinity;
  }
  double sink(int64_t /*row*/) const override { return -kInfinity; }
  int64_t output_row(int64_t row) const override { return (request_.first_token + row) * a_.heads() + head_; }

 private:
  ComputedBlock compute(int64_t first, int64_t count) const override {
    const int64_t latent_dim = args_->latent_dim();
    const Tensor& projection = *args_->kv_b_proj;
    Matrix weights(args_->nope_dim() + head_dim_v, latent_dim);
    for (int64_t i = 0; i < weights.rows(); ++i)
      projection.read_row(projection.at(head_ * weights.rows() + i), weights.row(i).data());
    Matrix entries(count, a_.k.shape[3]);
    for (int64_t j = 0; j < count; ++j) {
      const Slot slot = a_.paging.locate(request_.index, first + j);
      a_.k.read_row(a_.k.at(slot.page, slot.offset), entries.row(j).data());
    }
    entries *= descale_;

    ComputedBlock block;
    const Matrix projected = project(entries.leftCols(latent_dim), weights);
    arrange(projected, entries, block.keys, block.values);
    if (inexact) {
      const Matrix drift = rounded_to(a_.q.dtype, entries) - entries;
      const Matrix moved = drift.leftCols(latent_dim).isZero(0)
                               ? Matrix::Zero(count, weights.rows())
                               : project(drift.leftCols(latent_dim), weights);
      const Matrix sizes = entries.leftCols(latent_dim).cwiseAbs() + drift.leftCols(latent_dim).cwiseAbs();
      arrange(projection_errors(weights, entries.leftCols(latent_dim), sizes, projected, moved),
              drift.cwiseAbs(), block.key_errors, block.value_errors);
      block.value_drifts = moved.rightCols(head_dim_v);
    }
    return block;
  }

  static Matrix project(const Matrix& latents, const Matrix& weights) {
    return product(latents, weights.transpose());
  }

  // A key is the first Dn projected numbers and then the entry's R; a value is the other Dv.
  void arrange(const Matrix& projected, const Matrix& entries, Matrix& keys, Matrix& values) const {
    keys.resize(projected.rows(), head_dim);
    keys.leftCols(args_->nope_dim()) = projected.leftCols(args_->nope_dim());
    keys.rightCols(args_->rope_dim()) = entries.rightCols(args_->rope_dim());
    values = projected.rightCols(head_dim_v);
  }

  // Rounding the descaled latents to q's type leaves them within `sizes`, and adds `moved` to their
  // projection. docs/internals/bounds/mla.md has the terms.
  Matrix projection_errors(const Matrix& weights, const Matrix& latents, const Matrix& sizes,
                           const Matrix& projected, const Matrix& moved) const {
    const Arithmetic& a = *arithmetic_;
    const double operands = a_.q.dtype == DType::f32 ? a.kv.relative : 0;  // TF32
    const double summing = (1 + a.gamma(static_cast<double>(weights.cols()))) * std::pow(1 + operands, 2) - 1;
    const Matrix weight_sizes = weights.cwiseAbs();
    // The operand is the latent as stored, or as descaled.
    const double unit = std::max(1.0, std::abs(descale_));
    const Matrix aligned = sizes.cwiseMax(a.least_normal * unit);
    Matrix errors = project(
        (latents.array().abs() < a.flush_below * unit).select(sizes, 0.0).matrix() + summing * aligned,
        weight_sizes.cwiseMax(a.least_normal));
    if (a.flush_below > 0)
      errors += project(sizes, (weight_sizes.array() < a.flush_below).select(weight_sizes, 0.0));
    errors += moved.cwiseAbs();

    const Format format = format_of(a_.q.dtype);
    const double relative = std::ldexp(1.0, -format.mantissa_bits - 1);
    const double absolute = std::max(std::ldexp(relative, 1 - format.bias), kTiniest) * unit;
    return errors.array() + relative * (projected.array().abs() + errors.array()) + absolute;
  }

  std::shared_ptr<const MlaArgs> args_;
  const AttentionArgs& a_;
  std::optional<Arithmetic> arithmetic_;
  Request request_;
  int64_t head_;
  double descale_;
};

// One token, whose key j is the j-th slot that it lists. Row h is head h.
class ListedHead : public ComputedHead {
 public:
  ListedHead(std::shared_ptr<const SparseMlaArgs> args, std::shared_ptr<ComputedBlocks> blocks, int64_t token)
      : ComputedHead(std::move(blocks), args->listed(token)), args_(std::move(args)), token_(token) {
    request = token;
    channels_per_error = args_->is_packed() ? PackedEntry::kBlock : 1;
    rows = args_->heads();
    head_dim = args_->q.shape[2];
    head_dim_v = args_->latent_dim;
    scale = args_->scale;
    inexact = args_->is_packed();
  }

  void query(int64_t row, double* values) const override {
    args_->q.read_row(args_->q.at(token_, row), values);
  }
  KeyRange range(int64_t /*row*/) const override { return {0, args_->listed(token_)}; }
  void bias(int64_t /*row*/, int64_t first, std::span<double> biases) const override {
    for (int64_t i = 0; i < std::ssize(biases); ++i) biases[i] = slot_of(first + i) < 0 ? -kInfinity : 0;
  }
  double sink(int64_t row) const override { return args_->sinks ? args_->sinks->real(row) : -kInfinity; }
  int64_t output_row(int64_t row) const override { return token_ * rows + row; }

 private:
  int64_t slot_of(int64_t j) const { return args_->indices.integer(token_, j); }

  ComputedBlock compute(int64_t first, int64_t count) const override {
    Matrix numbers = Matrix::Zero(count, head_dim);  // codes, where there are scales
    Matrix scales = Matrix::Zero(count, inexact ? args_->layout().blocks() : 0);
    for (int64_t j = 0; j < count; ++j) {
      const int64_t slot = slot_of(first + j);
      if (slot >= 0) read_entry(args_->entry(slot), numbers.row(j).data(), scales.row(j).data());
    }
    ComputedBlock block{times(numbers, scales)};
    block.values = block.keys.leftCols(head_dim_v);
    if (inexact) {  // a kernel may round the products to q's type, and before that the scales
      const DType dtype = args_->q.dtype;
      const Matrix once = rounded_to(dtype, block.keys);
      const Matrix twice = rounded_to(dtype, times(numbers, rounded_to(dtype, scales)));
      block.key_errors = (once - block.keys).cwiseAbs().cwiseMax((twice - block.keys).cwiseAbs());
      block.value_errors = block.key_errors.leftCols(head_dim_v);
      block.value_drifts = (twice - block.keys).leftCols(head_dim_v);
    }
    return block;
  }

  void read_entry(std::byte* entry, double* numbers, double* scales) const {
    if (!args_->is_packed()) {
      args_->kv_cache.read_row(entry, numbers);
      return;
    }
    const PackedParts parts(args_->layout(), entry);
    parts.codes.read_row(parts.codes.data, numbers);
    parts.scales.read_row(parts.scales.data, scales);
    parts.rope.read_row(parts.rope.data, numbers + head_dim_v);
  }

  static Matrix times(Matrix numbers, const Matrix& scales) {
    for (int64_t b = 0; b < scales.cols(); ++b)
      numbers.middleCols(b * PackedEntry::kBlock, PackedEntry::kBlock).array().colwise() *=
          scales.col(b).array();
    return numbers;
  }

  std::shared_ptr<const SparseMlaArgs> args_;
  int64_t token_;
};

}  // namespace

Problem mla_decode_problem(const MlaArgs& args) {
  AttentionArgs a = args.attention;
  if (args.q_rope) {
    a.q = Tensor::zeros(a.q.dtype, {a.tokens(), a.heads(), a.k.shape[3]});
    a.q.slice(2, 0, args.latent_dim()).copy_from(args.attention.q);
    a.q.slice(2, args.latent_dim(), a.head_dim()).copy_from(*args.q_rope);
  }
  return attention_problem(a);
}

Problem mla_prefill_problem(const MlaArgs& args, const std::optional<Arithmetic>& arithmetic) {
  const auto shared = std::make_shared<const MlaArgs>(args);
  const auto blocks = std::make_shared<ComputedBlocks>();
  Problem problem{args.attention.tokens(), args.attention.heads(), args.head_dim_v(), {}};
  for (const Request& request : requests_of(shared->attention)) {
    for (int64_t head = 0; request.queries > 0 && head < problem.heads; ++head)
      problem.parts.push_back(std::make_shared<ProjectedHead>(shared, arithmetic, blocks, request, head));
  }
  return problem;
}

Problem sparse_mla_problem(const SparseMlaArgs& args) {
  const auto shared = std::make_shared<const SparseMlaArgs>(args);
  const auto blocks = std::make_shared<ComputedBlocks>();
  Problem problem{args.tokens(), args.heads(), args.latent_dim, {}, "token"};
  for (int64_t token = 0; token < args.tokens(); ++token)
    problem.parts.push_back(std::make_shared<ListedHead>(shared, blocks, token));
  return problem;
}

}  // namespace attncheck::reference
