// Views of a matrix, and copies between them.
#pragma once

#include <utility>

#include "vectors.h"

constexpr Index kLine = 64;  // Of the cache, in bytes.

template <class Float>
struct Strided {
  Float* data;
  Index row, column = 1;  // In floats. A tile's left factor may step over columns.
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

// Rows an odd number of cache lines apart do not evict each other.
inline Index padded(Index columns) { return round_up(columns, 32) + 16; }

// Into the L2 cache, without waiting. Addresses beyond a matrix do no harm.
template <class Float>
void fetch(Strided<Float> from, Index rows, Index columns) {
  for (Index i = 0; i < rows; i++)
    for (Index j = 0; j < columns; j += kLine / sizeof(Float))
      __builtin_prefetch(from[i] + j, 0, 2);
}

// Lane i of the result is lane From(i) of a and b, laid end to end.
template <size_t... From>
Vec shuffled(Vec a, Vec b) {
#if defined(__clang__)
  return __builtin_shufflevector(a, b, From...);
#else
  return __builtin_shuffle(a, b, Bits{From...});
#endif
}

// Blocks of side `Step` swap across the diagonal. In those of side 4, zipping is cheaper.
template <size_t Step, size_t... I>
__attribute__((always_inline)) inline void transpose_square(Vec* rows, std::index_sequence<I...>) {
#pragma GCC unroll 16
  for (size_t i = 0; i < kLanes; i++) {
    if (i & Step) continue;
    Vec a = rows[i], b = rows[i + Step];
    if constexpr (Step >= 4) {
      rows[i] = shuffled<(I & Step ? I - Step + kLanes : I)...>(a, b);
      rows[i + Step] = shuffled<(I & Step ? I + kLanes : I + Step)...>(a, b);
    } else {
      rows[i] = shuffled<(I / 4 * 4 + I % 4 / 2 + I % 2 * kLanes)...>(a, b);
      rows[i + Step] = shuffled<(I / 4 * 4 + I % 4 / 2 + I % 2 * kLanes + 2)...>(a, b);
    }
  }
  if constexpr (Step > 1) transpose_square<Step / 2>(rows, std::index_sequence<I...>{});
}

// `to` gets `rows` rows of `from`, which may be a transposed view.
template <class Float>
void copy(Strided<Float> from, Out to, Index rows, Index columns) {
  if (from.column == 1) {
    for (Index i = 0; i < rows; i++)
      sweep(columns, [&](auto place) { place.store(to[i], place.load(from[i])); });
    return;
  }
  Index height = from.row == 1 ? rows / kLanes * kLanes : 0, width = columns / kLanes * kLanes;
  for (Index j = 0; j < width; j += kLanes)
    for (Index i = 0; i < height; i += kLanes) {
      Vec square[kLanes];
#pragma GCC unroll 16
      for (Index s = 0; s < kLanes; s++) square[s] = Whole{i}.load(from.transposed()[j + s]);
      transpose_square<kLanes / 2>(square, std::make_index_sequence<kLanes>{});
#pragma GCC unroll 16
      for (Index s = 0; s < kLanes; s++) Whole{j}.store(to[i + s], square[s]);
    }
  for (Index i = width < columns ? 0 : height; i < rows; i++)
    for (Index j = i < height ? width : 0; j < columns; j++) to[i][j] = from[i][j * from.column];
}
