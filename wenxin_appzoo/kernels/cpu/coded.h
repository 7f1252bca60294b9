// Weight-only matmul, with weights in 4 to 8 bits. See kernels/quantized_weight.py.
#pragma once

#include <array>

#include "matmul.h"

typedef int32_t Ints __attribute__((vector_size(4 * kLanes)));

enum Kind { kInt8, kE4m3, kInt4, kNf4, kInt5, kInt6 };
constexpr Index kGroup = 64;
alignas(64) constexpr float kNormalFloats[16] = {
    -1.f,         -0.6961928f, -0.52507305f, -0.39491749f, -0.28444138f, -0.18477343f,
    -0.09105004f, 0.f,         0.0795803f,   0.1609302f,   0.2461123f,   0.33791524f,
    0.44070983f,  0.562617f,   0.72295684f,  1.f};

inline Vec as_floats(Ints x) { return __builtin_convertvector(x, Vec); }

inline Ints widened(const int8_t* bytes) {
#if defined(__AVX512F__)
  return (Ints)_mm512_cvtepi8_epi32(_mm_loadu_si128((const __m128i*)bytes));
#elif defined(__AVX2__) && !defined(LANES)
  return (Ints)_mm256_cvtepi8_epi32(_mm_loadl_epi64((const __m128i*)bytes));
#else
  int8_t narrow __attribute__((vector_size(kLanes)));
  std::memcpy(&narrow, bytes, sizeof narrow);
  return __builtin_convertvector(narrow, Ints);
#endif
}

inline Vec normal_floats(Ints index) {
#if defined(__AVX512F__)
  return _mm512_permutexvar_ps((__m512i)index, Whole{0}.load(kNormalFloats));
#elif defined(__AVX2__) && !defined(LANES)
  Vec low = _mm256_permutevar8x32_ps(Whole{0}.load(kNormalFloats), (__m256i)index);
  Vec high = _mm256_permutevar8x32_ps(Whole{8}.load(kNormalFloats), (__m256i)index);
  return index < 8 ? low : high;
#else
  Vec values{};
  for (int i = 0; i < kLanes; i++) values[i] = kNormalFloats[index[i]];
  return values;
#endif
}

// Each byte's bits, one to a lane; and then the same, doubled.
alignas(64) constexpr auto kSpreadBits = [] {
  std::array<int32_t, 2 * 256 * 8> lanes{};
  for (int i = 0; i < 2 * 256 * 8; i++) lanes[i] = (i / 8 >> i % 8 & 1) << i / (256 * 8);
  return lanes;
}();

// The bits from `at`, shifted left by 0 or 1. A lookup leaves the vector units to the products.
__attribute__((always_inline)) inline Ints plane_bits(const int8_t* plane, Index at, int shift) {
  if constexpr (kLanes > 8) {
    uint16_t word;
    std::memcpy(&word, plane + at / 8, sizeof word);
    return (Ints)((Bits{} + word) >> lane_numbers() & 1) << shift;
  }
  Ints bits;
  Index byte = shift * 256 + uint8_t(plane[at / 8]);
  std::memcpy(&bits, &kSpreadBits[byte * 8 + at % 8], sizeof bits);
  return bits;
}

// A matrix with a row for each output. Rows are padded to whole groups.
template <Kind kind>
struct Coded {
  static constexpr bool kNibbles = kind >= kInt4;
  static constexpr Index kPlanes = kind > kNf4 ? kind - kNf4 : 0;  // Bits below the upper four.
  static constexpr Index kHead = kNibbles ? kGroup / 2 : kGroup;   // A group's bytes before them.
  static constexpr Index kBytes = kHead + kPlanes * kGroup / 8;
  const int8_t* codes;
  const float* scales;
  Index groups;

  Coded from(Index row) const {
    return {codes + row * groups * kBytes, scales + row * (kNibbles ? groups : 1), groups};
  }
  float row_scale() const { return kNibbles ? 1 : *scales; }
  // Of the first row, and yet to be multiplied by its scale.
  __attribute__((always_inline)) Vec load(Index group, Index at) const {
    Ints v = widened(codes + group * kBytes + at % kHead);
    if constexpr (kind == kInt8) return as_floats(v);
    if constexpr (kind == kE4m3) {
      Ints size = v & 0x7F;
      Vec magnitude = size < 8 ? as_floats(size) * 0x1p-9f : (Vec)((size << 20) + (120 << 23));
      return (Vec)((Bits)magnitude | ((Bits)v & 0x80000000));
    }
    v = (at < kHead ? (Ints)((Bits)v << 28) >> 28 : v >> 4);
    v *= 1 << kPlanes;
    for (Index plane = 0; plane < kPlanes; plane++)
      v += plane_bits(codes + group * kBytes + kHead + plane * 8, at, kPlanes - 1 - plane);
    return (kind == kNf4 ? normal_floats(v + 8) : as_floats(v)) * scales[group];
  }
};

// As `dot_products`, for `n` outputs that lie `apart`. The rows of a are padded like those of b.
template <int Rows, int Columns, Kind kind>
void coded_dots(In a, Coded<kind> b, In addend, Out c, Index m, Index n, Index apart) {
  if constexpr (Rows > 1)
    if (m < Rows) return coded_dots<Rows - 1, Columns>(a, b, addend, c, m, n, apart);
  if constexpr (Columns > 1)
    if (n < Columns) return coded_dots<Rows, Columns - 1>(a, b, addend, c, m, n, apart);
  Vec sums[Rows][Columns] = {};
  for (Index group = 0; group < b.groups; group++) {
#pragma GCC unroll 6
    for (int j = 0; j < Columns; j++)
      __builtin_prefetch(b.from(j * apart).codes + group * b.kBytes + 1024, 0, 2);
#pragma GCC unroll 16
    for (Index at = 0; at < kGroup; at += kLanes)
#pragma GCC unroll 6
      for (int j = 0; j < Columns; j++) {
        Vec weights = b.from(j * apart).load(group, at);
        for (int i = 0; i < Rows; i++)
          sums[i][j] += Whole{group * kGroup + at}.load(a[i]) * weights;
      }
  }
#pragma GCC unroll 4
  for (int i = 0; i < Rows; i++)
#pragma GCC unroll 6
    for (Index j = 0; j < Columns; j++) {
      float start = addend.data ? addend[i][j * apart] : 0;
      c[i][j * apart] = multiply_add(sum(sums[i][j]), b.from(j * apart).row_scale(), start);
    }
}

// Few rows: no float matrix is made. The codes are read once, in several places at a time.
template <Kind kind>
void multiply_coded(In a, Coded<kind> b, In addend, Out c, Index m, Index n, Index k) {
  std::vector<float> padded(k % kGroup ? m * b.groups * kGroup : 0);
  if (!padded.empty()) {
    copy(a, {padded.data(), b.groups * kGroup}, m, k);
    a = {padded.data(), b.groups * kGroup};
  }
  Index share = round_up(divide_up(n, round_up(divide_up(n, 768), Pool::shared().size())), 6);
  in_parallel(divide_up(n, share), [&](Index task) {
    Index first = task * share, end = std::min(n, first + share);
    Index apart = divide_up(end - first, m == 1 ? 6 : 3);
    for (Index j = first; j < first + apart; j++)
      for (Index i = 0; i < m; i += 4)
        (m == 1 ? coded_dots<1, 6, kind>
                : coded_dots<4, 3, kind>)(a.from(i, 0), b.from(j), addend.from(i, j), c.from(i, j),
                                          m - i, divide_up(end - j, apart), apart);
  });
}

// Many rows: a piece at a time is decoded as it is packed. Pieces begin at whole vectors.
template <Kind kind>
struct Decoded {
  Coded<kind> b;
  bool backward;

  bool is_turned() const { return !backward; }
  In piece(Index p, Index j, Index k, Index n) const {
    return backward ? rows(p, k, j, n) : rows(j, n, p, k).transposed();
  }
  In rows(Index first, Index count, Index from, Index inputs) const {
    static thread_local Scratch scratch;
    Out values{scratch.floats(count * padded(inputs)), padded(inputs)};
    for (Index i = 0; i < count; i++) {
      Coded<kind> row = b.from(first + i);
      float scale = row.row_scale();
      for (Index group = from / kGroup; group * kGroup < from + inputs; group++)
#pragma GCC unroll 16
        for (Index at = 0; at < kGroup; at += kLanes)
          if (Index place = group * kGroup + at - from; place >= 0 && place < inputs)
            Whole{place}.store(values[i], row.load(group, at) * scale);
    }
    return values;
  }
};

template <Kind kind>
void coded_products(const float* a, const int8_t* codes, const float* scales, In addend, float* c,
                    const int64_t* sizes, Index count, Index n, Index k, bool backward,
                    bool in_bf16) {
  Index from = backward ? n : k, to = backward ? k : n;
  for (Index g = 0, row = 0; g < count; row += sizes[g++]) {
    auto b = Coded<kind>{codes, scales, divide_up(k, kGroup)}.from(g * n);
    In rows{a + row * from, from};
    Out results{c + row * to, to};
    if (finish_empty(addend, results, sizes[g], to, from)) continue;
    if (!backward && sizes[g] <= (kind == kInt8 ? 3 : 1) * kFewRows) {
      multiply_coded(rows, b, addend, results, sizes[g], n, k);
      continue;
    }
    Product whole{rows, kNothing, addend, results, sizes[g], to, from};
    Decoded<kind> values{b, backward};
    in_bf16 ? multiply_blocked<TwoTerms>(whole, values) : multiply_blocked<float>(whole, values);
  }
}

// `count` matrices of n outputs by k inputs, with sizes[g] rows of a each, or without `sizes` one
// with m. `backward` goes from outputs to inputs. The addend is as in `matmul`.
inline void coded_matmul(const float* a, const int8_t* codes, const float* scales,
                         const float* addend, float* c, const int64_t* sizes, Index count, Index m,
                         Index n, Index k, Index kind, bool backward, Index addend_row,
                         bool in_bf16) {
  constexpr std::array kinds{coded_products<kInt8>, coded_products<kE4m3>, coded_products<kInt4>,
                             coded_products<kNf4>,  coded_products<kInt5>, coded_products<kInt6>};
  kinds[kind](a, codes, scales, {addend, addend_row}, c, sizes ? sizes : &m, count, n, k, backward,
              in_bf16);
}
