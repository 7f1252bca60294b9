// Matmul of many rows. All threads pack a block of b, and then share out the rows of a.
#pragma once

#include "bf16.h"

// A block of b takes half of a small L2 cache. Under AVX2 the L3 cache keeps up, and
// with many rows a larger block is a twelfth faster, since a and c pass by less often.
constexpr Index kBlockFloats = kLanes == 16 ? 1 << 17 : 1 << 16;
constexpr Index kLargeBlockFloats = kLanes == 8 ? 1 << 19 : kBlockFloats, kManyRows = 256;
constexpr Index kBlockDepth = kLanes == 8 ? 768 : 512;

// The size of each part, if they are to be equal, at most about `most`, and multiples of `step`.
inline Index equal_share(Index whole, Index most, Index step) {
  return round_up(divide_up(whole, divide_up(whole, most)), step);
}
inline Index block_depth(Index k) { return equal_share(k, kBlockDepth, 16); }
inline Index block_columns(Index m, Index n, Index depth) {
  Index floats = m < kManyRows ? kBlockFloats : kLargeBlockFloats;
  return equal_share(n, std::min<Index>(floats / depth, 1024), kTileColumns);
}

// One block would not keep many threads busy.
inline Index blocks_together(Index columns) {
  return columns * divide_up(Pool::shared().size(), 2);
}

// A matrix of k rows that lies as panels of [k, kTileColumns]. Enter it only at a panel's edge.
template <class Weight>
Strided<Weight> as_panels(Weight* data, Index k) {
  return {data, kTileColumns, k};
}

// A strip of rows is one task. They are small, so that a slow thread holds no other up.
template <class Weight>
constexpr Index kStripRows = round_up(24, kRowsAtOnce<Weight>);

// Each tile's rows of a stay in the L1 cache while the panels pass, and the next are fetched.
template <class Weight>
void multiply_strip(const ProductOf<Weight>& strip) {
  constexpr Index kRows = kRowsAtOnce<Weight>;
  Index share = round_up(divide_up(strip.k, divide_up(strip.n, kTileColumns)), 16);
  for (Index i = 0; i < strip.m; i += kRows)
    for (Index j = 0, fetched = 0; j < strip.n; j += kTileColumns, fetched += share) {
      if (fetched < strip.k) fetch(strip.a.from(i + kRows, fetched), kRows, share);
      tiles(strip.part(i, j, kRows, kTileColumns));
    }
}

// A task's part of c. A product calls `then` with each, once it is final and while it is in the
// cache.
struct Region {
  Index top, left, rows, columns;
  Region moved(Index i, Index j) const { return {top + i, left + j, rows, columns}; }
};

// With b in panels.
template <class Weight, class Then>
void multiply_strips(const ProductOf<Weight>& whole, Index columns, Then then) {
  Index down = divide_up(whole.m, kStripRows<Weight>), wanted = 4 * Pool::shared().size();
  columns = equal_share(columns, divide_up(columns, divide_up(wanted, down)), kTileColumns);
  in_parallel(down * divide_up(whole.n, columns), [&](Index task) {
    Index i = task % down * kStripRows<Weight>, j = task / down * columns;
    auto strip = whole.part(i, j, kStripRows<Weight>, columns);
    multiply_strip(strip);
    then(Region{i, j, strip.m, strip.n});
  });
}

// `down` times `up`, which is added to b as it is packed: a LoRA adapter.
struct LowRank {
  In down = kNothing, up = kNothing;
  Index rank = 0;

  LowRank from(Index p, Index j) const { return {down.from(p, 0), up.from(0, j), rank}; }
  void add_to(Out panel, Index k, Index n) const {
    static thread_local Scratch scratch;
    Out right{scratch.floats(rank * kTileColumns), kTileColumns};
    copy(up, right, rank, n);
    multiply_small({down, right, panel, panel, k, n, rank});
  }
};

// A right factor of [k, n] in memory. `Coded` is the other kind that can be packed.
template <class Weight>
struct Stored {
  Strided<const Weight> b;

  bool is_turned() const { return b.column != 1; }
  Strided<const Weight> piece(Index p, Index j, Index k, Index) const {
    if (!is_turned()) fetch(b.from(p, j + 4 * kTileColumns), k, kTileColumns);
    return b.from(p, j);
  }
};

// A block of b goes into panels of floats or of words. Each task reads in the order of b's memory.
template <bool InBf16, class Right>
void pack(const Right& b, LowRank change, Index top, Index left, Index k, Index n, Out panels) {
  Index height = b.is_turned() ? k : 32, width = b.is_turned() ? kTileColumns : n;
  in_parallel(divide_up(k, height) * divide_up(n, width), [&](Index task) {
    Index p = b.is_turned() ? 0 : task * height, first = b.is_turned() ? task * width : 0;
    for (Index j = first; j < first + width; j += kTileColumns) {
      Index rows = std::min(height, k - p), columns = std::min(kTileColumns, n - j);
      Out panel{panels.from(InBf16 ? p / 2 : p, j).data, kTileColumns};
      auto piece = b.piece(top + p, left + j, rows, columns);
      InBf16 ? right_in_words(piece, panel, rows, columns) : copy(piece, panel, rows, columns);
      if (change.rank) change.from(top + p, left + j).add_to(panel, rows, columns);
    }
  });
}

// A left factor as the tiles want it: in words, or else with each row's terms side by side.
template <bool InBf16>
In left_factor(In a, Index m, Index k) {
  if (!InBf16 && a.column == 1) return a;
  static thread_local Scratch scratch;
  Out to = InBf16 ? room_for_left(scratch, m, k) : Out{scratch.floats(m * padded(k)), padded(k)};
  Index height = a.column == 1 ? 16 : 256, depth = a.column == 1 ? k : 32;
  Index down = divide_up(m, height);
  in_parallel(down * divide_up(k, depth), [&](Index task) {
    Index i = task % down * height, p = task / down * depth;
    Index rows = std::min(height, m - i), terms = std::min(depth, k - p);
    if (a.column != 1) fetch(a.from(i, p).transposed(), terms, rows);
    if (InBf16)
      left_in_words(a.from(i, p), to.from(i, p / 2), rows, terms);
    else
      copy(a.from(i, p), to.from(i, p), rows, terms);
  });
  return to;
}

// `b` takes the place of that in `whole`, and goes into panels of `Packed`.
template <class Packed, class Right, class Then = Idle>
void multiply_blocked(const Product& whole, const Right& b, LowRank change = {}, Then then = {}) {
  constexpr bool kRounds = std::is_same_v<Packed, TwoTerms>;
  static thread_local Scratch scratch;
  Index depth = block_depth(kRounds ? words_of(whole.k) : whole.k), terms = depth << kRounds;
  Index columns = block_columns(whole.m, whole.n, depth), together = blocks_together(columns);
  float* panels = scratch.floats(depth * std::min(together, round_up(whole.n, kTileColumns)));
  // The packed rows of a stay with this thread, and a vocabulary's would take hundreds of MB.
  Index rows = equal_share(whole.m, 4096, kStripRows<Packed>);
  for (Index i = 0; i < whole.m; i += rows)
    for (Index p = 0; p < whole.k; p += terms) {
      Product slice = whole.part(i, 0, rows, whole.n).slice(p, terms);
      In left = left_factor<kRounds>(slice.a, slice.m, slice.k);
      Index k = kRounds ? words_of(slice.k) : slice.k;
      for (Index j = 0; j < whole.n; j += together) {
        Product block = slice.part(0, j, slice.m, together);
        pack<kRounds>(b, change, p, j, block.k, block.n, as_panels(panels, k));
        auto right = as_panels((const Packed*)panels, k);
        auto finish = [&](Region r) { p + terms < whole.k ? void() : then(r.moved(i, j)); };
        multiply_strips<Packed>({left, right, block.addend, block.c, block.m, block.n, k}, columns,
                                finish);
      }
    }
}
