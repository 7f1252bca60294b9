// SIMD through the vector extension of GCC and Clang: one source for every instruction set.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>
#if defined(__x86_64__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

using Index = int64_t;

#if defined(LANES)  // To try the wider code on a processor that lacks its instructions.
constexpr Index kLanes = LANES;
#elif defined(__AVX512F__)
constexpr Index kLanes = 16;
#elif defined(__AVX2__)
constexpr Index kLanes = 8;
#else
constexpr Index kLanes = 4;
#endif

typedef float Vec __attribute__((vector_size(4 * kLanes)));
typedef uint32_t Bits __attribute__((vector_size(4 * kLanes)));

// The upper half of a float whose lower half is zero.
struct Bf16 {
  uint16_t bits;
  operator float() const {
    uint32_t whole = uint32_t(bits) << 16;
    float value;
    std::memcpy(&value, &whole, sizeof value);
    return value;
  }
};

constexpr Index divide_up(Index n, Index step) { return (n + step - 1) / step; }
constexpr Index round_up(Index n, Index step) { return divide_up(n, step) * step; }
inline Vec splat(float x) { return x - Vec{}; }

// Left to itself, GCC fuses these in some tiles and not in others.
inline float multiply_add(float a, float b, float c) {
#if defined(__FMA__) || defined(__aarch64__)
  return std::fma(a, b, c);
#else
  return a * b + c;
#endif
}

inline Bits lane_numbers() {
  Bits numbers{};
  for (int i = 0; i < kLanes; i++) numbers[i] = i;
  return numbers;
}

inline float sum(Vec x) {
  typedef float Four __attribute__((vector_size(16)));
  Four parts[kLanes / 4];
  std::memcpy(parts, &x, sizeof x);
  for (int i = 1; i < kLanes / 4; i++) parts[0] += parts[i];
  return (parts[0][0] + parts[0][2]) + (parts[0][1] + parts[0][3]);
}

inline Vec larger(Vec a, Vec b) { return a < b ? b : a; }  // A NaN in `a` stays.

inline float largest(Vec x) {
  for (int i = 1; i < kLanes; i++) x[0] = std::max(x[0], x[i]);
  return x[0];
}

inline Vec sqrt(Vec x) {
  for (int i = 0; i < kLanes; i++) x[i] = std::sqrt(x[i]);
  return x;
}

// 2^n times a polynomial in the remainder. It saturates at e^-87 and e^87, and keeps a NaN.
inline Vec exp(Vec x) {
  x = -larger(-larger(x, splat(-87)), splat(-87));
  constexpr float kRounder = 0x1.8p23f;  // Adding it leaves an integer in the low bits.
  Vec shifted = x * 1.44269504f + kRounder, n = shifted - kRounder;
  Vec r = x - n * 0x1.62e4p-1f - n * 0x1.7f7d1cp-20f, series = splat(1.f / 5040);
  for (float term : {1.f / 720, 1.f / 120, 1.f / 24, 1.f / 6, 0.5f, 1.f, 1.f})
    series = series * r + term;
  return series * (Vec)(((Bits)shifted + 127) << 23);
}

// A place in a row: a whole vector, or the few floats that are left at the end.
struct Whole {
  Index at;
  Vec load(const float* row) const {
    Vec x;
    std::memcpy(&x, row + at, sizeof x);
    return x;
  }
  Vec load(const Bf16* row) const {
#if defined(__AVX2__) && !defined(__AVX512F__) && !defined(LANES)  // GCC widens it in halves.
    return (Vec)((Bits)_mm256_cvtepu16_epi32(_mm_loadu_si128((const __m128i*)(row + at))) << 16);
#else
    uint16_t narrow __attribute__((vector_size(2 * kLanes)));
    std::memcpy(&narrow, row + at, sizeof narrow);
    return (Vec)(__builtin_convertvector(narrow, Bits) << 16);
#endif
  }
  void store(float* row, Vec x) const { std::memcpy(row + at, &x, sizeof x); }
  Vec beyond_end(Vec x, float) const { return x; }
};

struct Tail {
  Index at, count;
  auto inside() const { return lane_numbers() < uint32_t(count); }
  Vec beyond_end(Vec x, float fill) const { return inside() ? x : splat(fill); }
#if defined(__AVX512F__)
  Vec load(const float* row) const { return _mm512_maskz_loadu_ps((1 << count) - 1, row + at); }
#elif defined(__AVX2__) && !defined(LANES)
  Vec load(const float* row) const { return _mm256_maskload_ps(row + at, (__m256i)inside()); }
#else
  Vec load(const float* row) const {
    Vec x{};
    std::memcpy(&x, row + at, 4 * count);
    return x;
  }
#endif
  Vec load(const Bf16* row) const {
    Vec x{};
    for (int i = 0; i < count; i++) x[i] = row[at + i];
    return x;
  }
  void store(float* row, Vec x) const { std::memcpy(row + at, &x, 4 * count); }
};

template <class Visit>
inline void sweep(Index width, Visit visit) {
  Index at = 0;
  for (; at + kLanes <= width; at += kLanes) visit(Whole{at});
  if (at < width) visit(Tail{at, width - at});
}

template <class Term>
inline float sum_over(Index width, Term term) {
  Vec total{};
  sweep(width, [&](auto place) { total += place.beyond_end(term(place), 0); });
  return sum(total);
}
