// Training's ops on each row, in one pass over memory each. Arithmetic is in float32. Backward
// recomputes what it needs from the inputs, so forward saves nothing.
#include <cmath>

#include "kernels/train_common.h"
#include "kernels/train_dense.h"

namespace unpad::train {
using namespace simd;
using namespace simd::training;

namespace {

constexpr int64_t kTaskElements = 1 << 15;

typedef uint16_t Bf16 __attribute__((vector_size(sizeof(F32) / 2)));

// `width` columns of one row. Reads past them give `fill`, and writes are dropped.
class Row {
 public:
  Row(Activations all, int64_t row, int64_t column, int64_t width)
      : data_((char*)all.data + (row * all.stride + column) * (all.bf16 ? 2 : 4)),
        width_(width),
        bf16_(all.bf16) {}

  UNPAD_INLINE F32 get(int64_t at, float fill = 0) const {
    if (!bf16_) return load_partial((float*)data_ + at, width_ - at, fill);
    Bf16 bits{};
    if (width_ - at >= kLanes) return widen(load<Bf16>(data_ + 2 * at));
    std::memcpy(&bits, data_ + 2 * at, 2 * (width_ - at));
    return lane_indices() < int(width_ - at) ? widen(bits) : splat(fill);
  }

  UNPAD_INLINE void set(int64_t at, F32 x) const {
    if (!bf16_) return store_partial((float*)data_ + at, x, width_ - at);
    const U32 rounded = x == x ? (U32)x + 0x7fff + ((U32)x >> 16 & 1) : U32{} + 0x7fc00000;
    const Bf16 bits = __builtin_convertvector(rounded >> 16, Bf16);
    if (width_ - at >= kLanes) return store(data_ + 2 * at, bits);
    std::memcpy(data_ + 2 * at, &bits, 2 * (width_ - at));
  }

 private:
  static UNPAD_INLINE F32 widen(Bf16 bits) {
    return (F32)(__builtin_convertvector(bits, U32) << 16);
  }

  char* const data_;
  const int64_t width_;
  const bool bf16_;
};

int64_t task_rows(RowShape shape) {
  return ceil_div(kTaskElements, std::max<int64_t>(1, shape.columns));
}

// Calls body(row, task).
template <class Body>
void for_each_row(RowShape shape, const OmpPool& pool, const Body& body) {
  const int64_t each = task_rows(shape);
  pool.run(ceil_div(shape.rows, each), [&](int64_t task, int) {
    for (int64_t row = task * each; row < std::min(shape.rows, (task + 1) * each); ++row)
      body(row, task);
  });
}

// Both activations are x * sigmoid(u(x)).
template <bool kGelu>
void gate_row(const GateTensors& all, int64_t row, int64_t width) {
  constexpr float kLinear = 1.59576912f, kCubic = 0.0713548163f;
  const auto sigmoid_of = [](F32 x) {
    return sigmoid(kGelu ? x * fma(x * x, splat(kCubic), splat(kLinear)) : x);
  };
  const Row gates(all.gate, row, 0, width), x(all.x, row, 0, width);
  if (!all.dy) {
    const Row y(all.y, row, 0, width);
    for (int64_t at = 0; at < width; at += kLanes) {
      const F32 gate = gates.get(at);
      y.set(at, gate * x.get(at) * sigmoid_of(gate));
    }
    return;
  }
  const Row dys(all.dy, row, 0, width), dgate(all.dgate, row, 0, width), dx(all.dx, row, 0, width);
  for (int64_t at = 0; at < width; at += kLanes) {
    const F32 gate = gates.get(at), share = sigmoid_of(gate), dy = dys.get(at);
    const F32 inner = kGelu ? gate * fma(gate * gate, splat(3 * kCubic), splat(kLinear)) : gate;
    dgate.set(at, dy * x.get(at) * silu_derivative(inner, share));
    dx.set(at, dy * gate * share);
  }
}

// The exponentials are summed in blocks: a float32 sum of a whole vocabulary would drift.
template <bool kCapped>
void cross_entropy_row(const CrossEntropyTensors& all, int64_t row, int64_t width) {
  constexpr int64_t kBlock = 64 * kLanes;
  const float cap = all.cap;
  const Row logits(all.logits, row, 0, width), chosen(all.logits, row, all.targets[row], 1);
  const auto capped = [&](F32 x) {
    return kCapped ? fma(sigmoid(x * (2 / cap)), splat(2 * cap), splat(-cap)) : x;
  };
  const auto slope = [&](F32 z) {
    return kCapped ? fma(z * z, splat(-1 / (cap * cap)), splat(1)) : splat(1);
  };

  F32 highest = splat(-kInfinity);
  for (int64_t at = 0; at < width; at += kLanes) highest = max(logits.get(at, -kInfinity), highest);
  highest = capped(broadcast_max(highest));
  double sum = 0;
  for (int64_t first = 0; first < width; first += kBlock) {
    F32 sums{};
    for (int64_t at = first; at < std::min(width, first + kBlock); at += kLanes) {
      const F32 term = exp_below_88(capped(logits.get(at)) - highest);
      sums += width - at >= kLanes ? term : lane_indices() < int(width - at) ? term : F32{};
    }
    sum += reduce_sum(sums);
  }
  const F32 target = capped(chosen.get(0));
  const double loss = std::log(sum) + (highest[0] - target[0]);
  all.losses[row] = loss;
  if (!all.dlosses) return;

  const float share = all.dlosses[row] / sum;
  for (int64_t at = 0; at < width; at += kLanes) {
    const F32 z = capped(logits.get(at));
    logits.set(at, exp_below_88(z - highest) * (slope(z) * share));
  }
  chosen.set(0, slope(target) * float(all.dlosses[row] * std::expm1(-loss)));
}

}  // namespace

template <>
void rms_norm<kIsa>(RowShape shape, int64_t group, float eps, const RmsNormTensors& all,
                    const OmpPool& pool) {
  const int64_t tasks = all.dweight ? ceil_div(shape.rows, task_rows(shape)) : 0;
  std::vector<float> sums(tasks * shape.columns);
  for_each_row(shape, pool, [&](int64_t row, int64_t task) {
    for (int64_t column = 0, width = group; column < shape.columns; column += width) {
      const Row x(all.x, row, column, width);
      const auto weight = [&, from = all.weight + column](int64_t at) {
        return load_partial(from + at, width - at);
      };
      F32 squares{};
      for (int64_t at = 0; at < width; at += kLanes) squares = fma(x.get(at), x.get(at), squares);
      const float scale = 1 / std::sqrt(reduce_sum(squares) / width + eps);
      if (!all.dy) {
        const Row y(all.y, row, column, width);
        for (int64_t at = 0; at < width; at += kLanes) y.set(at, x.get(at) * scale * weight(at));
        continue;
      }
      const Row dy(all.dy, row, column, width), dx(all.dx, row, column, width);
      float* const sum = tasks ? sums.data() + task * shape.columns + column : nullptr;
      F32 dy_dot_y{};
      for (int64_t at = 0; at < width; at += kLanes) {
        const F32 dweight = dy.get(at) * (x.get(at) * scale);
        dy_dot_y = fma(dweight, weight(at), dy_dot_y);
        if (sum) store_partial(sum + at, load_partial(sum + at, width - at) + dweight, width - at);
      }
      const F32 correction = broadcast_sum(dy_dot_y) * (-scale / width);
      for (int64_t at = 0; at < width; at += kLanes)
        dx.set(at, fma(x.get(at), correction, dy.get(at) * weight(at)) * scale);
    }
  });
  if (all.dweight) sum_partials(all.dweight, {sums.data(), shape.columns}, tasks, shape.columns);
}

template <>
void gate<kIsa>(RowShape shape, Activation activation, const GateTensors& all,
                const OmpPool& pool) {
  const auto body = activation == Activation::kSilu ? gate_row<false> : gate_row<true>;
  for_each_row(shape, pool, [&](int64_t row, int64_t) { body(all, row, shape.columns); });
}

template <>
void rope<kIsa>(RowShape shape, const RopeTensors& all, const OmpPool& pool) {
  for_each_row(shape, pool, [&](int64_t row, int64_t) {
    const int64_t pairs = all.pairs;
    const float *const angles = all.angles[row], sign = all.inverse ? -1 : 1;
    if (2 * pairs < all.head_size) {
      const Row x(all.x, row, 0, shape.columns), y(all.y, row, 0, shape.columns);
      for (int64_t at = 0; at < shape.columns; at += kLanes) y.set(at, x.get(at));
    }
    for (int64_t first = all.start; first < shape.columns; first += all.head_size) {
      const Row lows(all.x, row, first, pairs), highs(all.x, row, first + pairs, pairs);
      const Row new_lows(all.y, row, first, pairs), new_highs(all.y, row, first + pairs, pairs);
      for (int64_t at = 0; at < pairs; at += kLanes) {
        const F32 cos = load_partial(angles + at, pairs - at);
        const F32 sin = load_partial(angles + pairs + at, pairs - at) * sign;
        const F32 low = lows.get(at), high = highs.get(at);
        new_lows.set(at, low * cos - high * sin);
        new_highs.set(at, high * cos + low * sin);
      }
    }
  });
}

template <>
void cross_entropy<kIsa>(RowShape shape, const CrossEntropyTensors& all, const OmpPool& pool) {
  const auto body = all.cap ? cross_entropy_row<true> : cross_entropy_row<false>;
  for_each_row(shape, pool, [&](int64_t row, int64_t) { body(all, row, shape.columns); });
}

template <>
double sum_of_squares<kIsa>(const float* x, int64_t count, const OmpPool& pool) {
  constexpr int kChains = 4;
  std::vector<float> sums(ceil_div(count, kTaskElements));
  pool.run(sums.size(), [&](int64_t task, int) {
    const int64_t end = std::min(count, (task + 1) * kTaskElements);
    F32 chains[kChains] = {};
    for (int64_t at = task * kTaskElements; at < end;) {
      UNPAD_UNROLL
      for (F32& chain : chains) {
        const F32 value = load_partial(x + at, end - at);
        chain = fma(value, value, chain), at += kLanes;
      }
    }
    sums[task] = reduce_sum(chains[0] + chains[1] + (chains[2] + chains[3]));
  });
  double total = 0;
  for (float sum : sums) total += sum;
  return total;
}

}  // namespace unpad::train
