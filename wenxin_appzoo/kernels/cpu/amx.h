// Intel's AMX in place of the vector tiles, for products in bf16.
#pragma once

#include "tiles.h"

#if defined(__AMX_BF16__)
constexpr Index kWordsAtOnce = 16;  // Of a row of a. Both factors are padded to so many.

template <>
constexpr Index kRowsAtOnce<TwoTerms> = 32;

// Registers 0 to 3 hold 32 by 32 sums, 4 and 5 rows of a, and 6 and 7 columns of b. All 32 rows of
// a and a whole panel of b must be there to read. What they hold beyond m and n is dropped.
inline void tiles(const ProductOf<TwoTerms>& t) {
  struct Configuration {
    uint8_t palette, reserved[15];
    uint16_t bytes[16];
    uint8_t rows[16];
  };
  alignas(64) static constexpr Configuration kWidest{
      1, {}, {64, 64, 64, 64, 64, 64, 64, 64}, {16, 16, 16, 16, 16, 16, 16, 16}};
  alignas(64) float sums[32][32];
  // Other libraries on this thread have their own shapes. GCC's intrinsics declare no memory.
  asm volatile("ldtilecfg %0" : : "m"(kWidest) : "memory");
  for (Index j = 0; j < t.n; j += 32) {
    _tile_zero(0);
    _tile_zero(1);
    _tile_zero(2);
    _tile_zero(3);
    for (Index p = 0; p < t.k; p += kWordsAtOnce) {
      _tile_loadd(4, t.a[0] + p, 4 * t.a.row);
      _tile_loadd(6, t.b[p] + j, 4 * t.b.row);
      _tile_dpbf16ps(0, 4, 6);
      _tile_loadd(7, t.b[p] + j + 16, 4 * t.b.row);
      _tile_dpbf16ps(1, 4, 7);
      if (t.m <= 16) continue;
      _tile_loadd(5, t.a[16] + p, 4 * t.a.row);
      _tile_dpbf16ps(2, 5, 6);
      _tile_dpbf16ps(3, 5, 7);
    }
    _tile_stored(0, sums[0], sizeof sums[0]);
    _tile_stored(1, sums[0] + 16, sizeof sums[0]);
    _tile_stored(2, sums[16], sizeof sums[0]);
    _tile_stored(3, sums[16] + 16, sizeof sums[0]);
    asm volatile("" : : "r"(sums) : "memory");
    for (Index i = 0; i < t.m; i++)
      sweep(std::min<Index>(32, t.n - j), [&](auto place) {
        Vec start = t.addend.data ? place.load(t.addend[i] + j) : Vec{};
        place.store(t.c[i] + j, start + place.load(sums[i]));
      });
    asm volatile("" : : "r"(sums) : "memory");
  }
}

inline void fetching_tile(const ProductOf<TwoTerms>& t, const char*, Index) { tiles(t); }
#else
constexpr Index kWordsAtOnce = 1;
#endif
