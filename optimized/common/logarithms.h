// Kernels take exponentials and logarithms in base 2, for which devices have instructions.
#pragma once

namespace attncheck::optimized {

inline constexpr float kLog2E = 1.44269504088896340736F;
inline constexpr float kLn2 = 0.69314718055994530942F;

}  // namespace attncheck::optimized
