// The inner loop of every matrix product: a tile of the result, held in registers.
#pragma once

#include <type_traits>

#include "vectors.h"

constexpr int kTileRows = 6;
#if defined(__AVX512F__) || defined(__aarch64__) || defined(LANES)  // These have 32 registers.
constexpr int kTileVectors = 4;
#else
constexpr int kTileVectors = 2;
#endif
constexpr Index kTileColumns = kTileVectors * kLanes;
constexpr Index kDepth = 256;  // So much of a tile's inputs stays in the L1 cache.

template <class Float>
struct Strided {
  Float* data;
  Index row, column = 1;  // In floats. Only a product's left factor may step over columns.
  Float* operator[](Index i) const { return data + i * row; }
  Strided from(Index i, Index j) const {
    return {data ? data + i * row + j * column : data, row, column};
  }
  Strided transposed() const { return {data, column, row}; }
  operator Strided<const float>() const { return {data, row, column}; }
};
using In = Strided<const float>;
using Out = Strided<float>;
constexpr In kNothing{nullptr, 0};

// Into the L2 cache, without waiting. Addresses beyond a matrix do no harm.
template <class Float>
void fetch(Strided<Float> from, Index rows, Index columns) {
  for (Index i = 0; i < rows; i++)
    for (Index j = 0; j < columns; j += 64 / sizeof(Float)) __builtin_prefetch(from[i] + j, 0, 2);
}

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

// bf16 in a panel. Two vectors' values alternate, so a shift or a mask widens either.
struct Paired {
  uint16_t bits;
};

// Vector j of a tile's row of b.
template <int Vectors, class Weight, class Place>
Vec load_vector(const Weight* row, Place place, int j) {
  if constexpr (std::is_same_v<Weight, Paired>) {
    Index vector = Vectors == 1 ? place.at / kLanes : j;  // A whole tile is a whole panel.
    Bits both;
    std::memcpy(&both, row + vector / 2 * 2 * kLanes, sizeof both);
    return (Vec)(vector % 2 ? both & 0xFFFF0000 : both << 16);
  } else {
    return place.load(row + j * kLanes);
  }
}

struct Idle {
  void operator()() const {}
};

// With `Ahead`, b comes from main memory, and the slice after this one is fetched meanwhile.
// `on_term` is called for each term.
template <int Rows, int Vectors, bool Ahead, class Weight, class Place, class OnTerm = Idle>
void tile(const ProductOf<Weight>& t, Place place, OnTerm on_term = {}) {
  Vec sums[Rows][Vectors] = {};
  if (!Ahead)
    for (int i = 0; i < Rows; i++)
      for (int j = 0; j < Vectors * kLanes; j += 16) __builtin_prefetch(t.c[i] + place.at + j, 1);
  const float* a = t.a.data;
  const Weight* b = t.b.data;
#pragma GCC unroll 4
  for (Index p = 0; p < t.k; p++, a += t.a.column, b += t.b.row) {
    Vec right[Vectors];
    for (int j = 0; j < Vectors; j++) right[j] = load_vector<Vectors>(b, place, j);
    for (int j = 0; Ahead && j < Vectors * kLanes; j += 64 / sizeof(Weight))
      __builtin_prefetch(b + t.k * t.b.row + place.at + j, 0, 2);
    on_term();
    for (int i = 0; i < Rows; i++)
      for (int j = 0; j < Vectors; j++) sums[i][j] += a[i * t.a.row] * right[j];
  }
  const In addend = t.addend;
  const Out c = t.c;
#pragma GCC unroll 6
  for (int i = 0; i < Rows; i++)
#pragma GCC unroll 4
    for (int j = 0; j < Vectors; j++) {
      Vec start = addend.data ? place.load(addend[i] + j * kLanes) : Vec{};
      place.store(c[i] + j * kLanes, start + sums[i][j]);
    }
}

// Any number of columns of at most kTileRows rows.
template <bool Ahead = false, int Rows = kTileRows, class Weight>
void tiles(const ProductOf<Weight>& t) {
  if constexpr (Rows > 1)
    if (t.m < Rows) return tiles<Ahead, Rows - 1>(t);
  Index j = 0;
  for (; j + kTileColumns <= t.n; j += kTileColumns) tile<Rows, kTileVectors, Ahead>(t, Whole{j});
  for (; j + kLanes <= t.n; j += kLanes) tile<Rows, 1, Ahead>(t, Whole{j});
  if (j < t.n) tile<Rows, 1, Ahead>(t, Tail{j, t.n - j});
}

constexpr Index kLine = 64;  // Of the cache, in bytes.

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

// `to` gets `rows` rows of `from`, which may be a transposed view.
template <class Float>
void copy(Strided<Float> from, Out to, Index rows, Index columns) {
  for (Index i = 0; i < rows; i++) {
    if (from.column == 1)
      sweep(columns, [&](auto place) { place.store(to[i], place.load(from[i])); });
    else
      for (Index j = 0; j < columns; j++) to[i][j] = from[i][j * from.column];
  }
}
