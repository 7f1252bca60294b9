// Matmul with weights that were packed beforehand, as panels of [k, kTileColumns].
// Each result is summed in one order, so a row's does not depend on the other rows.
#pragma once

#include "matmul.h"

// Very few rows leave registers for several panels. Memory gives a core half as much again when it
// reads in several places at once, and then needs no prefetching.
template <int Rows, int Count, class Weight>
void multiply_side_by_side(const ProductOf<Weight>& t) {
  constexpr Index kWidth = Count * kTileColumns;
  Index j = 0, depth = block_depth(t.k);
  for (; j + kWidth <= t.n || (Count == 1 && j < t.n); j += kWidth)
    for (Index p = 0; p < t.k; p += depth) {
      auto one = t.slice(p, depth).part(0, j, Rows, kWidth);
      one.n == kWidth ? tile<Rows, Count * kTileVectors, false>(one, Whole{0}) : tiles(one);
    }
  if constexpr (Count > 1) multiply_side_by_side<Rows, Count / 2>(t.part(0, j, Rows, t.n));
}

// The weights are read once, from end to end. While the tiles of a work on one slice of a panel,
// each fetches its share of the next.
template <class Weight>
void multiply_along_panels(const ProductOf<Weight>& part) {
  if constexpr (kRowsAtOnce<Weight> == kTileRows) {
    if (part.m == 1) return multiply_side_by_side<1, 6>(part);
    if (part.m == 2) return multiply_side_by_side<2, 2>(part);
  }
  Index depth = block_depth(part.k), turns = divide_up(part.m, kRowsAtOnce<Weight>);
  Index rows = divide_up(part.m, turns), step = divide_up(kTileColumns * sizeof(Weight), turns);
  for (Index j = 0; j < part.n; j += kTileColumns)
    for (Index p = 0; p < part.k; p += depth) {
      auto strip = part.slice(p, depth).part(0, j, part.m, kTileColumns);
      auto ahead = reinterpret_cast<const char*>(strip.b[strip.k]);
      for (Index i = 0; i < part.m; i += rows, ahead += step * strip.k)
        fetching_tile(strip.part(i, 0, rows, kTileColumns), ahead, step);
    }
}

template <class Weight, class Then>
void multiply_prepacked(const ProductOf<Weight>& whole, Then then) {
  Index depth = block_depth(whole.k);
  // A task's rows of a stay in the L2 cache.
  Index rows = equal_share(whole.m, divide_up(1 << 16, depth), kRowsAtOnce<Weight>);
  Index wanted = round_up(divide_up(whole.n, kTileRows * kTileColumns), Pool::shared().size());
  Index columns = round_up(divide_up(whole.n, wanted), kTileColumns);
  Index down = divide_up(whole.m, rows);
  in_parallel(down * divide_up(whole.n, columns), [&](Index task) {
    Index i = task % down * rows, j = task / down * columns;
    auto part = whole.part(i, j, rows, columns);
    multiply_along_panels(part);
    then(Region{i, j, part.m, part.n});
  });
}

// In kWords the rows of a are rounded too, and the products are in bf16.
enum Storage { kWords = -3, kFloats = -2, kBf16 = -1 };

// See kernels/panels.py. With a `rank`, two panels of floats hold a LoRA adapter that is not
// merged.
struct Panels {
  const char* weights;
  Index storage, outputs, inputs;
  const float *down, *up;
  Index rank;

  Index depth() const { return storage == kWords ? words_of(inputs) : inputs; }
  Index bytes() const {
    return round_up(outputs, kTileColumns) * depth() * (storage == kBf16 ? 2 : 4);
  }

  // `then` is called with parts of the rows of c: their first value, and their length.
  template <class Then = Idle>
  void multiply(In a, In addend, Out c, Index m, Then then = {}) const {
    if (finish_empty(addend, c, m, outputs, inputs)) return;
    static thread_local Scratch scratch;
    Out narrow{scratch.floats(m * rank), rank};
    if (rank)
      multiply_prepacked<float>({a, as_panels(down, inputs), kNothing, narrow, m, rank, inputs},
                                Idle{});
    std::function finish = [&](Region r) {
      Product lora{narrow, as_panels(up, rank), c, c, m, outputs, rank};
      if (rank) multiply_strip(lora.part(r.top, r.left, r.rows, r.columns));
      for (Index i = r.top; i < r.top + r.rows; i++) then(c[i] + r.left, r.columns);
    };
    auto by = [&](In left, auto* panels) {
      multiply_prepacked<std::decay_t<decltype(*panels)>>(
          {left, as_panels(panels, depth()), addend, c, m, outputs, depth()}, finish);
    };
    if (storage == kWords) return by(left_factor<true>(a, m, inputs), (const TwoTerms*)weights);
    storage == kBf16 ? by(a, (const Paired*)weights) : by(a, (const float*)weights);
  }
};

// As `matmul`, with `count` matrices and sizes[g] rows of a for each, or without `sizes` one.
inline void panel_matmul(const float* a, const Panels* first, const float* addend, float* c,
                         const int64_t* sizes, Index count, Index m, Index addend_row) {
  Panels b = *first;
  for (Index g = 0, row = 0; g < count; g++, b.weights += b.bytes()) {
    Index rows = sizes ? sizes[g] : m;
    b.multiply({a + row * b.inputs, b.inputs}, In{addend, addend_row}.from(row, 0),
               {c + row * b.outputs, b.outputs}, rows);
    row += rows;
  }
}
