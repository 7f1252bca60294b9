// The factors of a product in bf16. AVX-512, AMX and Arm all take two neighboring terms in one word
// of 32 bits, and add their products to a sum in fp32. So words take the place of floats.
#pragma once

#include "amx.h"
#include "threads.h"

#if defined(__AVX512BF16__) || defined(__ARM_FEATURE_BF16_VECTOR_ARITHMETIC)
constexpr bool kHasBf16 = true;
#else
constexpr bool kHasBf16 = false;
#endif

// What so many terms take.
inline Index words_of(Index k) { return round_up(divide_up(k, 2), kWordsAtOnce); }

// In the upper half: the nearest bf16, ties to even. A NaN stays one.
inline Bits rounded(Vec x) {
  Bits bits = (Bits)x;
  return x == x ? bits + 0x7FFF + (bits >> 16 & 1) : bits | 0x400000;
}

inline Vec in_words(Vec first, Vec second) {
  return (Vec)(rounded(first) >> 16 | (rounded(second) & 0xFFFF0000));
}

// Of the terms that lie in order in `low` and then `high`.
template <size_t... I>
Vec neighbors_in_words(Vec low, Vec high, std::index_sequence<I...>) {
  return in_words(shuffled<2 * I...>(low, high), shuffled<2 * I + 1 ...>(low, high));
}

// Each of the `rows` rows of `from` holds k terms.
template <class Float>
void join_along_rows(Strided<const Float> from, Out to, Index rows, Index k) {
  for (Index i = 0; i < rows; i++) {
    auto load = [&](Index at) {
      if (at + kLanes <= k) return Whole{at}.load(from[i]);
      return at < k ? Tail{at, k - at}.load(from[i]) : Vec{};
    };
    sweep(words_of(k), [&](auto place) {
      Vec low = load(2 * place.at), high = load(2 * place.at + kLanes);
      place.store(to[i], neighbors_in_words(low, high, std::make_index_sequence<kLanes>{}));
    });
  }
}

// Each of the k rows of `from` holds one term of n sums.
template <class Float>
void join_rows(Strided<const Float> from, Out to, Index k, Index n) {
  for (Index p = 0; p < 2 * words_of(k); p += 2)
    sweep(n, [&](auto place) {
      auto load = [&](Index row) { return row < k ? place.load(from[row]) : Vec{}; };
      place.store(to[p / 2], in_words(load(p), load(p + 1)));
    });
}

inline Out room_to_transpose(Index rows, Index columns) {
  static thread_local Scratch scratch;
  return {scratch.floats(rows * columns), columns};
}

// A left factor of [m, k] becomes [m, words].
inline void left_in_words(In a, Out to, Index m, Index k) {
  if (a.column == 1) return join_along_rows(a, to, m, k);
  Out turned = room_to_transpose(words_of(k), m);
  join_rows(a.transposed(), turned, k, m);
  copy(turned.transposed(), to, m, words_of(k));
}

// A right factor of [k, n] becomes [words, n].
template <class Float>
void right_in_words(Strided<const Float> b, Out to, Index k, Index n) {
  if (b.column == 1) return join_rows(b, to, k, n);
  Out turned = room_to_transpose(n, words_of(k));
  join_along_rows(b.transposed(), turned, n, k);
  copy(turned.transposed(), to, words_of(k), n);
}

// Room for the words of a left factor, with the further rows that a tile may read.
inline Out room_for_left(Scratch& scratch, Index m, Index k) {
  Index row = padded(words_of(k));
  return {scratch.floats((m + kRowsAtOnce<TwoTerms>)*row), row};
}

// As `multiply_small`, with both factors rounded to bf16.
inline void multiply_small_in_bf16(const Product& whole) {
  static thread_local Scratch for_left, for_panel;
  for (Index p = 0; p < whole.k; p += kDepth) {
    Product s = whole.slice(p, kDepth);
    Out left = room_for_left(for_left, s.m, s.k);
    Out panel{for_panel.floats(words_of(s.k) * kTileColumns), kTileColumns};
    left_in_words(s.a, left, s.m, s.k);
    ProductOf<TwoTerms> words{
        left, {(const TwoTerms*)panel.data, panel.row, 0}, s.addend, s.c, s.m, s.n, words_of(s.k)};
    for (Index j = 0; j < s.n; j += kTileColumns) {
      right_in_words(s.b.from(0, j), panel, s.k, std::min(kTileColumns, s.n - j));
      for (Index i = 0; i < s.m; i += kRowsAtOnce<TwoTerms>)
        tiles(words.part(i, j, kRowsAtOnce<TwoTerms>, kTileColumns));
    }
  }
}
