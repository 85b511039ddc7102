// Compares each op's outputs and gradients with the portable build's, which the Python tests
// compare with PyTorch, and bitwise between thread counts.
#include <deque>

#include "harness.h"
#include "kernels/train_ops.h"

namespace unpad::test {
namespace {

constexpr int kTokens = 121, kSequences = 4;
const train::Forest kPacked = train::packed_sequences({0, 1, 1, 104, kTokens}, kTokens);
const train::Forest kTrees =
    train::with_parents(train::packed_sequences({0, 2, 3, 70, 70, 104, 110, kTokens}, kTokens),
                        {-1, 0, 1, 1, 3, 0, -1});

// The matrices of one forward and backward pass.
class TrainPass {
 public:
  TrainPass(Isa isa, int threads, bool trees)
      : forest(trees ? kTrees : kPacked), isa_(isa), pool_(threads) {}

  // Random values, identical in every pass.
  train::Matrix given(int rows, int columns, double low = -1, double high = 1) {
    const Rows& values = given_.emplace_back(rows, columns);
    for (int row = 0; row < rows; ++row) {
      for (int i = 0; i < columns; ++i) {
        seed_ = seed_ * 1664525 + 1013904223;
        values[row][i] = low + (high - low) * seed_ * 0x1p-32;
      }
    }
    return {values.data, values.stride};
  }

  train::Matrix result(int rows, int columns) {
    const Rows& values = results.emplace_back(rows, columns);
    return {values.data, values.stride};
  }

  void input(train::Matrix& value, train::Matrix& grad, int rows, int columns, double low = -1,
             double high = 1) {
    value = given(rows, columns, low, high), grad = result(rows, columns);
  }

  void output(train::Matrix& value, train::Matrix& grad, int rows, int columns) {
    value = result(rows, columns), grad = given(rows, columns);
  }

  template <class Tensors>
  void states(Tensors& in, Tensors& grads, int size) {
    if (&forest == &kTrees) return;
    input(in.initial, grads.initial, kSequences, size);
    output(in.final, grads.final, kSequences, size);
  }

  // Calls op.operator()<I>(gradients or null, pool), forward and then backward.
  template <class Tensors, class Op>
  void run(const Tensors& grads, const Op& op) {
    dispatch_among<Isa::kPortable, TRAINING_SETS>(isa_, [&]<Isa I>() {
      op.template operator()<I>((const Tensors*)nullptr, pool_);
      op.template operator()<I>(&grads, pool_);
    });
  }

  const train::Forest& forest;
  std::deque<Values> results;

 private:
  const Isa isa_;
  const OmpPool pool_;
  std::deque<Values> given_;
  uint32_t seed_ = 0;
};

#define RUN(pass, kernel, grads, ...)                             \
  pass.run(grads, [&]<Isa I>(auto* wanted, const OmpPool& pool) { \
    train::kernel<I>(__VA_ARGS__, wanted, pool);                  \
  })

void check_layout(Isa isa, void (*op)(TrainPass&), bool trees) {
  TrainPass reference(Isa::kPortable, 1, trees), one_thread(isa, 1, trees),
      three_threads(isa, 3, trees);
  op(reference), op(one_thread), op(three_threads);
  for (size_t index = 0; index < reference.results.size(); ++index) {
    note("result %zu", index);
    const Rows &expected = reference.results[index], &got = one_thread.results[index];
    check_same_bits(three_threads.results[index], got);
    double largest = 0;
    for (int row = 0; row < got.count; ++row) {
      for (int i = 0; i < got.width; ++i) largest = std::fmax(largest, std::abs(expected[row][i]));
    }
    check(largest > 0, "the result is all zeros");
    for (int row = 0; row < got.count; ++row) {
      for (int i = 0; i < got.width; ++i) check_near(got[row][i], expected[row][i], 2e-5 * largest);
    }
  }
}

void check_op(Isa isa, void (*op)(TrainPass&)) {
  for (bool trees : {false, true}) check_layout(isa, op, trees);
}

void add_scan_tensors(TrainPass& pass, train::ScanTensors& in, train::ScanTensors& grads,
                      int channels, int steps, int groups, int state) {
  pass.input(in.x, grads.x, kTokens, channels);
  pass.input(in.dt, grads.dt, kTokens, steps, -4, 1);
  pass.input(in.b, grads.b, kTokens, groups * state);
  pass.input(in.c, grads.c, kTokens, groups * state);
  pass.input(in.skip, grads.skip, 1, steps);
  pass.input(in.dt_bias, grads.dt_bias, 1, steps);
  pass.output(in.y, grads.y, kTokens, channels);
  pass.states(in, grads, channels * state);
}

}  // namespace

TEST(kTraining, training_a_convolution) {
  check_op(isa, [](TrainPass& pass) {
    train::ConvTensors in, grads;
    pass.input(in.x, grads.x, kTokens, 21);
    pass.input(in.weight, grads.weight, 21, 4);
    pass.input(in.bias, grads.bias, 1, 21);
    pass.output(in.y, grads.y, kTokens, 21);
    RUN(pass, causal_conv, grads, {21, 4, true}, pass.forest, in);
  });
}

TEST(kTraining, training_a_selective_scan) {
  check_op(isa, [](TrainPass& pass) {
    train::ScanTensors in, grads;
    add_scan_tensors(pass, in, grads, 21, 21, 1, 5);
    pass.input(in.a, grads.a, 21, 5, -2, -0.1);
    pass.input(in.gate, grads.gate, kTokens, 21);
    RUN(pass, selective_scan, grads, {21, 5, true}, pass.forest, in);
  });
}

TEST(kTraining, training_a_mamba2_scan) {
  check_op(isa, [](TrainPass& pass) {
    train::ScanTensors in, grads;
    add_scan_tensors(pass, in, grads, 2 * 19, 2, 1, 5);
    pass.input(in.a, grads.a, 1, 2, -2, -0.1);
    RUN(pass, mamba2_scan, grads, {2, 19, 1, 5, true, 0, INFINITY}, pass.forest, in);
  });
}

TEST(kTraining, training_a_gated_delta_rule) {
  check_op(isa, [](TrainPass& pass) {
    train::GatedDeltaRuleTensors in, grads;
    pass.input(in.q, grads.q, kTokens, 6);
    pass.input(in.k, grads.k, kTokens, 6);
    pass.input(in.v, grads.v, kTokens, 2 * 19);
    pass.input(in.dt, grads.dt, kTokens, 2, -4, 1);
    pass.input(in.a, grads.a, 1, 2, -2, -0.1);
    pass.input(in.beta, grads.beta, kTokens, 2);
    pass.input(in.dt_bias, grads.dt_bias, 1, 2);
    pass.output(in.y, grads.y, kTokens, 2 * 19);
    pass.states(in, grads, 2 * 6 * 19);
    RUN(pass, gated_delta_rule, grads, {2, 1, 6, 19, false}, pass.forest, in);
  });
}

TEST(kTraining, training_a_gated_norm) {
  check_op(isa, [](TrainPass& pass) {
    train::NormTensors in, grads;
    pass.input(in.x, grads.x, kTokens, 38);
    pass.input(in.gate, grads.gate, kTokens, 38);
    pass.input(in.weight, grads.weight, 1, 38);
    pass.output(in.y, grads.y, kTokens, 38);
    RUN(pass, gated_norm, grads, {kTokens, 38, 19, 1e-5f}, in);
  });
}

TEST(kTraining, training_attention) {
  check_op(isa, [](TrainPass& pass) {
    train::AttentionTensors in, grads;
    pass.input(in.q, grads.q, kTokens, 2 * 9);
    pass.input(in.k, grads.k, kTokens, 9);
    pass.input(in.v, grads.v, kTokens, 9);
    pass.output(in.y, grads.y, kTokens, 2 * 9);
    in.logsumexps = pass.result(kTokens, 2), in.slopes = pass.given(1, 2, 0, 0.1);
    RUN(pass, attention, grads, {2, 1, 9, 70, 0.5f, 0.1f, 7}, pass.forest, in);
  });
}

}  // namespace unpad::test
