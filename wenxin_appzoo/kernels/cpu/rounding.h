// Activations in 8 bits: the Hadamard transform, rounding, and an integer matmul.
#pragma once

#include <numeric>

#include "coded.h"

inline Vec clamped(Vec x, float limit) { return -larger(-larger(x, splat(-limit)), splat(-limit)); }

// Adding a large number and taking it away rounds to its last bit, ties to even.
inline Vec nearest_int8(Vec x) { return (clamped(x, 127) + 0x1.8p23f) - 0x1.8p23f; }

inline Vec nearest_e4m3(Vec x) {
  x = clamped(x, 448);
  Vec power = larger((Vec)((Bits)x & 0x7F800000), splat(0x1p-6f));
  Vec rounder = (Vec)(((Bits)power + (20 << 23)) | 0x400000);
  return (x + rounder) - rounder;
}

inline float largest_magnitude(const float* x, Index size) {
  Vec most{};
  sweep(size, [&](auto place) { most = larger(most, (Vec)((Bits)place.load(x) & 0x7FFFFFFF)); });
  return largest(most);
}

// Each `block` of x times the matrix of +1 and -1, and the largest magnitude in the result.
inline void hadamard(const float* x, float* y, float* most, Index size, Index block) {
  std::vector<float> of_pieces(divide_up(size, kPiece) + 1);
  each_piece(size, [&](Index start, Index length) {
    float* piece = std::copy_n(x + start, length, y + start) - length;
    for (Index step = 1; step < block; step *= 2)
      for (float* pair = piece; pair < piece + length; pair += 2 * step)
        for (Index i = 0; i < step; i++) {
          float first = pair[i], second = pair[i + step];
          pair[i] = first + second, pair[i + step] = first - second;
        }
    of_pieces[start / kPiece] = largest_magnitude(piece, length);
  });
  *most = *std::max_element(of_pieces.begin(), of_pieces.end());
}

inline void round_to(const float* x, float* y, Index size, float scale, Index kind) {
  each_piece(size, [&](Index start, Index length) {
    sweep(length, [&](auto place) {
      Vec scaled = place.load(x + start) / scale;
      place.store(y + start, (kind == kE4m3 ? nearest_e4m3(scaled) : nearest_int8(scaled)) * scale);
    });
  });
}

// Each lane adds the products of the few small numbers that it holds.
#if defined(__AVX512VNNI__)
using Small = int8_t;
constexpr int kOffset = 128;  // The left factor must be unsigned.
inline Ints add_dots(Ints sums, Ints a, Ints b) {
  return (Ints)_mm512_dpbusd_epi32((__m512i)sums, (__m512i)a, (__m512i)b);
}
#else
using Small = int16_t;
constexpr int kOffset = 0;
inline Ints add_dots(Ints sums, Ints a, Ints b) {
#if defined(__AVX512BW__)
  return sums + (Ints)_mm512_madd_epi16((__m512i)a, (__m512i)b);
#elif defined(__AVX2__) && !defined(LANES)
  return sums + (Ints)_mm256_madd_epi16((__m256i)a, (__m256i)b);
#elif defined(__x86_64__) && !defined(LANES)
  return sums + (Ints)_mm_madd_epi16((__m128i)a, (__m128i)b);
#else
  auto low = [](Ints x) { return (Ints)((Bits)x << 16) >> 16; };
  return sums + low(a) * low(b) + (a >> 16) * (b >> 16);
#endif
}
#endif
constexpr Index kInLane = 4 / sizeof(Small);

// Until a product is final, c holds its sums as integers.
struct Smalls : Word {
  static Vec add_products(Vec sums, Bits a, Bits b) {
    return (Vec)add_dots((Ints)sums, (Ints)a, (Ints)b);
  }
  static Vec add(Vec a, Vec b) { return (Vec)((Ints)a + (Ints)b); }
};

// Returns the scale. That is `scale`, or if it is 0, the one that fits the row.
inline float to_small(const float* row, Small* small, Index k, float scale) {
  scale = scale ? scale : largest_magnitude(row, k) / 127 + 1e-30f;
  sweep(k, [&](auto place) {
    typedef Small Narrow __attribute__((vector_size(sizeof(Small) * kLanes)));
    Ints whole = __builtin_convertvector(nearest_int8(place.load(row) / scale), Ints) + kOffset;
    Narrow narrow = __builtin_convertvector(whole, Narrow);
    std::memcpy(small + place.at, &narrow, sizeof narrow);
  });
  return scale + 0 * sum_over(k, [&](auto place) { return place.load(row); });  // A NaN stays.
}

// A right factor of `Smalls`, from codes with a row for each output.
struct Widened {
  Strided<const int8_t> codes;

  bool is_turned() const { return true; }
  In piece(Index p, Index j, Index k, Index n) const {
    static thread_local Scratch scratch;
    Out words{scratch.floats(n * padded(k)), padded(k)};
    for (Index i = 0; i < n; i++)
      std::copy_n(codes[j + i] + p * kInLane, k * kInLane, reinterpret_cast<Small*>(words[i]));
    return words.transposed();
  }
};

// a is rounded to int8, as `to_small` says, and multiplied exactly by the n rows of `codes`.
// `then` is called with finished parts of the rows of c: their first value, and their length.
template <class Then>
void multiply_int8(const float* a, const int8_t* codes, const float* scales, In addend, float* c,
                   Index m, Index n, Index k, float scale, Then then) {
  if (finish_empty(addend, {c, n}, m, n, k)) return;
  static thread_local Scratch scratch;
  Index width = round_up(k, kGroup), words = width / kInLane;
  Out small{scratch.floats(m * padded(words)), padded(words)};
  std::vector<float> row_scales(m), offsets(n);
  each_row(m, k, [&](Index i) { row_scales[i] = to_small(a + i * k, (Small*)small[i], k, scale); });
  each_row(kOffset ? n : 0, width, [&](Index j) {
    int32_t offset = kOffset * std::accumulate(codes + j * width, codes + (j + 1) * width, 0);
    std::memcpy(&offsets[j], &offset, sizeof offset);
  });
  auto finish = [&](Region r) {
    for (Index i = r.top, j = r.left; i < r.top + r.rows; i++) {
      sweep(r.columns, [&](auto p) {
        Vec product = as_floats((Ints)p.load(c + i * n + j) - (Ints)p.load(&offsets[j]));
        Vec start = addend.data ? p.load(addend[i] + j) : Vec{};
        p.store(c + i * n + j, start + product * row_scales[i] * p.load(scales + j));
      });
      then(c + i * n + j, r.columns);
    }
  };
  multiply_blocked<Smalls>({small, kNothing, kNothing, {c, n}, m, n, words},
                           Widened{{codes, width}}, {}, finish);
}

inline void int8_matmul(const float* a, const int8_t* codes, const float* scales,
                        const float* addend, float* c, Index m, Index n, Index k, float scale,
                        Index addend_row) {
  multiply_int8(a, codes, scales, {addend, addend_row}, c, m, n, k, scale, Idle{});
}
