// libFuzzer's entry point. docs/internals/testing.md has the command.
#include "property_tests/fuzz/exercise.h"

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  attncheck::testing::exercise_case_reader({reinterpret_cast<const char*>(data), size});
  return 0;
}
