// The inner loop of every matrix product: a tile of the result, held in registers.
#pragma once

#include <type_traits>

#include "strided.h"

constexpr int kTileRows = 6;
#if defined(__AVX512F__) || defined(__aarch64__) || defined(LANES)  // These have 32 registers.
constexpr int kTileVectors = 4;
#else
constexpr int kTileVectors = 2;
#endif
constexpr Index kTileColumns = kTileVectors * kLanes;
constexpr Index kDepth = 256;  // So much of a tile's inputs stays in the L1 cache.

// c = addend + a b, of shapes [m, k] and [k, n].
template <class Weight>
struct ProductOf {
  In a;
  Strided<const Weight> b;
  In addend;
  Out c;
  Index m, n, k;

  ProductOf part(Index i, Index j, Index rows, Index columns) const {
    return {a.from(i, 0),
            b.from(0, j),
            addend.from(i, j),
            c.from(i, j),
            std::min(rows, m - i),
            std::min(columns, n - j),
            k};
  }
  // The terms from p on. Each slice after the first adds to the one before.
  ProductOf slice(Index p, Index depth) const {
    return {a.from(0, p), b.from(p, 0), p ? c : addend, c, m, n, std::min(depth, k - p)};
  }
};

using Product = ProductOf<float>;

// Whether a product has no terms at all. Then c gets the addend.
inline bool finish_empty(In addend, Out c, Index m, Index n, Index k) {
  if (m && n && k) return false;
  for (Index i = 0; i < m; i++)
    for (Index j = 0; j < n; j++) c[i][j] = addend.data ? addend[i][j] : 0;
  return true;
}

// bf16 in a panel. Two vectors' values alternate, so a shift or a mask widens either.
struct Paired {
  uint16_t bits;
};

// In both factors, 32 bits may hold several terms in place of one float. A subclass says how.
struct Word {
  float bits;
  static Vec add(Vec a, Vec b) { return a + b; }
};
template <class Weight>
constexpr bool kInWords = std::is_base_of_v<Word, Weight>;

// Two terms in bf16. Where no instruction multiplies them, this serves only tests.
struct TwoTerms : Word {
  static Vec add_products(Vec sums, Bits a, Bits b) {
#if defined(__AVX512BF16__)
    return _mm512_dpbf16_ps(sums, (__m512bh)a, (__m512bh)b);
#elif defined(__ARM_FEATURE_BF16_VECTOR_ARITHMETIC)
    return (Vec)vbfdotq_f32((float32x4_t)sums, (bfloat16x8_t)a, (bfloat16x8_t)b);
#else
    sums += (Vec)(a & 0xFFFF0000) * (Vec)(b & 0xFFFF0000);
    return sums + (Vec)(a << 16) * (Vec)(b << 16);
#endif
  }
};

template <class Weight>
Vec add_product(Vec sums, const float* a, Vec b) {
  if constexpr (kInWords<Weight>) {
    uint32_t word;
    std::memcpy(&word, a, sizeof word);
    return Weight::add_products(sums, word + Bits{}, (Bits)b);
  }
  return sums + *a * b;
}

// Vector j of a tile's row of b.
template <int Vectors, class Weight, class Place>
Vec load_vector(const Weight* row, Place place, int j) {
  if constexpr (std::is_same_v<Weight, Paired>) {
    Index vector = Vectors == 1 ? place.at / kLanes : j;  // A whole tile is a whole panel.
    Bits both;
    std::memcpy(&both, row + vector / 2 * 2 * kLanes, sizeof both);
    return (Vec)(vector % 2 ? both & 0xFFFF0000 : both << 16);
  } else if constexpr (kInWords<Weight>) {
    return place.load(&row->bits + j * kLanes);
  } else {
    return place.load(row + j * kLanes);
  }
}

struct Idle {
  template <class... Any>
  void operator()(const Any&...) const {}
};

// With `Ahead`, b comes from main memory, and the slice after this one is fetched meanwhile.
// It is not inlined, or the sums would not all stay in registers.
// `on_term` is called for each term. More than kTileVectors span neighboring panels.
template <int Rows, int Vectors, bool Ahead, class Weight, class Place, class OnTerm = Idle>
__attribute__((noinline)) void tile(const ProductOf<Weight>& t, Place place, OnTerm on_term = {}) {
  Vec sums[Rows][Vectors] = {};
  if (!Ahead)
    for (int i = 0; i < Rows; i++)
      for (int j = 0; j < Vectors * kLanes; j += 16) __builtin_prefetch(t.c[i] + place.at + j, 1);
  const float* a = t.a.data;
  const Weight* b = t.b.data;
  const Index next_panel = t.b.column * kTileColumns;
#pragma GCC unroll 4
  for (Index p = 0; p < t.k; p++, a += t.a.column, b += t.b.row) {
    Vec right[Vectors];
#pragma GCC unroll 24
    for (int j = 0; j < Vectors; j++)
      right[j] = load_vector<Vectors>(b + j / kTileVectors * next_panel, place, j % kTileVectors);
    for (int j = 0; Ahead && j < Vectors * kLanes; j += 64 / sizeof(Weight))
      __builtin_prefetch(b + t.k * t.b.row + place.at + j, 0, 2);
    on_term();
    for (int i = 0; i < Rows; i++)
#pragma GCC unroll 24
      for (int j = 0; j < Vectors; j++)
        sums[i][j] = add_product<Weight>(sums[i][j], a + i * t.a.row, right[j]);
  }
  using Sums = std::conditional_t<kInWords<Weight>, Weight, Word>;
  const In addend = t.addend;
  const Out c = t.c;
#pragma GCC unroll 6
  for (int i = 0; i < Rows; i++)
#pragma GCC unroll 24
    for (int j = 0; j < Vectors; j++) {
      Vec start = addend.data ? place.load(addend[i] + j * kLanes) : Vec{};
      place.store(c[i] + j * kLanes, Sums::add(start, sums[i][j]));
    }
}

// The most rows that `tiles` takes.
template <class Weight>
constexpr Index kRowsAtOnce = kTileRows;

// Any number of columns.
template <bool Ahead = false, int Rows = kTileRows, class Weight>
void tiles(const ProductOf<Weight>& t) {
  if constexpr (Rows > 1)
    if (t.m < Rows) return tiles<Ahead, Rows - 1>(t);
  Index j = 0;
  for (; j + kTileColumns <= t.n; j += kTileColumns) tile<Rows, kTileVectors, Ahead>(t, Whole{j});
  for (; j + kLanes <= t.n; j += kLanes) tile<Rows, 1, Ahead>(t, Whole{j});
  if (j < t.n) tile<Rows, 1, Ahead>(t, Tail{j, t.n - j});
}

// At most one tile. For each term it fetches a tile's width from `ahead`, which moves on by `step`.
template <int Rows = kTileRows, class Weight>
void fetching_tile(const ProductOf<Weight>& t, const char* ahead, Index step) {
  if constexpr (Rows > 1)
    if (t.m < Rows) return fetching_tile<Rows - 1>(t, ahead, step);
  if (t.n < kTileColumns) return tiles(t);
  tile<Rows, kTileVectors, false>(t, Whole{0}, [ahead, step]() mutable {
    for (size_t at = 0; at < kTileColumns * sizeof(Weight); at += kLine)
      __builtin_prefetch(ahead + at, 0, 2);
    ahead += step;
  });
}

// On one thread, straight from the factors. Unless b is in the cache already, `ahead` says how many
// floats further on it will be read next.
inline void multiply_small(const Product& whole, Index ahead = 0) {
  for (Index p = 0; p < whole.k; p += kDepth)
    for (Index j = 0; j < whole.n; j += kTileColumns)
      for (Index i = 0; i < whole.m; i += kTileRows) {
        Product t = whole.slice(p, kDepth).part(i, j, kTileRows, kTileColumns);
        auto next = reinterpret_cast<const char*>(t.b.data + ahead);
        ahead && !i ? fetching_tile(t, next, t.b.row * sizeof(float)) : tiles(t);
      }
}
