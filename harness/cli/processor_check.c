/* The rest of the program is built for AVX2. This file is not, and runs before any of it. */
#include <stdio.h>
#include <unistd.h>

#ifdef __x86_64__
__attribute__((constructor(101))) static void check_processor(void) {
  __builtin_cpu_init();
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) return;
  fputs("attncheck: this processor lacks AVX2 or FMA, which attncheck needs\n", stderr);
  _exit(2);
}
#endif
