// What a model or a file of shapes fixes in a case, and no setting can say.
#pragma once

#include <cstdint>
#include <vector>

namespace attncheck {

struct GivenBatch {
  struct Request {
    int64_t queries = 0;
    int64_t keys = 0;  // with those of the queries
  };

  int64_t line = 0;  // where it starts in its file
  std::vector<Request> requests;
};

struct Given {
  double scale = 0;                   // of the logits, or 0 if it is drawn
  int64_t window = 0;                 // in keys, or 0. Many cases then have more keys than that
  const GivenBatch* batch = nullptr;  // whose lengths the case takes, whatever they cost
};

}  // namespace attncheck
