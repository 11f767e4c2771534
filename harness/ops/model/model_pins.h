// What a model and a file of shapes mean to each operation.
#pragma once

#include "harness/ops/model/model.h"
#include "harness/types/settings.h"

namespace attncheck {

struct LayerPins {
  std::string layers;    // which they are
  SettingValues values;  // an operation that lacks one of these settings never has that feature
  double scale = 0;      // of the logits, if it is not the operation's default
  int64_t window = 0;    // in keys: the length of a window, or of a chunk
  bool is_chunked = false;
  std::string use;  // where a layer uses the operation in several ways, such as " with an image"

  bool operator==(const LayerPins& other) const { return values == other.values && scale == other.scale; }
};

bool takes_model(std::string_view op);
bool takes_shapes(std::string_view op);

// One for each kind of layer that the operation serves, and that it can tell from the others.
std::vector<LayerPins> pins_of(const ServedModel& model, std::string_view op);

}  // namespace attncheck
