#include "harness.h"
#include "kernels/gated_delta_rule.h"
#include "kernels/recurrent.h"

namespace unpad::test {
namespace {

constexpr int kRows = 41;

// Runs the rows [first, first + out.count) of the inputs.
using Kernel = std::function<void(const StateSlots&, int first, const Rows& out, ThreadPool&)>;

// One run over the whole sequence must match `expected`, which is called in row-major order. A
// chunked run, which changes slots and is batched with a second sequence, must be bitwise equal.
void check_recurrence(int width, int64_t state_floats, const Kernel& kernel,
                      const std::function<double(int row, int column)>& expected) {
  const int64_t stride = round_up(state_floats * sizeof(float), 64);
  const Buffer memory(3 * stride);
  const Values whole(kRows, width), chunked(kRows, width);
  ThreadPool one(1), three(3);
  const int32_t offsets[] = {0, kRows}, fresh[] = {-1}, last_slot[] = {2};
  kernel({memory.data, stride, 1, offsets, fresh, last_slot}, 0, whole, one);
  for (int row = 0; row < kRows; ++row) {
    for (int column = 0; column < width; ++column) {
      const double value = expected(row, column);
      check_near(whole[row][column], value, 1e-5 * (1 + std::abs(value)));
    }
  }

  int first = 0, slot = -1;
  for (int rows : {1, 2, 3, 34, 1}) {
    note("a chunk of %d rows", rows);
    // The second sequence overwrites one output row, which the next chunk writes again.
    const int others = first + rows < kRows;
    const int32_t chunk_offsets[] = {0, rows, rows + 1}, sources[] = {slot, -1},
                  targets[] = {rows % 2, 2};
    kernel({memory.data, stride, 1 + others, chunk_offsets, sources, targets}, first,
           chunked.slice(first, rows + others), three);
    first += rows, slot = targets[0];
  }
  check_same_bits(chunked, whole);
}

}  // namespace

TEST(kBase, a_convolution_matches_a_scalar_one_in_any_chunks) {
  constexpr int kWidth = 275, kTaps = 4;
  const Values x(kRows, kWidth, -1, 1), weight(1, kTaps * kWidth, -1, 1), bias(1, kWidth, -1, 1);
  const auto kernel = [&](const StateSlots& slots, int first, const Rows& out, ThreadPool& pool) {
    CALL(convolve, {slots, x.slice(first, out.count), out, kTaps, weight[0], bias[0]}, pool);
  };
  check_recurrence(kWidth, (kTaps - 1) * kWidth, kernel, [&](int row, int i) {
    double sum = bias[0][i];
    for (int back = 0; back < kTaps && back <= row; ++back)
      sum += weight[0][(kTaps - 1 - back) * kWidth + i] * x[row - back][i];
    return silu(sum);
  });
}

TEST(kBase, a_selective_scan_matches_a_scalar_one_in_any_chunks) {
  constexpr int kWidth = 133, kSize = 3;
  const int64_t floats = scan_state_floats(1, kWidth, kSize);
  const Values x(kRows, kWidth, -1, 1), dt(kRows, kWidth, -4, 2), b(kRows, kSize, -1, 1);
  const Values c(kRows, kSize, -1, 1), decay_rates(1, floats, -2, -0.1), skip(1, kWidth, -1, 1);
  const auto kernel = [&](const StateSlots& slots, int first, const Rows& out, ThreadPool& pool) {
    const auto part = [&](const Rows& rows) { return rows.slice(first, out.count); };
    CALL(selective_scan, {slots, part(x), part(dt), part(b), part(c), out, decay_rates[0], skip[0]},
         pool);
  };
  double state[kWidth][kSize] = {};
  check_recurrence(kWidth, floats, kernel, [&](int row, int i) {
    const double delta = softplus(dt[row][i]);
    double y = skip[0][i] * x[row][i];
    for (int n = 0; n < kSize; ++n) {
      const double rate =
          decay_rates[0][(i / kChannelGroup * kSize + n) * kChannelGroup + i % kChannelGroup];
      state[i][n] = std::exp(delta * rate) * state[i][n] + delta * x[row][i] * b[row][n];
      y += state[i][n] * c[row][n];
    }
    return y;
  });
}

TEST(kBase, a_mamba2_scan_matches_a_scalar_one_in_any_chunks) {
  constexpr int kHeads = 4, kHead = 19, kWidth = kHeads * kHead, kGroups = 2, kSize = 5;
  const Values x(kRows, kWidth, -1, 1), dt(kRows, kHeads, -4, 2), decay_rates(1, kHeads, -2, -0.1);
  const Values b(kRows, kGroups * kSize, -1, 1), c(kRows, kGroups * kSize, -1, 1);
  const Values skip(1, kHeads, -1, 1), bias(1, kHeads, -1, 1);
  const auto kernel = [&](const StateSlots& slots, int first, const Rows& out, ThreadPool& pool) {
    const auto part = [&](const Rows& rows) { return rows.slice(first, out.count); };
    const Mamba2Scan op{slots,   part(x),        part(dt), part(b), part(c), out,
                        kGroups, decay_rates[0], skip[0],  bias[0], 0.05f,   1.5f};
    CALL(mamba2_scan, op, pool);
  };
  double state[kWidth][kSize] = {};
  check_recurrence(kWidth, scan_state_floats(kHeads, kHead, kSize), kernel, [&](int row, int i) {
    const int head = i / kHead, start = head / (kHeads / kGroups) * kSize;
    const double delta = std::fmin(1.5, std::fmax(0.05, softplus(dt[row][head] + bias[0][head])));
    double y = skip[0][head] * x[row][i];
    for (int n = 0; n < kSize; ++n) {
      state[i][n] = std::exp(delta * decay_rates[0][head]) * state[i][n] +
                    delta * x[row][i] * b[row][start + n];
      y += state[i][n] * c[row][start + n];
    }
    return y;
  });
}

TEST(kBase, a_gated_delta_rule_matches_a_scalar_one_in_any_chunks) {
  constexpr int kHeads = 4, kHead = 19, kWidth = kHeads * kHead, kKeyHeads = 2, kSize = 6;
  const Values q(kRows, kKeyHeads * kSize, -1, 1), k(kRows, kKeyHeads * kSize, -1, 1);
  const Values v(kRows, kWidth, -1, 1), a(kRows, kHeads, -4, 2), b(kRows, kHeads, -2, 2);
  const Values decay_rates(1, kHeads, -2, -0.1), bias(1, kHeads, -1, 1);
  const auto l2_normed = [](const float* x, int n) {
    double squares = 1e-6;
    for (int i = 0; i < kSize; ++i) squares += x[i] * x[i];
    return x[n] / std::sqrt(squares);
  };
  for (bool tiled : {false, true}) {
    const auto kernel = [&](const StateSlots& slots, int first, const Rows& out, ThreadPool& pool) {
      const auto part = [&](const Rows& rows) { return rows.slice(first, out.count); };
      const GatedDeltaRule op{slots, part(q), part(k), part(v),        part(a), part(b),
                              out,   kSize,   tiled,   decay_rates[0], bias[0]};
      CALL(gated_delta_rule, op, pool);
    };
    double state[kWidth][kSize] = {};
    check_recurrence(kWidth, scan_state_floats(kHeads, kHead, kSize), kernel, [&](int row, int i) {
      const int head = i / kHead;
      const int start = (tiled ? head % kKeyHeads : head / (kHeads / kKeyHeads)) * kSize;
      const double decay = std::exp(softplus(a[row][head] + bias[0][head]) * decay_rates[0][head]);
      double error = v[row][i], y = 0;
      for (int n = 0; n < kSize; ++n)
        error -= (state[i][n] *= decay) * l2_normed(k[row] + start, n);
      for (int n = 0; n < kSize; ++n) {
        state[i][n] += error * sigmoid(b[row][head]) * l2_normed(k[row] + start, n);
        y += state[i][n] * l2_normed(q[row] + start, n);
      }
      return y / std::sqrt(kSize);
    });
  }
}

}  // namespace unpad::test
