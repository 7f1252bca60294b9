// Operations on each token by itself, and their gradients. Each is one pass over memory.
#pragma once

#include "threads.h"

// Dropout's factors for one row, as a hash of the seed and the index: no mask is ever stored.
class Keep {
 public:
  Keep(uint64_t seed, Index row, float rate)
      : limit_(rate * (0x1p32 - 1)), factor_(rate < 1 ? 1 / (1 - rate) : 0) {
    key_ = seed + 0x9e3779b97f4a7c15 * (row + 1);  // SplitMix64
    key_ = (key_ ^ key_ >> 30) * 0xbf58476d1ce4e5b9;
    key_ = (key_ ^ key_ >> 27) * 0x94d049bb133111eb;
    key_ ^= key_ >> 31;
  }
  Vec operator()(Index at) const {
    if (!limit_) return splat(1);
    Bits draws = mix(mix(lane_numbers() + uint32_t(at + key_)) ^ uint32_t(key_ >> 32));
    return draws >= limit_ ? splat(factor_) : Vec{};
  }

 private:
  static Bits mix(Bits x) {  // The last step of MurmurHash3.
    x = (x ^ x >> 16) * 0x85ebca6b;
    x = (x ^ x >> 13) * 0xc2b2ae35;
    return x ^ x >> 16;
  }
  uint64_t key_;
  uint32_t limit_;
  float factor_;
};

inline void dropout(const float* x, float* y, Index size, float rate, Index seed) {
  each_piece(size, [&](Index start, Index length) {
    Keep keep(seed, start, rate);
    sweep(length, [&](auto p) { p.store(y + start, p.load(x + start) * keep(p.at)); });
  });
}

// The standard normal distribution at x, by Abramowitz and Stegun's 26.2.17.
struct Normal {
  Vec density, below;
  explicit Normal(Vec x) : density(0.39894228f * exp(-0.5f * x * x)) {
    Vec t = 1 / (1 + 0.2316419f * larger(x, -x)), tail{};
    for (float term : {1.330274429f, -1.821255978f, 1.781477937f, -0.356563782f, 0.319381530f})
      tail = (tail + term) * t;
    below = x < 0 ? density * tail : 1 - density * tail;
  }
};

// With `dy`, the gradient.
inline void gelu(const float* input, const float* dy, float* out, Index size) {
  each_piece(size, [&](Index start, Index length) {
    sweep(length, [&](auto p) {
      Vec x = p.load(input + start);
      auto [density, below] = Normal(x);
      p.store(out + start, dy ? p.load(dy + start) * (below + x * density) : x * below);
    });
  });
}

// A row of x is `width` gates, then `width` values. With `dy`, the gradient.
// The activation is x sigmoid(u): u = x for SiLU, and an odd cubic for GELU's tanh form.
template <bool Gelu>
void gated(const float* x, const float* dy, float* out, Index rows, Index width) {
  each_row(rows, width, [&](Index row) {
    Index narrow = row * width, wide = 2 * narrow;
    sweep(width, [&](auto p) {
      Vec gate = p.load(x + wide), up = p.load(x + wide + width);
      constexpr float kLinear = 1.5957691216f, kCubic = kLinear * 0.044715f;  // sqrt(8 / pi)
      Vec u = Gelu ? gate * (kLinear + kCubic * gate * gate) : gate;
      Vec sigmoid = 1 / (1 + exp(-u)), active = gate * sigmoid;
      if (!dy) return p.store(out + narrow, active * up);
      Vec steep = Gelu ? active * (kLinear + 3 * kCubic * gate * gate) : active;
      p.store(out + wide, p.load(dy + narrow) * up * (sigmoid + steep * (1 - sigmoid)));
      p.store(out + wide + width, p.load(dy + narrow) * active);
    });
  });
}
constexpr auto swiglu = gated<false>, geglu = gated<true>;

// LayerNorm takes the mean away and has a bias. RMSNorm does neither.
struct Standardized {
  const float* x;
  float mean = 0, scale = 1;
  Standardized(const float* x, Index width, float epsilon, bool centered) : x(x) {
    if (centered) mean = sum_over(width, [&](auto p) { return p.load(x); }) / width;
    float squares = sum_over(width, [&](auto p) { return at(p) * at(p); });
    scale = 1 / std::sqrt(squares / width + epsilon);
  }
  template <class Place>
  Vec at(Place p) const {
    return (p.load(x) - mean) * scale;
  }
};

inline void norm_row(const float* x, const float* weight, const float* bias, float* y, Index width,
                     float epsilon) {
  Standardized z(x, width, epsilon, bias);
  sweep(width,
        [&](auto p) { p.store(y, z.at(p) * p.load(weight) + (bias ? p.load(bias) : Vec{})); });
}

// `d_weight`, if wanted, gets the row's share of the weight's gradient, or with `Add`, gains it.
template <bool Add>
void norm_row_backward(const float* x, const float* weight, const float* dy, float* dx,
                       float* d_weight, Index width, float epsilon, bool centered) {
  Standardized z(x, width, epsilon, centered);
  auto dz = [&](auto p) { return p.load(dy) * p.load(weight); };
  float mean = centered ? sum_over(width, dz) / width : 0;
  float along = sum_over(width, [&](auto p) { return dz(p) * z.at(p); }) / width;
  sweep(width, [&](auto p) {
    p.store(dx, (dz(p) - mean - z.at(p) * along) * z.scale);
    if (!d_weight) return;
    Vec share = p.load(dy) * z.at(p);
    p.store(d_weight, Add ? p.load(d_weight) + share : share);
  });
}

inline void norm(const float* x, const float* weight, const float* bias, float* y, Index rows,
                 Index width, float epsilon) {
  each_row(rows, width, [&](Index row) {
    norm_row(x + row * width, weight, bias, y + row * width, width, epsilon);
  });
}

// `d_weights`, if wanted, gets each row's share of the weight's gradient.
inline void norm_backward(const float* x, const float* weight, const float* dy, float* dx,
                          float* d_weights, Index rows, Index width, float epsilon, bool centered) {
  each_row(rows, width, [&](Index row) {
    Index at = row * width;
    norm_row_backward<false>(x + at, weight, dy + at, dx + at, d_weights ? d_weights + at : nullptr,
                             width, epsilon, centered);
  });
}

// RMSNorm of a row's `heads` queries and `groups` keys. Its `groups` values pass. `y` may be `x`.
inline void norm_heads(const float* x, const float* query_weight, const float* key_weight, float* y,
                       Index rows, Index heads, Index groups, Index size, float epsilon) {
  Index width = (heads + 2 * groups) * size;
  each_row(rows, width, [&](Index row) {
    Index at = row * width;
    for (Index head = 0; head < heads + groups; head++, at += size)
      norm_row(x + at, head < heads ? query_weight : key_weight, nullptr, y + at, size, epsilon);
    if (y != x) std::copy_n(x + at, groups * size, y + at);
  });
}

// `d_weights` gets each row's share of the two weights' gradients, side by side.
inline void norm_heads_backward(const float* x, const float* query_weight, const float* key_weight,
                                const float* dy, float* dx, float* d_weights, Index rows,
                                Index heads, Index groups, Index size, float epsilon) {
  Index width = (heads + 2 * groups) * size;
  each_row(rows, width, [&](Index row) {
    Index at = row * width;
    float* shares = d_weights + row * 2 * size;
    std::fill_n(shares, 2 * size, 0.f);
    for (Index head = 0; head < heads + groups; head++, at += size)
      norm_row_backward<true>(x + at, head < heads ? query_weight : key_weight, dy + at, dx + at,
                              head < heads ? shares : shares + size, size, epsilon, false);
    std::copy_n(dy + at, groups * size, dx + at);
  });
}

// RoPE: rotates the first `turned` heads of each row, forward or back, and copies the others.
inline void rotate(const float* input, const float* cosines, const float* sines, float* output,
                   Index rows, Index width, Index turned, Index size, bool interleaved,
                   float direction) {
  each_row(rows, width, [&](Index row) {
    const float *x = input + row * width, *cos = cosines + row * size / 2,
                *sin = sines + row * size / 2;
    float* y = output + row * width;
    auto turn = [&](Index a, Index b, Index pair) {
      float first = x[a], second = x[b], c = cos[pair], s = direction * sin[pair];
      y[a] = first * c - second * s, y[b] = second * c + first * s;
    };
    for (Index head = 0; head < turned * size; head += size) {
      if (interleaved)
        for (Index i = 0; i < size / 2; i++) turn(head + 2 * i, head + 2 * i + 1, i);
      else
        for (Index i = 0; i < size / 2; i++) turn(head + i, head + size / 2 + i, i);
    }
    std::copy(x + turned * size, x + width, y + turned * size);
  });
}

// In place, of scores times a positive `scale`. Returns the logarithm of the denominator.
inline double softmax(float* scores, Index width, float scale) {
  Vec highest = splat(-INFINITY);
  sweep(width, [&](auto p) { highest = larger(highest, p.beyond_end(p.load(scores), -INFINITY)); });
  float top = largest(highest), total = sum_over(width, [&](auto p) {
                                  Vec weight = exp((p.load(scores) - top) * scale);
                                  p.store(scores, weight);
                                  return weight;
                                });
  sweep(width, [&, factor = 1 / total](auto p) { p.store(scores, p.load(scores) * factor); });
  return double(top) * scale + std::log(total);
}

// Gives each target's log-probability, and leaves in `logits` the probabilities less 1 at it.
inline void score_targets(float* logits, const Index* targets, float* picked, Index rows,
                          Index width) {
  each_row(rows, width, [&](Index row) {
    float *scores = logits + row * width, logit = scores[targets[row]];
    picked[row] = logit - softmax(scores, width, 1);
    scores[targets[row]] -= 1;
  });
}
