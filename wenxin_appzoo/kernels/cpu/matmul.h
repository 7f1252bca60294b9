// Matrix multiplication on all threads, by one of three routes.
#pragma once

#include "blocked.h"

constexpr Index kFewRows = 4 * kTileRows;

// Few rows: reading b is all the cost, so it is read once, along its rows.
template <class Weight>
void multiply_streamed(ProductOf<Weight> whole) {
  static thread_local Scratch scratch;  // In c itself, two threads' prefetches would steal sums.
  Out c = std::exchange(whole.c, {scratch.floats(whole.m * padded(whole.n)), padded(whole.n)});
  constexpr Index kSpan = 64;  // Later tiles find so much of b still in the L1 cache.
  Index depth = whole.m == 1 ? 8 : 16, rows = divide_up(whole.m, divide_up(whole.m, kTileRows));
  for (Index p = 0; p < whole.k; p += depth)
    for (Index j = 0; j < whole.n; j += kSpan)
      for (Index i = 0; i < whole.m; i += rows) {
        auto t = whole.slice(p, depth).part(i, j, rows, kSpan);
        i ? tiles(t) : tiles<true>(t);
      }
  copy(whole.c, c, whole.m, whole.n);
}

// Both factors lie along k. A tile is a few rows of a times a few of the transposed b.
template <int Rows, int Columns, class Weight>
void dot_products(const ProductOf<Weight>& t) {
  if constexpr (Rows > 1)
    if (t.m < Rows) return dot_products<Rows - 1, Columns>(t);
  if constexpr (Columns > 1)
    if (t.n < Columns) return dot_products<Rows, Columns - 1>(t);
  Vec sums[Rows][Columns] = {};
  const Weight* ahead = t.b.data + Columns * t.k + 2048 / sizeof(Weight);
  sweep(t.k, [&](auto place) __attribute__((always_inline)) {
    for (size_t at = 0; at < Columns * kLanes; at += 64 / sizeof(Weight))
      __builtin_prefetch(ahead + Columns * place.at + at, 0, 2);
    for (int j = 0; j < Columns; j++) {
      Vec weights = place.load(t.b.data + j * t.k);
      for (int i = 0; i < Rows; i++) sums[i][j] += place.load(t.a[i]) * weights;
    }
  });
#pragma GCC unroll 4
  for (int i = 0; i < Rows; i++)
#pragma GCC unroll 4
    for (int j = 0; j < Columns; j++)
      t.c[i][j] = sum(sums[i][j]) + (t.addend.data ? t.addend[i][j] : 0);
}

// Few rows and a transposed b, which is read once, from end to end.
template <class Weight>
void multiply_by_dots(const ProductOf<Weight>& whole) {
  for (Index j = 0; j < whole.n; j += 3)
    for (Index i = 0; i < whole.m; i += 4) dot_products<4, 3>(whole.part(i, j, 4, 3));
}

// With `in_bf16`, both factors are rounded to it.
template <class Weight>
void multiply(const ProductOf<Weight>& whole, bool in_bf16 = false, LowRank change = {}) {
  Index m = whole.m, n = whole.n;
  if (finish_empty(whole.addend, whole.c, m, n, whole.k)) return;
  Product rest{whole.a, kNothing, whole.addend, whole.c, m, n, whole.k};
  if (in_bf16) return multiply_blocked<TwoTerms>(rest, Stored<Weight>{whole.b});
  bool by_dots = whole.b.column != 1;
  if (m > kFewRows || change.rank || (by_dots && whole.a.column != 1))
    return multiply_blocked<float>(rest, Stored<Weight>{whole.b}, change);
  Index parts = round_up(divide_up(m * n, 1 << 15), Pool::shared().size());  // Sums fit L2.
  Index columns = round_up(divide_up(n, parts), kTileColumns);
  in_parallel(divide_up(n, columns), [&](Index task) {
    auto part = whole.part(0, task * columns, m, columns);
    by_dots ? multiply_by_dots(part) : multiply_streamed(part);
  });
}

// The addend is null, or one row if `addend_row` is 0. A b of bf16 gives the same as its floats.
// In fp32, b may have the product of `down` and `up` added, of that `rank`.
inline void matmul(const float* a, const void* b, const float* addend, float* c, Index m, Index n,
                   Index k, bool transpose_a, bool transpose_b, Index addend_row, bool b_is_bf16,
                   bool in_bf16, const float* down = nullptr, const float* up = nullptr,
                   Index rank = 0) {
  LowRank change = transpose_b ? LowRank{{up, 1, k}, {down, 1, rank}, rank}
                               : LowRank{{down, rank}, {up, n}, rank};
  auto by = [&](auto* weights) {
    using Weight = std::decay_t<decltype(*weights)>;
    In left = transpose_a ? In{a, 1, m} : In{a, k};
    Strided<const Weight> right{weights, transpose_b ? 1 : n, transpose_b ? k : 1};
    multiply<Weight>({left, right, {addend, addend_row}, {c, n}, m, n, k}, in_bf16, change);
  };
  b_is_bf16 ? by(static_cast<const Bf16*>(b)) : by(static_cast<const float*>(b));
}

inline void transpose(const float* x, float* y, Index rows, Index columns) {
  constexpr Index kSide = 16;
  each_row(divide_up(columns, kSide), rows * kSide, [&](Index strip) {
    Index j = strip * kSide;
    copy(In{x + j, 1, columns}, Out{y + j * rows, rows}, std::min(kSide, columns - j), rows);
  });
}

inline void widen(const Bf16* x, float* y, Index size) {
  each_piece(size, [&](Index start, Index length) {
    sweep(length, [&](auto place) { place.store(y + start, place.load(x + start)); });
  });
}

// Each of `count` groups has sizes[g] rows of a, and its own matrix of k x n in b.
inline void grouped_matmul(const float* a, const char* b, float* c, const int64_t* sizes,
                           Index count, Index k, Index n, bool transpose_b, bool b_is_bf16,
                           bool in_bf16) {
  Index bytes = k * n * (b_is_bf16 ? sizeof(Bf16) : sizeof(float));
  for (Index g = 0, row = 0; g < count; row += sizes[g++])
    matmul(a + row * k, b + g * bytes, nullptr, c + row * n, sizes[g], n, k, false, transpose_b, 0,
           b_is_bf16, in_bf16);
}

// The gradient of those matrices. That of a group with no rows is zero.
inline void grouped_outer(const float* a, const float* b, float* c, const int64_t* sizes,
                          Index count, Index m, Index n, bool in_bf16) {
  for (Index g = 0, row = 0; g < count; row += sizes[g++])
    matmul(a + row * m, b + row * n, nullptr, c + g * m * n, m, n, sizes[g], true, false, 0, false,
           in_bf16);
}
