// Draws the specs that one case of a run could have: at random, or as a Steering says.
#pragma once

#include <optional>
#include <string>

#include "harness/generate/case_source.h"
#include "harness/generate/draw.h"

namespace attncheck {

// What draws a spec again.
struct Redraw {
  int64_t index = 0;         // decides the kind of layer and the batch
  bool is_scheduled = true;  // and the rare kinds of case, unless the batch does not fit the one that is due
  Steering steering;
};

struct SpecOrigin : Redraw {
  Choices choices;
};

// Each request has choices of its own, so a huge batch is not worth drawing again and again.
bool is_slow_to_draw(const SpecOrigin& origin);

class CaseDrawer {
 public:
  CaseDrawer(const CaseSource& source, int64_t index);
  CaseDrawer(const CaseSource& source, const CaseKind& kind, const GivenBatch* batch);  // as case 0

  // Tries again while the choices conflict. Rejects the settings if they always do.
  AnySpec at_random(KeyedRandom random);

  // Nothing if the choices conflict. `redraw` has this drawer's index.
  std::optional<AnySpec> steered(const Redraw& redraw);

  // The commonest conflict if each of the attempts has one, or else empty.
  std::string conflict(KeyedRandom random, int attempts);

  const DrawContext& context() const { return context_; }

  static constexpr int kAttempts = 2000;

 private:
  std::optional<AnySpec> first_to_fit(KeyedRandom random, int attempts, bool is_scheduled);

  const Operation& operation_;
  int64_t index_ = 0;
  DrawContext context_;
  Given given_;
  std::string conflict_;  // of the last draw or draws that failed
};

}  // namespace attncheck
