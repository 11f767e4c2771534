#include "reference/mla/mla.h"

#include <cmath>
#include <ranges>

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
template <class Base>
class ListedRows : public Base {
 public:
  template <class... ForBase>
  ListedRows(std::shared_ptr<const SparseMlaArgs> args, int64_t token, ForBase... for_base)
      : Base(std::move(for_base)...), args_(std::move(args)), token_(token) {
    this->request = token;
    this->rows = args_->heads();
    this->head_dim = args_->q.shape[2];
    this->head_dim_v = args_->latent_dim;
    this->key_scale = this->value_scale = args_->kv_descale ? args_->kv_descale->real(0, 0) : 1;
    this->scale = args_->scale * (args_->q_descale ? args_->q_descale->real(0, 0) : 1) * this->key_scale;
  }

  void query(int64_t row, double* values) const override {
    args_->q.read_row(args_->q.at(token_, row), values);
  }
  KeyRange range(int64_t /*row*/) const override { return {0, args_->keys(token_)}; }
  bool is_plain() const override { return skips_none_; }
  void bias(int64_t /*row*/, int64_t first, std::span<double> biases) const override {
    for (int64_t i = 0; i < std::ssize(biases); ++i)
      biases[i] = !skips_none_ && listed(first + i).slot < 0 ? -kInfinity : 0;
  }
  double sink(int64_t row) const override { return args_->sinks ? args_->sinks->real(row) : -kInfinity; }
  int64_t output_row(int64_t row) const override { return token_ * this->rows + row; }

 protected:
  SparseMlaArgs::Key listed(int64_t j) const { return args_->key(token_, j); }

  std::shared_ptr<const SparseMlaArgs> args_;

 private:
  int64_t token_;
  bool skips_none_ = std::ranges::all_of(std::views::iota(int64_t{0}, args_->keys(token_)),
                                         [this](int64_t j) { return listed(j).slot >= 0; });
};

// The entries' exact numbers.
class ListedHead : public ListedRows<Head> {
 public:
  using ListedRows::ListedRows;

  void key(int64_t j, double* numbers) const override {
    if (const auto [list, slot] = listed(j); slot >= 0) {
      list->read_entry(slot, numbers);
    } else {
      std::fill_n(numbers, head_dim, 0.0);
    }
  }
  void value(int64_t j, double* numbers) const override { values({j, j + 1}, numbers); }
  void values(KeyRange run, double* numbers) const override {
    if (head_dim_v == head_dim) {
      keys(run, numbers);
      return;
    }
    Eigen::ArrayXd entry(head_dim);
    for (int64_t j = run.begin; j < run.end; ++j) {
      key(j, entry.data());
      numbers = std::copy_n(entry.data(), head_dim_v, numbers);
    }
  }
  double bias_magnitude(int64_t /*row*/, int64_t /*j*/) const override { return 0; }
};

// Packed entries, whose products a kernel may round to q's type, and before that their scales.
class DequantizedHead : public ListedRows<ComputedHead> {
 public:
  DequantizedHead(const std::shared_ptr<const SparseMlaArgs>& args, int64_t token,
                  std::shared_ptr<ComputedBlocks> blocks)
      : ListedRows(args, token, std::move(blocks), args->keys(token)) {
    inexact = true;
    for (const ListedCache* list : args->lists())
      channels_per_error = std::max(channels_per_error, list->layout().block());
  }

 private:
  ComputedBlock compute(int64_t first, int64_t count) const override {
    const DType dtype = args_->q.dtype;
    ComputedBlock block{Matrix::Zero(count, head_dim)};
    Matrix twice = block.keys;
    for (int64_t j = 0; j < count; ++j) {
      const auto [list, slot] = listed(first + j);
      if (slot < 0) continue;
      const PackedParts parts = list->parts(slot);
      parts.decode(block.keys.row(j).data());
      parts.read_unscaled(twice.row(j).data());
      Matrix scales(1, parts.layout.blocks());
      for (int64_t b = 0; b < scales.size(); ++b) scales(b) = parts.scale(b);
      scales = rounded_to(dtype, scales);
      const int64_t width = parts.layout.block();
      for (int64_t b = 0; b < scales.size(); ++b) twice.row(j).segment(b * width, width) *= scales(b);
    }
    const Matrix drifts = rounded_to(dtype, std::move(twice)) - block.keys;
    block.values = block.keys.leftCols(head_dim_v);
    block.key_errors = (rounded_to(dtype, block.keys) - block.keys).cwiseAbs().cwiseMax(drifts.cwiseAbs());
    block.value_errors = block.key_errors.leftCols(head_dim_v);
    block.value_drifts = drifts.leftCols(head_dim_v);
    return block;
  }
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

Problem sparse_mla_problem(const SparseMlaArgs& args, bool with_errors) {
  const auto shared = std::make_shared<const SparseMlaArgs>(args);
  const auto blocks = std::make_shared<ComputedBlocks>();
  Problem problem{args.tokens(), args.heads(), args.latent_dim, {}, "token"};
  for (int64_t token = 0; token < args.tokens(); ++token) {
    if (with_errors && args.is_packed()) {
      problem.parts.push_back(std::make_shared<DequantizedHead>(shared, token, blocks));
    } else {
      problem.parts.push_back(std::make_shared<ListedHead>(shared, token));
    }
  }
  return problem;
}

}  // namespace attncheck::reference
