// Dense blocks in one call. For one new token, Python would cost as much as the products, and
// for short texts in a small encoder a fifth as much. kernels/block.py writes these structs.
#pragma once

#include "attention.h"
#include "panels.h"
#include "rounding.h"
#include "rowwise.h"

// With a `storage` that is a Kind, the weights are codes, and have `scales`.
struct Linear : Panels {
  const float *scales, *bias;

  // In an encoder, codes are of int8, and each token is rounded to that too.
  template <class Then = Idle>
  void encode(const float* x, float* y, Index rows, Then then = {}) const {
    if (storage < 0) return multiply({x, inputs}, {bias, 0}, {y, outputs}, rows, then);
    multiply_int8(x, (const int8_t*)weights, scales, {bias, 0}, y, rows, outputs, inputs, 0, then);
  }

  void apply(const float* x, const float* residual, float* y, Index rows) const {
    In addend{residual ? residual : bias, residual ? outputs : 0};
    if (storage < 0) return multiply({x, inputs}, addend, {y, outputs}, rows);
    coded_matmul(x, (const int8_t*)weights, scales, addend.data, y, nullptr, 1, rows, outputs,
                 inputs, storage, false, addend.row, false);
  }
};

struct DecoderBlock {
  Linear qkv, attention_out, gate_up, down;
  const float *attention_norm, *mlp_norm, *query_norm, *key_norm;
  Index index, window;
};

// The kernels of `DecoderBlock.forward`, in its order, so the result is the same to the last bit.
inline void decoder_blocks(const float* hidden, float* out, float* scratch, Index widest,
                           const DecoderBlock* blocks, Index count, const float* cos,
                           const float* sin, const Index* caches, Index sequences, Index rows,
                           Index heads, Index groups, Index size, float scale, bool interleaved,
                           float epsilon) {
  float *a = scratch, *b = a + rows * widest, *attended = b + rows * widest;
  for (const DecoderBlock* it = blocks; it < blocks + count; it++, hidden = out) {
    Index width = it->qkv.inputs;
    norm(hidden, it->attention_norm, nullptr, a, rows, width, epsilon);
    it->qkv.apply(a, nullptr, b, rows);
    if (it->query_norm)
      norm_heads(b, it->query_norm, it->key_norm, b, rows, heads, groups, size, epsilon);
    rotate(b, cos, sin, a, rows, it->qkv.outputs, heads + groups, size, interleaved, 1);
    attend_cached(a, b, caches, sequences, it->index, heads, groups, size, it->window, scale);
    it->attention_out.apply(b, hidden, attended, rows);
    norm(attended, it->mlp_norm, nullptr, a, rows, width, epsilon);
    it->gate_up.apply(a, nullptr, b, rows);
    swiglu(b, nullptr, a, rows, it->down.inputs);
    it->down.apply(a, attended, out, rows);
  }
}

struct EncoderBlock {
  Linear qkv, attention_out, up, down;
  const float *attention_gain, *attention_bias, *output_gain, *output_bias;
};

// The kernels of `EncoderBlock.forward`.
inline void encoder_block(const float* hidden, float* out, const EncoderBlock* block,
                          const Index* bounds, Index sequences, Index heads, float epsilon) {
  const auto& [qkv, attention_out, up, down, gain1, bias1, gain2, bias2] = *block;
  Index rows = bounds[sequences], width = qkv.inputs;
  static thread_local Scratch for_wide, for_narrow;
  float* wide = for_wide.floats(rows * std::max(qkv.outputs, up.outputs));
  float* narrow = for_narrow.floats(rows * width);
  auto activate = [](float* x, Index length) {
    sweep(length, [&](auto p) { p.store(x, p.load(x) * Normal(p.load(x)).below); });
  };
  auto add_and_norm = [&](const float* residual, const float* gain, const float* bias, float* to) {
    each_row(rows, width, [&](Index row) {
      Index at = row * width;
      sweep(width, [&](auto p) { p.store(out + at, p.load(residual + at) + p.load(out + at)); });
      norm_row(out + at, gain, bias, to + at, width, epsilon);
    });
  };

  qkv.encode(hidden, wide, rows);
  attend(wide, nullptr, narrow, bounds, sequences, 1, heads, heads, width / heads, 0, 0, false,
         false, 0, 0, qkv.storage == kWords);
  attention_out.encode(narrow, out, rows);
  add_and_norm(hidden, gain1, bias1, narrow);
  up.encode(narrow, wide, rows, activate);
  down.encode(wide, out, rows);
  add_and_norm(narrow, gain2, bias2, out);
}
