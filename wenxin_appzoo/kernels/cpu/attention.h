// Attention, a block of queries at a time. The backward pass computes the weights again, so
// nothing of the size of the square is ever kept.
#pragma once

#include "bf16.h"
#include "rowwise.h"

constexpr Index kQueries = 8 * kTileRows;

// A token's projection is `heads` queries, `groups` keys and `groups` values, each of `size`.
struct Heads {
  Index heads, groups, size, window;  // A query sees the last `window` keys, or with 0, all.
  float custom_scale;                 // Or 0.
  bool in_bf16 = false;
  void multiply(const Product& p, Index ahead = 0) const {
    in_bf16 ? multiply_small_in_bf16(p) : multiply_small(p, ahead);
  }
  Index width() const { return (heads + 2 * groups) * size; }
  Index key(Index group) const { return (heads + group) * size; }
  Index value(Index group) const { return (heads + groups + group) * size; }
  Index first_head(Index group) const { return group * heads / groups; }
  float scale() const { return custom_scale ? custom_scale : 1 / std::sqrt(float(size)); }
  Index first_key(Index end) const { return window > 0 && end > window ? end - window : 0; }
};

// The keys that a block of queries has weights for.
struct Span {
  Index first, seen;
};

// The last of `count` queries sees keys up to `end`. If `causal`, each earlier one ends one sooner.
// `keys` is [size, end], with room up to a whole vector.
inline Span weigh(const Heads& h, In queries, Index count, In keys, Index end, bool causal,
                  Out weights, Index ahead = 0) {
  auto end_of = [&](Index i) { return causal ? end - (count - 1 - i) : end; };
  Index first = h.first_key(end_of(0)) / kLanes * kLanes, seen = end - first;
  h.multiply(
      {queries, keys.from(0, first), kNothing, weights, count, round_up(seen, kLanes), h.size},
      ahead);
  for (Index i = 0; i < count; i++) {
    Index from = h.first_key(end_of(i)) - first, to = end_of(i) - first;
    std::fill_n(weights[i], from, 0.f);
    softmax(weights[i] + from, to - from, h.scale());
    std::fill(weights[i] + to, weights[i] + seen, 0.f);
  }
  return {first, seen};
}

// A row is a prefix and its branches, `per_row` parts in all, between consecutive `bounds`.
// Each part sees the first `forks` tokens of its row's prefix, and itself.
struct Packing {
  Heads h;
  In qkv;
  const Index *bounds, *forks;
  Index per_row;
  bool causal, first_only;
  float rate;
  Index seed;
};

// One part of one row, for one group of heads.
struct Part : Packing {
  Index row, group, prefix, start, shared, own, length, stride;

  Part(const Packing& packing, Index task)
      : Packing(packing), row(task / h.groups / per_row), group(task % h.groups) {
    Index part = task / h.groups % per_row;
    const Index* edges = bounds + row * per_row;
    prefix = edges[0], shared = forks[task / h.groups];
    start = edges[part], own = edges[part + 1] - start;
    length = shared + own, stride = padded(length);
  }

  // The keys or values that it sees, as [length, size] or [size, length].
  void gather(Index column, Out to) const {
    copy(qkv.from(prefix, column), to, shared, h.size);
    copy(qkv.from(start, column), to.from(shared, 0), own, h.size);
  }
  void gather_transposed(Index column, Out to) const {
    copy(qkv.from(prefix, column).transposed(), to, h.size, shared);
    copy(qkv.from(start, column).transposed(), to.from(0, shared), h.size, own);
  }
  Keep dropout_of(Index token, Index head) const {
    return {uint64_t(seed), token * h.heads + head, rate};
  }

  // Fills `weights`, then calls visit(head, first token, its row of the output, count, span).
  template <class Visit>
  void each_block(In keys, Out weights, Visit visit) const {
    Index asking = first_only ? std::min<Index>(own, 1) : own;
    for (Index head = h.first_head(group); head < h.first_head(group + 1); head++)
      for (Index i = 0; i < asking; i += kQueries) {
        Index count = std::min(kQueries, asking - i), end = causal ? shared + i + count : length;
        Span span = weigh(h, qkv.from(start + i, head * h.size), count, keys, end, causal, weights);
        visit(head, start + i, first_only ? row : start + i, count, span);
      }
  }

  // Room for a matrix. Each use has a slot of its own.
  static Out room(int slot, Index rows, Index columns) {
    static thread_local Scratch slots[7];
    return {slots[slot].floats(rows * columns), columns};
  }
};

inline void attend_forward(const Part& part, Out mixed) {
  const Heads& h = part.h;
  Out keys = part.room(0, h.size, part.stride), values = part.room(1, part.length, h.size);
  Out weights = part.room(2, kQueries, part.stride);
  part.gather_transposed(h.key(part.group), keys);
  part.gather(h.value(part.group), values);
  part.each_block(keys, weights, [&](Index head, Index token, Index out, Index count, Span span) {
    Index first = span.first, seen = span.seen;
    for (Index i = 0; part.rate && i < count; i++)
      sweep(seen, [&, keep = part.dropout_of(token + i, head)](auto p) {
        p.store(weights[i], p.load(weights[i]) * keep(first + p.at));
      });
    h.multiply({weights, values.from(first, 0), kNothing, mixed.from(out, head * h.size), count,
                h.size, seen});
  });
}

// Branches share their prefix, so its gradients go to `d_shared`, to be added in order later.
inline void attend_backward(const Part& part, In d_mixed, Out d_qkv, std::vector<float>& d_shared) {
  const Heads& h = part.h;
  Out keys = part.room(0, h.size, part.stride), key_rows = part.room(1, part.length, h.size);
  Out weights = part.room(2, kQueries, part.stride), slopes = part.room(3, kQueries, part.stride);
  Out values = part.room(4, h.size, part.stride);
  Out d_keys = part.room(5, part.length, h.size), d_values = part.room(6, part.length, h.size);
  part.gather_transposed(h.key(part.group), keys);
  part.gather(h.key(part.group), key_rows);
  part.gather_transposed(h.value(part.group), values);
  for (Out total : {d_keys, d_values}) std::fill_n(total.data, part.length * h.size, 0.f);
  part.each_block(keys, weights, [&](Index head, Index token, Index out, Index count, Span span) {
    Index first = span.first, seen = span.seen;
    In dy = d_mixed.from(out, head * h.size), queries = part.qkv.from(token, head * h.size);
    h.multiply(
        {dy, values.from(0, first), kNothing, slopes, count, round_up(seen, kLanes), h.size});
    for (Index i = 0; i < count; i++) {
      Keep keep = part.dropout_of(token + i, head);
      float *w = weights[i], *s = slopes[i], scale = h.scale();
      float mean =
          sum_over(seen, [&](auto p) { return p.load(w) * p.load(s) * keep(first + p.at); });
      sweep(seen, [&](auto p) {
        Vec kept = p.load(w) * keep(first + p.at);
        p.store(s, (kept * p.load(s) - p.load(w) * mean) * scale);
        p.store(w, kept);
      });
    }
    Out d_queries = d_qkv.from(token, head * h.size);
    Out d_k = d_keys.from(first, 0), d_v = d_values.from(first, 0);
    h.multiply({slopes, key_rows.from(first, 0), kNothing, d_queries, count, h.size, seen});
    h.multiply({slopes.transposed(), queries, d_k, d_k, seen, h.size, count});
    h.multiply({weights.transposed(), dy, d_v, d_v, seen, h.size, count});
  });
  Index shared = part.shared * h.size;
  copy(In(d_keys.from(part.shared, 0)), d_qkv.from(part.start, h.key(part.group)), part.own,
       h.size);
  copy(In(d_values.from(part.shared, 0)), d_qkv.from(part.start, h.value(part.group)), part.own,
       h.size);
  d_shared.assign(d_keys.data, d_keys.data + shared);
  d_shared.insert(d_shared.end(), d_values.data, d_values.data + shared);
}

inline void add_to_prefix(const Part& part, const float* from, Out d_qkv) {
  for (Index column : {part.h.key(part.group), part.h.value(part.group)})
    for (Index i = 0; i < part.shared; i++, from += part.h.size) {
      float* total = d_qkv[part.prefix + i] + column;
      sweep(part.h.size, [&](auto p) { p.store(total, p.load(total) + p.load(from)); });
    }
}

// `out` gets the mixed values, or with `d_mixed`, the gradient of `qkv`.
// The forks follow the bounds, in the same table.
inline void attend(const float* qkv, const float* d_mixed, float* out, const Index* bounds,
                   Index rows, Index per_row, Index heads, Index groups, Index size, Index window,
                   float scale, bool causal, bool first_only, float rate, Index seed,
                   bool in_bf16) {
  Heads h{heads, groups, size, causal ? window : 0, scale, in_bf16};
  const Index* forks = bounds + rows * per_row + 1;
  Packing packing{h, {qkv, h.width()}, bounds, forks, per_row, causal, first_only, rate, seed};
  Index tasks = rows * per_row * groups;
  if (!d_mixed)
    return in_parallel(tasks,
                       [&](Index task) { attend_forward({packing, task}, {out, heads * size}); });
  if (first_only) std::fill_n(out, bounds[rows] * h.width(), 0.f);  // The other queries had no say.
  // Each branch holds a gradient for the prefix that it sees, so many of them go in waves.
  Index wave = per_row > 3 ? 32 * groups : tasks;
  for (Index first = 0; first < tasks; first += wave) {
    Index count = std::min(wave, tasks - first);
    std::vector<std::vector<float>> d_shared(count);
    in_parallel(count, [&](Index i) {
      attend_backward({packing, first + i}, {d_mixed, heads * size}, {out, h.width()}, d_shared[i]);
    });
    in_parallel(groups, [&](Index group) {
      for (Index i = group; i < count; i += groups)
        add_to_prefix({packing, first + i}, d_shared[i].data(), {out, h.width()});
    });
  }
}

// `count` tokens from `start` continue a KV cache of `past`. kernels/kv_cache.py has its shapes.
struct Continuation {
  float *keys, *values;
  Index capacity, past, start, count;
};

// Some queries of a sequence: those of one head, or all of a lone token's that share a KV head,
// which then stand in for rows so that the cache is read once.
struct Queries {
  Index row, head, first, count;
};

// A query's result is the same to the last bit, however its sequence was cut into calls.
inline void attend_cached(const float* projected, float* out, const Index* table, Index rows,
                          Index layer, Index heads, Index groups, Index size, Index window,
                          float scale) {
  Heads h{heads, groups, size, window, scale};
  std::vector<Continuation> sequences(rows);
  std::memcpy(sequences.data(), table, rows * sizeof(Continuation));
  auto cache_of = [&](const Continuation& c, Index group) {
    Index offset = (layer * groups + group) * size * c.capacity;
    return std::pair{Out{c.keys + offset, c.capacity}, Out{c.values + offset, size}};
  };
  auto append = [&](const Continuation& c, Index group) {
    auto [keys, values] = cache_of(c, group);
    In qkv = In{projected, h.width()}.from(c.start, 0);
    copy(qkv.from(0, h.key(group)).transposed(), keys.from(0, c.past), size, c.count);
    copy(qkv.from(0, h.value(group)), values.from(c.past, 0), c.count, size);
  };
  std::vector<Queries> blocks, lone;
  std::vector<Index> longer;
  for (Index row = 0; row < rows; row++) {
    Index count = sequences[row].count, shared = heads / groups;
    if (count > 1) longer.push_back(row);
    for (Index head = 0; head < heads; head += count == 1 ? shared : 1)
      for (Index i = 0; i < count; i += kQueries)
        count == 1 ? lone.push_back({row, head, 0, shared})
                   : blocks.push_back({row, head, i, std::min(kQueries, count - i)});
  }
  blocks.insert(blocks.end(), lone.begin(), lone.end());  // The small tasks come last.
  in_parallel(longer.size() * groups,
              [&](Index task) { append(sequences[longer[task / groups]], task % groups); });
  in_parallel(blocks.size(), [&](Index task) {
    auto [row, head, start, count] = blocks[task];
    const Continuation& c = sequences[row];
    bool is_lone = c.count == 1;
    Index group = head / (heads / groups), token = c.start + start;
    if (is_lone) append(c, group);
    auto [keys, values] = cache_of(c, group);
    In queries{projected + token * h.width() + head * size, is_lone ? size : h.width()};
    Out mixed{out + (token * heads + head) * size, is_lone ? size : heads * size};
    Index end = c.past + (is_lone ? 1 : start + count);
    Out weights = Part::room(2, count, padded(end));
    Index first = weigh(h, queries, count, keys, end, !is_lone, weights, 2 * kTileColumns).first;
    // The sums break at fixed positions, wherever a window begins.
    for (Index from = first, to; from < end; from = to) {
      to = std::min(end, round_up(from + 1, kDepth));
      h.multiply({weights.from(0, from - first), values.from(from, 0),
                  from == first ? kNothing : In(mixed), mixed, count, size, to - from},
                 to < end ? kDepth * size : 0);
    }
  });
}
