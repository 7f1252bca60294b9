// Matrix multiplication on all threads, by one of three routes.
#pragma once

#include <numeric>

#include "threads.h"
#include "tiles.h"

// A block of b takes half of a small L2 cache. Under AVX2 the L3 cache keeps up, and
// with many rows a larger block is a twelfth faster, since a and c pass by less often.
constexpr Index kBlockFloats = kLanes == 16 ? 1 << 17 : 1 << 16;
constexpr Index kLargeBlockFloats = kLanes == 8 ? 1 << 19 : kBlockFloats, kManyRows = 256;
constexpr Index kBlockDepth = kLanes == 8 ? 768 : 512;
constexpr Index kStripRows = 8 * kTileRows;
constexpr Index kFewRows = 4 * kTileRows;

inline Index block_depth(Index k) { return divide_up(k, divide_up(k, kBlockDepth)); }
inline Index block_columns(Index m, Index k) {
  return std::min<Index>((m < kManyRows ? kBlockFloats : kLargeBlockFloats) / block_depth(k), 1024);
}

// `from`, of [k, n], as panels of [k, Width]. It is read in the order of its memory.
template <Index Width, class Weight>
void pack(Strided<const Weight> from, float* panels, Index k, Index n) {
  Index step = from.column == 1 ? 4 : k;
  for (Index p = 0; p < k; p += step)
    for (Index j = 0; j < n; j += Width) {
      auto source = from.from(p, j);
      Out panel{panels + j * k + p * Width, Width};
      Index rows = std::min(step, k - p);
      if (from.column == 1)
        fetch(source.from(2 * step, 0), step, Width);
      else
        fetch(source.from(0, Width).transposed(), Width, k);
      if (std::is_same_v<Weight, float> && from.column == 1 && j + Width <= n)
        for (Index i = 0; i < rows; i++) std::memcpy(panel[i], source[i], 4 * Width);
      else
        copy(source, panel, rows, std::min(Width, n - j));
    }
}

// The share `turn` of `turns` of what follows a tile's or a strip's rows of a.
inline void fetch_next(In a, Index k, Index turn, Index turns) {
  Index share = a.column == 1 ? round_up(divide_up(k, turns), 16) : divide_up(k, turns);
  if (turn * share >= k) return;
  if (a.column == 1)
    fetch(a.from(kTileRows, turn * share), kTileRows, share);
  else
    fetch(a.from(kStripRows, turn * share).transposed(), share, kStripRows);
}

// Many rows: a block of b is packed once, and every tile of a runs along it.
template <class Weight>
void multiply_blocked(const ProductOf<Weight>& whole) {
  static thread_local Scratch for_panels, for_strip;
  Index depth = block_depth(whole.k), across = divide_up(whole.n, kTileColumns);
  float* panels = for_panels.floats(depth * across * kTileColumns);
  float* strip = for_strip.floats(depth * kStripRows);
  // A transposed a would touch a cache line for each term, so it is packed too.
  Index together = whole.a.column == 1 ? kTileRows : kStripRows;
  for (Index p = 0; p < whole.k; p += depth) {
    auto stored = whole.slice(p, depth);
    pack<kTileColumns>(stored.b, panels, stored.k, stored.n);
    Product block{stored.a, kNothing, stored.addend, stored.c, stored.m, stored.n, stored.k};
    for (Index first = 0; first < block.m; first += together) {
      Product rows = block.part(first, 0, together, block.n);
      if (together == kStripRows) pack<kTileRows>(rows.a.transposed(), strip, rows.k, rows.m);
      for (Index i = 0, turn = 0; i < rows.m; i += kTileRows)
        for (Index j = 0; j < rows.n; j += kTileColumns) {
          Product one = rows.part(i, j, kTileRows, kTileColumns);
          if (together == kStripRows) one.a = {strip + i * one.k, 1, kTileRows};
          one.b = {panels + j * one.k, kTileColumns};
          fetch_next(rows.a, rows.k, turn++, together / kTileRows * across);
          tiles(one);
        }
    }
  }
}

// Few rows: reading b is all the cost, so it is read once, along its rows.
template <class Weight>
void multiply_streamed(const ProductOf<Weight>& whole) {
  constexpr Index kSpan = 64;  // Later tiles find so much of b still in the L1 cache.
  Index depth = whole.m == 1 ? 8 : 16, rows = divide_up(whole.m, divide_up(whole.m, kTileRows));
  for (Index p = 0; p < whole.k; p += depth)
    for (Index j = 0; j < whole.n; j += kSpan)
      for (Index i = 0; i < whole.m; i += rows) {
        auto t = whole.slice(p, depth).part(i, j, rows, kSpan);
        i ? tiles(t) : tiles<true>(t);
      }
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

// Parts of equal size, as many as a multiple of the threads.
template <class Weight, class Route>
void multiply(const ProductOf<Weight>& whole, bool few, Route with_few_rows) {
  Index m = whole.m, n = whole.n, threads = Pool::shared().size();
  if (!m || !n || !whole.k) return void(std::fill_n(whole.c.data, m * n, 0.f));
  Index wanted = few ? threads : divide_up(n, block_columns(m, whole.k));
  Index columns = round_up(divide_up(n, wanted), kTileColumns), across = divide_up(n, columns);
  Index rows = few ? m : round_up(divide_up(m, threads / std::gcd(threads, across)), kTileRows);
  in_parallel(across * divide_up(m, rows), [&](Index task) {
    auto part = whole.part(task / across * rows, task % across * columns, rows, columns);
    few ? with_few_rows(part) : multiply_blocked(part);
  });
}

// The addend is null, or one row if `addend_row` is 0. A b of bf16 gives the same as its floats.
inline void matmul(const float* a, const void* b, const float* addend, float* c, Index m, Index n,
                   Index k, bool transpose_a, bool transpose_b, Index addend_row, bool bf16) {
  auto by = [&](auto* weights) {
    using Weight = std::decay_t<decltype(*weights)>;
    ProductOf<Weight> whole{transpose_a ? In{a, 1, m} : In{a, k},
                            {weights, transpose_b ? 1 : n, transpose_b ? k : 1},
                            {addend, addend_row},
                            {c, n},
                            m,
                            n,
                            k};
    bool few = m <= kFewRows && !(transpose_a && transpose_b);
    multiply(whole, few, transpose_b ? multiply_by_dots<Weight> : multiply_streamed<Weight>);
  };
  bf16 ? by(static_cast<const Bf16*>(b)) : by(static_cast<const float*>(b));
}

inline void widen(const Bf16* x, float* y, Index size) {
  each_piece(size, [&](Index start, Index length) {
    sweep(length, [&](auto place) { place.store(y + start, place.load(x + start)); });
  });
}

// Each of `count` groups has sizes[g] rows of a, and its own matrix of k x n in b.
inline void grouped_matmul(const float* a, const char* b, float* c, const int64_t* sizes,
                           Index count, Index k, Index n, bool transpose_b, bool bf16) {
  Index bytes = k * n * (bf16 ? sizeof(Bf16) : sizeof(float));
  for (Index g = 0, row = 0; g < count; row += sizes[g++])
    matmul(a + row * k, b + g * bytes, nullptr, c + row * n, sizes[g], n, k, false, transpose_b, 0,
           bf16);
}

// The gradient of those matrices. That of a group with no rows is zero.
inline void grouped_outer(const float* a, const float* b, float* c, const int64_t* sizes,
                          Index count, Index m, Index n) {
  for (Index g = 0, row = 0; g < count; row += sizes[g++])
    matmul(a + row * m, b + row * n, nullptr, c + g * m * n, m, n, sizes[g], true, false, 0, false);
}
