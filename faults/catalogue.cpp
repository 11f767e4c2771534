#include "faults/catalogue.h"

namespace attncheck::faults {

const Model& model_named(std::string_view name) {
  Names names;
  std::vector<const Model*> models;
  for (const auto* list : {&planted_faults(), &correct_kernels()}) {
    for (const Model& model : *list) {
      names.push_back(model.name);
      models.push_back(&model);
    }
  }
  return *models[enum_named<size_t>("model", name, names)];
}

Model variant_of(Model model, Variant variant) {
  if (variant == Variant::clean) return model;
  if (model.fault == Fault::undeclared_options) model.options = {};
  model.fault = Fault::none;
  if (variant == Variant::naive) model.options = {.query = "auto", .kv = "auto", .logits = "auto"};
  return model;
}

}  // namespace attncheck::faults
