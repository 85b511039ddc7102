// Compares training's matmul and row ops with scalar sums in double. tests/training/test_fused.py
// holds their gradients to PyTorch's.
#include "harness.h"
#include "kernels/train_dense.h"

namespace unpad::test {
namespace {

#define TRAIN(kernel, ...)                           \
  dispatch_among<Isa::kPortable, TRAINING_SETS>(isa, \
                                                [&]<Isa I>() { train::kernel<I>(__VA_ARGS__); })

constexpr int kRows = 5, kGroup = 22, kWidth = 2 * kGroup;
constexpr train::RowShape kShape{kRows, kWidth};

train::Matrix matrix(const Rows& x) { return {x.data, x.stride}; }
train::Activations floats(const Rows& x) { return {x.data, x.stride}; }

void check_product(Isa isa, int rows, int columns, int depth, bool lhs_t, bool rhs_t) {
  note("%d x %d x %d, transposed %d %d", rows, columns, depth, lhs_t, rhs_t);
  const Values lhs(lhs_t ? depth : rows, lhs_t ? rows : depth, -1, 1);
  const Values rhs(rhs_t ? columns : depth, rhs_t ? depth : columns, -1, 1);
  const Values addend(rows, columns, -1, 1), one(rows, columns), three(rows, columns);
  train::Product op{
      matrix(one), matrix(addend), {matrix(lhs), lhs_t}, {matrix(rhs), rhs_t}, rows, columns, depth,
      0.5f};
  TRAIN(multiply, op, OmpPool(1));
  op.to = matrix(three);
  TRAIN(multiply, op, OmpPool(3));
  check_same_bits(three, one);
  for (int row = 0; row < rows; ++row) {
    for (int i = 0; i < columns; ++i) {
      double sum = 0;
      for (int k = 0; k < depth; ++k)
        sum += double(lhs_t ? lhs[k][row] : lhs[row][k]) * (rhs_t ? rhs[i][k] : rhs[k][i]);
      check_near(one[row][i], 0.5 * sum + addend[row][i], 2e-7 * (depth + 1));
    }
  }
}

}  // namespace

TEST(kTraining, training_a_matmul) {
  constexpr int kShapes[][3] = {{1, 1, 1}, {55, 37, 301}, {7, 352, 170}, {7, 16, 5200}};
  for (const auto [rows, columns, depth] : kShapes)
    for (int layout = 0; layout < 4; ++layout)
      check_product(isa, rows, columns, depth, layout & 1, layout & 2);
}

TEST(kTraining, training_an_rms_norm) {
  const Values x(kRows, kWidth, -1, 1), dy(kRows, kWidth, -1, 1), weight(1, kWidth, -1, 1);
  const Values y(kRows, kWidth), dx(kRows, kWidth), dweight(1, kWidth);
  train::RmsNormTensors all{floats(x), floats(y), {}, floats(dx), weight[0], nullptr};
  TRAIN(rms_norm, kShape, kGroup, 0, all, OmpPool(1));
  all.dy = floats(dy), all.dweight = dweight[0];
  TRAIN(rms_norm, kShape, kGroup, 0, all, OmpPool(1));
  for (int i = 0; i < kWidth; ++i) {
    double sum = 0;
    for (int row = 0; row < kRows; ++row) {
      double squares = 0, dot = 0;
      for (int k = i / kGroup * kGroup, end = k + kGroup; k < end; ++k)
        squares += x[row][k] * x[row][k], dot += dy[row][k] * weight[0][k] * x[row][k];
      const double scale = std::sqrt(kGroup / squares);
      check_near(y[row][i], x[row][i] * scale * weight[0][i], 1e-5);
      check_near(dx[row][i], scale * (dy[row][i] * weight[0][i] - x[row][i] * dot / squares), 1e-5);
      sum += dy[row][i] * x[row][i] * scale;
    }
    check_near(dweight[0][i], sum, 1e-5);
  }
}

TEST(kTraining, training_a_gate_in_bfloat16) {
  const Values gates(kRows, kWidth, -4, 4), x(kRows, kWidth, -1, 1), dy(kRows, kWidth, -1, 1);
  const Values dx(kRows, kWidth), dgate(kRows, kWidth), widened(kRows, kWidth);
  const Buffer narrow(2 * kRows * kWidth);
  const train::Activations y{narrow.data, kWidth, true};
  const auto run = [&](const train::GateTensors& all) {
    TRAIN(gate, kShape, Activation::kSilu, all, OmpPool(1));
  };
  run({floats(gates), floats(x), y, {}, {}, {}});
  run({floats(gates), y, floats(widened), {}, {}, {}});
  run({floats(gates), floats(x), {}, floats(dy), floats(dgate), floats(dx)});
  for (int row = 0; row < kRows; ++row) {
    for (int i = 0; i < kWidth; ++i) {
      const double gate = gates[row][i], twice = silu(gate) * silu(gate) * x[row][i];
      const double slope = sigmoid(gate) * (1 + gate - silu(gate));
      check_near(widened[row][i], twice, std::abs(twice) / 255);
      check_near(dx[row][i], dy[row][i] * silu(gate), 1e-5);
      check_near(dgate[row][i], dy[row][i] * x[row][i] * slope, 1e-5);
    }
  }
}

TEST(kTraining, training_a_rotation) {
  constexpr int kStart = 3, kPairs = 9;
  const Values x(kRows, kWidth, -1, 1), angles(kRows, 2 * kPairs, -1, 1), y(kRows, kWidth);
  TRAIN(rope, kShape, {floats(x), floats(y), matrix(angles), kGroup, kStart, kPairs, false},
        OmpPool(1));
  for (int row = 0; row < kRows; ++row) {
    for (int i = 0; i < kWidth; ++i) {
      const int at = i % kGroup - kStart;
      const float *in = x[row] + i, *cos = angles[row], *sin = cos + kPairs;
      double expected = *in;
      if (at >= 0 && at < kPairs) expected = *in * cos[at] - in[kPairs] * sin[at];
      if (at >= kPairs && at < 2 * kPairs)
        expected = *in * cos[at - kPairs] + in[-kPairs] * sin[at - kPairs];
      check_near(y[row][i], expected, 1e-6);
    }
  }
}

TEST(kTraining, training_a_cross_entropy) {
  constexpr int kVocabulary = 1101;
  constexpr int64_t kTargets[kRows] = {0, 1, 500, 1099, 1100};
  const Values given(kRows, kVocabulary, -9, 9), logits(kRows, kVocabulary);
  const Values dlosses(1, kRows, -1, 1), losses(1, kRows);
  for (int row = 0; row < kRows; ++row) std::memcpy(logits[row], given[row], 4 * kVocabulary);
  TRAIN(cross_entropy, {kRows, kVocabulary}, {floats(logits), kTargets, losses[0], dlosses[0], 0},
        OmpPool(1));
  for (int row = 0; row < kRows; ++row) {
    double sum = 0;
    for (int i = 0; i < kVocabulary; ++i) sum += std::exp(double(given[row][i]));
    check_near(losses[0][row], std::log(sum) - given[row][kTargets[row]], 1e-5);
    for (int i = 0; i < kVocabulary; ++i) {
      const double slope = std::exp(double(given[row][i])) / sum - (i == kTargets[row]);
      check_near(logits[row][i], dlosses[0][row] * slope, 1e-6);
    }
  }
}

TEST(kTraining, training_a_gradient_norm) {
  const Values x(1, 70001, -1, 1);
  double expected = 0;
  for (int i = 0; i < x.width; ++i) expected += double(x[0][i]) * x[0][i];
  dispatch_among<TRAINING_SETS>(isa, [&]<Isa I>() {
    check_near(train::sum_of_squares<I>(x[0], x.width, OmpPool(3)), expected, 1e-6 * expected);
  });
}

}  // namespace unpad::test
