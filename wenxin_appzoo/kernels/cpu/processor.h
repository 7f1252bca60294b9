// Which of setup.py's builds this processor can run.
#pragma once

#if defined(__x86_64__)
#include <cpuid.h>
#endif
#if defined(__linux__)
#include <sys/auxv.h>
#include <sys/syscall.h>
#include <unistd.h>
#endif

#if defined(__x86_64__)
// Linux saves AMX's registers only for a process that has asked.
inline bool may_use_amx() {
#if defined(__linux__)
  constexpr long kRequestPermission = 0x1023, kTileData = 18;
  return syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
#else
  return false;
#endif
}
#endif

// From the narrowest to the widest.
inline const char* runnable_builds() {
#if defined(__x86_64__)
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return "portable";
  if (!__builtin_cpu_supports("avx512f") || !__builtin_cpu_supports("avx512bw"))
    return "portable avx2";
  if (!__builtin_cpu_supports("avx512vnni")) return "portable avx2 avx512";
  unsigned last_leaf, amx, bf16 = 0, other;  // Older compilers have no names for these.
  __cpuid_count(7, 0, last_leaf, other, other, amx);
  if (last_leaf) __cpuid_count(7, 1, bf16, other, other, other);
  if (!(bf16 >> 5 & 1)) return "portable avx2 avx512 vnni";
  if (!(amx >> 22 & amx >> 24 & 1) || !may_use_amx()) return "portable avx2 avx512 vnni bf16";
  return "portable avx2 avx512 vnni bf16 amx";
#elif defined(__aarch64__) && defined(__linux__)
  return getauxval(AT_HWCAP2) >> 14 & 1 ? "portable bf16" : "portable";
#else
  return "portable";
#endif
}
