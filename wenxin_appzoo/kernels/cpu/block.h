// A dense block in one call. For one new token, Python would cost as much as the products, and
// for short texts in a small encoder a fifth as much.
#pragma once

#include "attention.h"
#include "coded.h"
#include "panels.h"
#include "rowwise.h"

enum Storage { kFloats = -2, kBf16 = -1 };  // Or a Kind.

// A linear layer, in panels or in codes. See kernels/block.py.
struct Layer {
  const void* weights;
  const float *scales, *bias;
  Index storage, outputs, inputs;

  void apply(const float* x, const float* residual, float* y, Index rows) const {
    const float* addend = residual ? residual : bias;
    Index step = residual ? outputs : 0;
    if (storage < 0)
      return panel_matmul(x, weights, addend, y, nullptr, 1, rows, outputs, inputs, step,
                          storage == kBf16);
    coded_matmul(x, static_cast<const int8_t*>(weights), scales, addend, y, nullptr, 1, rows,
                 outputs, inputs, storage, false, step);
  }
};

// The kernels of `Block.forward`, in its order, so that the result is the same to the last bit.
inline void decoder_block(const float* hidden, float* out, float* scratch, const Index* table,
                          const float* attention_norm, const float* mlp_norm,
                          const float* query_norm, const float* key_norm, const float* cos,
                          const float* sin, const Index* caches, Index sequences, Index rows,
                          Index index, Index heads, Index groups, Index size, Index window,
                          float scale, bool interleaved, float epsilon) {
  Layer layers[4];
  std::memcpy(layers, table, sizeof layers);
  auto [qkv, attention_out, gate_up, down] = layers;
  Index width = qkv.inputs, widest = std::max({width, qkv.outputs, gate_up.outputs});
  float *a = scratch, *b = a + rows * widest, *attended = b + rows * widest;

  norm(hidden, attention_norm, nullptr, a, rows, width, epsilon);
  qkv.apply(a, nullptr, b, rows);
  if (query_norm) norm_heads(b, query_norm, key_norm, b, rows, heads, groups, size, epsilon);
  rotate(b, cos, sin, a, rows, qkv.outputs, heads + groups, size, interleaved, 1);
  attend_cached(a, b, caches, sequences, index, heads, groups, size, window, scale);
  attention_out.apply(b, hidden, attended, rows);
  norm(attended, mlp_norm, nullptr, a, rows, width, epsilon);
  gate_up.apply(a, nullptr, b, rows);
  swiglu(b, nullptr, a, rows, down.inputs);
  down.apply(a, attended, out, rows);
}

// The kernels of `EncoderBlock.forward`, with its matrices packed into panels.
// A norm's `weights` are its gain.
inline void encoder_block(const float* hidden, float* out, const Index* table, const Index* bounds,
                          Index sequences, Index heads, float epsilon) {
  Layer layers[6];
  std::memcpy(layers, table, sizeof layers);
  auto [qkv, attention_out, attention_norm, up, down, output_norm] = layers;
  Index rows = bounds[sequences], width = qkv.inputs;
  static thread_local Scratch for_wide, for_narrow;
  float* wide = for_wide.floats(rows * std::max(qkv.outputs, up.outputs));
  float* narrow = for_narrow.floats(rows * width);
  auto apply = [&](const Layer& layer, const float* x, float* y, bool activate = false) {
    auto then = [&](const auto& part) {
      for (Index i = 0; activate && i < part.m; i++)
        sweep(part.n, [&](auto p) {
          Vec z = p.load(part.c[i]);
          p.store(part.c[i], z * Normal(z).below);
        });
    };
    auto by = [&](auto* panels) {
      Index k = layer.inputs, n = layer.outputs;
      multiply_prepacked<std::decay_t<decltype(*panels)>>(
          {{x, k}, {panels, 0}, {layer.bias, 0}, {y, n}, rows, n, k}, then);
    };
    layer.storage == kBf16 ? by(static_cast<const Paired*>(layer.weights))
                           : by(static_cast<const float*>(layer.weights));
  };
  auto add_and_norm = [&](const Layer& norm, const float* residual, float* y, float* to) {
    each_row(rows, width, [&](Index row) {
      Index at = row * width;
      sweep(width, [&](auto p) { p.store(y + at, p.load(residual + at) + p.load(y + at)); });
      norm_row(y + at, static_cast<const float*>(norm.weights), norm.bias, to + at, width, epsilon);
    });
  };

  apply(qkv, hidden, wide);
  attend(wide, nullptr, narrow, bounds, sequences, 1, heads, heads, width / heads, 0, 0, false,
         false, 0, 0);
  apply(attention_out, narrow, out);
  add_and_norm(attention_norm, hidden, out, narrow);
  apply(up, narrow, wide, true);
  apply(down, wide, out);
  add_and_norm(output_norm, narrow, out, out);
}
