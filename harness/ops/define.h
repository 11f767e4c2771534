// The one way to define an operation: a struct, and `template Operation define_operation<TheStruct>();`.
// cache/pad_sequences.cpp is a short example. The struct has
//
//   kName                               as in case files and on the command line
//   Args                                from core/: read(inputs, params), check_values() and outputs()
//   Spec                                a case before it has tensors: settings(), draw(draw, context),
//                                       shrinks(), build(contract), and its `placement`
//   schema()                            the inputs, optional outputs and fields that a contract can name
//   describe(args, contract)            a CaseInfo, but for the outputs and the settings' values
//   solve(args)                         the reference's outputs
//
// and may have
//
//   judge(args, contract, actual)       without it, the outputs must equal the reference's bit for bit
//   defined_outputs(args, contract, actual)
//   unsupported(args, contract)
//   unmet_precondition(args, contract)
//   excess_poison(args, contract)
//   to_kernel(call, placement, contract)
//   warm_up_case(c, args)               with it, the setting `calls` has the value after_other
//   single_request(c, args, pick)       with it, `calls` has the value alone
//   chunks(c, args, seed)               with it, `calls` has the value chunked
//   NonFinite                           see non_finite.h; with it, there is the setting `non_finite`
//   amend(info)                         adds to the CaseInfo what follows from the settings' values
//   hypotheses(tester)
//   probes(tester)
//   kHasOnlySmallTensors                far offsets then go only to contracts that ask for them
//
// Operation, in types/operation.h, says what each hook is for.
#pragma once

#include <functional>
#include <memory>

#include "core/error.h"
#include "harness/generate/placement_spec.h"
#include "harness/generate/setting_rows.h"
#include "harness/judge/element_verdict.h"
#include "harness/ops/non_finite.h"
#include "harness/ops/registry.h"

namespace attncheck {

// Gives Op's typed functions the signatures that Operation holds.
template <class Op>
class Definition {
 public:
  static Operation operation() {
    Operation op{
        .name = Op::kName,
        .schema = Op::schema(),
        .outputs = [](const Case& c,
                      const Contract& contract) { return in_convention(read(c).outputs(), contract); },
        .validate = validate,
        .reference = solve,
        .judge = judge,
        .generator = generate};
    add_hooks(op);
    op.schema.settings = rows().settings();
    if constexpr (kMayBeNonFinite) op.schema.settings.push_back(Setting::flag("non_finite"));
    add_placement_settings(op, requires { Op::kHasOnlySmallTensors; });
    return op;
  }

 private:
  using Args = Op::Args;
  using Spec = Op::Spec;

  static constexpr bool kMayBeNonFinite = requires { typename Op::NonFinite; };

  static const auto& rows() { return settings_of<Spec>(); }
  static Args read(const Case& c) { return Args::read(c.inputs, c.params); }

  static CaseInfo describe(const Args& args, const Contract& contract) {
    CaseInfo info = Op::describe(args, contract);
    if constexpr (requires { args.params; }) info.params = args.params;
    rows().table().drop_unasked_params(contract.supports, info.params);
    info.outputs = in_convention(args.outputs(), contract);
    return info;
  }

  static std::optional<Case> with_finite_values(const Case& c) {
    const std::vector<int64_t> spoiled = Op::NonFinite::rows(read(c));
    if (spoiled.empty()) return std::nullopt;
    Case finite = c;
    finite.inputs = cloned(c.inputs);
    const Args args = read(finite);
    for (const int64_t row : spoiled) Op::NonFinite::make_finite(args, row);
    return finite;
  }

  // Where the values are not finite, this is one of many right answers.
  static Tensors solve(const Case& c) {
    if constexpr (kMayBeNonFinite) {
      if (const std::optional<Case> finite = with_finite_values(c)) return Op::solve(read(*finite));
    }
    return Op::solve(read(c));
  }

  static CaseInfo validate(const Case& c, const Contract& contract) {
    if constexpr (kMayBeNonFinite) {
      const std::optional<Case> finite =
          may_be_non_finite(c, contract) ? with_finite_values(c) : std::nullopt;
      CaseInfo info = validate_finite(finite ? *finite : c, contract);
      info.non_finite = finite.has_value();
      info.setting_values.emplace_back("non_finite", info.non_finite);
      if (finite) info.summary += "; non_finite";
      return info;
    }
    return validate_finite(c, contract);
  }

  static CaseInfo validate_finite(const Case& c, const Contract& contract) {
    const Args args = read(c);
    args.check_values();
    CaseInfo info = describe(args, contract);
    info.setting_values = rows().values_in_case(args, c.inputs);
    info.summary += rows().table().summary(info.setting_values);
    if constexpr (requires { &Op::amend; }) Op::amend(info);
    return info;
  }

  static Verdict judge(const Case& c, const Contract& contract, const Tensors& actual) {
    if constexpr (kMayBeNonFinite) {
      if (std::optional<Case> finite = contract.indices_in_range ? with_finite_values(c) : std::nullopt)
        return judge_non_finite(read(c), *finite, contract, actual);
    }
    return judge_finite(c, contract, actual);
  }

  // The spoiled rows are judged on their range, and the others in full.
  static Verdict judge_non_finite(const Args& args, Case& finite, const Contract& contract,
                                  const Tensors& actual) {
    const std::vector<int64_t> spoiled = Op::NonFinite::rows(args);
    for (const int64_t row : spoiled) {
      if (Verdict range = Op::NonFinite::judge_range(args, row, actual); range.failed()) return range;
    }
    const Tensors others = cloned(actual);
    return Op::NonFinite::excuse(args, spoiled, finite, others) ? judge_finite(finite, contract, others)
                                                                : Verdict{};
  }

  static Verdict judge_finite(const Case& c, const Contract& contract, const Tensors& actual) {
    const Args args = read(c);
    if (!contract.varies_by_type()) return judge_args(args, contract, actual);
    return judge_args(args, contract.for_case(rows().values_in_case(args, c.inputs)), actual);
  }

  static Verdict judge_args(const Args& args, [[maybe_unused]] const Contract& contract,
                            const Tensors& actual) {
    if constexpr (requires { &Op::judge; }) {
      return Op::judge(args, contract, actual);
    } else if constexpr (requires { &Op::defined_outputs; }) {
      return judge_exact(Op::solve(args), Op::defined_outputs(args, contract, actual));
    } else {
      return judge_exact(Op::solve(args), actual);
    }
  }

  static Case build(const Spec& spec, const Contract& contract) {
    Case c = spec.build(contract);
    c.op = Op::kName;
    std::invoke(&Spec::placement, spec).apply(c, describe(read(c), contract), contract);
    return c;
  }

  static AnySpec erased(const Spec& drawn) {
    const auto spec = std::make_shared<const Spec>(drawn);
    const auto shrinks = [spec] {
      std::vector<AnySpec> smaller;
      for (const auto& candidate : spec->shrinks()) smaller.push_back(erased(Spec{candidate}));
      return smaller;
    };
    SettingValues values = rows().values_in_spec(*spec);
    values.emplace_back("poison", name_of(std::invoke(&Spec::placement, *spec).poison));
    return {[spec](const Contract& contract) { return build(*spec, contract); }, shrinks, values};
  }

  static AnySpec generate(Draw& draw, const DrawContext& context) {
    const Spec spec = Spec::draw(draw, context);
    if (!draw.conflict().empty()) return {};
    if constexpr (kMayBeNonFinite) {
      return draw_non_finite(erased(spec), draw, context, [](const Case& c, KeyedRandom random) {
        Op::NonFinite::spoil(read(c), random);
      });
    }
    return erased(spec);
  }

  static void add_hooks(Operation& op) {
    if constexpr (requires { &Op::defined_outputs; }) {
      op.defined_outputs = [](const Case& c, const Contract& contract, const Tensors& actual) {
        return Op::defined_outputs(read(c), contract, actual);
      };
    }
    if constexpr (requires { &Op::unsupported; }) {
      op.unsupported = [](const Case& c, const Contract& contract) {
        return Op::unsupported(read(c), contract);
      };
    }
    if constexpr (requires { &Op::unmet_precondition; }) {
      op.unmet_precondition = [](const Case& c, const Contract& contract) {
        return Op::unmet_precondition(read(c), contract);
      };
    }
    if constexpr (requires { &Op::excess_poison; }) {
      op.excess_poison = [](const Case& c, const Contract& contract) {
        return Op::excess_poison(read(c), contract);
      };
    }
    if constexpr (requires { &Op::warm_up_case; }) {
      op.warm_up_case = [](Case c) {
        const Args args = read(c);
        return Op::warm_up_case(std::move(c), args);
      };
    }
    if constexpr (requires { &Op::single_request; }) {
      op.single_request = [](const Case& c, int64_t pick) { return Op::single_request(c, read(c), pick); };
    }
    if constexpr (requires { &Op::chunks; })
      op.chunks = [](const Case& c, int64_t seed) { return Op::chunks(c, read(c), seed); };
    if constexpr (kMayBeNonFinite) op.with_finite_values = with_finite_values;
    if constexpr (requires { &Op::to_kernel; }) op.to_kernel = Op::to_kernel;
    if constexpr (requires { &Op::hypotheses; }) op.hypotheses = Op::hypotheses;
    if constexpr (requires { &Op::probes; }) op.probes = Op::probes;
  }
};

template <class Op>
Operation define_operation() {
  return Definition<Op>::operation();
}

}  // namespace attncheck
