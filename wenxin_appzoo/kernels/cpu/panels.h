// Matmul with weights that were packed beforehand, as panels of [k, kTileColumns].
// Each result is summed in one order, so a row's does not depend on the other rows.
#pragma once

#include "matmul.h"

// The weights are read once, from end to end. While the tiles of a work on one slice of a panel,
// each fetches its share of the next.
template <class Weight>
void multiply_along_panels(const ProductOf<Weight>& part) {
  Index depth = block_depth(part.k), turns = divide_up(part.m, kTileRows);
  Index rows = divide_up(part.m, turns), step = divide_up(kTileColumns * sizeof(Weight), turns);
  for (Index j = 0; j < part.n; j += kTileColumns)
    for (Index p = 0; p < part.k; p += depth) {
      auto strip = part.slice(p, depth).part(0, j, part.m, kTileColumns);
      strip.b = {part.b.data + j * part.k + p * kTileColumns, kTileColumns};
      auto ahead = reinterpret_cast<const char*>(strip.b[strip.k]);
      for (Index i = 0; i < part.m; i += rows, ahead += step * strip.k)
        fetching_tile(strip.part(i, 0, rows, kTileColumns), ahead, step);
    }
}

// Tasks cost nothing to start, and so are small: a task's rows of a stay in the L2 cache, and a
// slow thread holds no other up. `then` gets each task's part of c while that is in the cache.
template <class Weight, class Then>
void multiply_prepacked(const ProductOf<Weight>& whole, Then then) {
  if (!whole.m) return;
  Index down = divide_up(whole.m * block_depth(whole.k), 1 << 16), threads = Pool::shared().size();
  Index rows = round_up(divide_up(whole.m, down), kTileRows);
  Index wanted = round_up(divide_up(whole.n, whole.m <= kTileRows ? 1024 : 192), threads);
  Index columns = round_up(divide_up(whole.n, wanted), kTileColumns);
  Index across = divide_up(whole.n, columns);
  in_parallel(across * divide_up(whole.m, rows), [&](Index task) {
    Index left = task % across * columns;
    auto part = whole.part(task / across * rows, left, rows, columns);
    part.b.data = whole.b.data + left * whole.k;
    multiply_along_panels(part);
    then(part);
  });
}

// As `matmul`, with `count` matrices and sizes[g] rows of a for each, or without `sizes` one.
inline void panel_matmul(const float* a, const void* b, const float* addend, float* c,
                         const int64_t* sizes, Index count, Index m, Index n, Index k,
                         Index addend_row, bool bf16) {
  auto by = [&](auto* panels) {
    for (Index g = 0, row = 0; g < count; g++, panels += round_up(n, kTileColumns) * k) {
      Index rows = sizes ? sizes[g] : m;
      multiply_prepacked<std::decay_t<decltype(*panels)>>({{a + row * k, k},
                                                           {panels, 0},
                                                           In{addend, addend_row}.from(row, 0),
                                                           {c + row * n, n},
                                                           rows,
                                                           n,
                                                           k},
                                                          [](const auto&) {});
      row += rows;
    }
  };
  bf16 ? by(static_cast<const Paired*>(b)) : by(static_cast<const float*>(b));
}
