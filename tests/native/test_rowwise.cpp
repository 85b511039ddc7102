// Tests of activations, norms, ops on each head, and the sampler.
#include <algorithm>
#include <numeric>

#include "kernels/head_linear.h"
#include "kernels/sampler.h"
#include "kernels/soft_cap.h"
#include "weights.h"

namespace unpad::test {
namespace {

// A row of logits, and its ids sorted from most to least likely.
struct Logits {
  explicit Logits(int size) : values(1, size, -6, 6), order(size) {
    std::iota(order.begin(), order.end(), 0);
    std::sort(order.begin(), order.end(), [&](int a, int b) { return at(a) > at(b); });
  }

  double at(int id) const { return values[0][id]; }

  // The unnormalised probability mass of the `kept` likeliest ids.
  double mass(int kept, double temperature) const {
    double sum = 0;
    for (int i = 0; i < kept; ++i) sum += std::exp(at(order[i]) / temperature);
    return sum;
  }

  SampleParams run_sampler(Isa isa, SampleParams params) const {
    const Values row(1, logits_row_floats(values.width));
    const Buffer scratch(sampler_scratch_bytes(values.width));
    std::memcpy(row[0], values[0], values.width * sizeof(float));
    CALL(sample, row[0], values.width, params, scratch.data);
    return params;
  }

  const Values values;
  std::vector<int> order;
};

}  // namespace

TEST(kBase, rope_turns_adjacent_pairs_at_the_end_of_each_head) {
  Threads threads(2);
  const Values x(3, 2 * 9, -1, 1), angles(3, 6, -1, 1), out(3, 2 * 9);
  CALL(rotate_heads, {x, angles, out, 9, 3, true}, threads.pool);
  for (int i = 0; i < x.width; ++i) {
    const int column = i % 9 - 3, sign = column % 2 ? 1 : -1;
    const double expected = column < 0 ? x[2][i]
                                       : x[2][i] * angles[2][column / 2] +
                                             sign * x[2][i - sign] * angles[2][3 + column / 2];
    check_near(out[2][i], expected, 1e-6);
  }
}

TEST(kAnySet, each_head_is_mapped_by_its_own_matrix) {
  constexpr int kHeads = 3, kInputs = 64, kOutputs = 37, kCopied = 5, kRows = 100;
  const FileRows file(Format::kF32, kHeads * 2 * kPanel, kInputs);
  const Packed matrix(isa, file);
  const Values x(kRows, kHeads * (kInputs + kCopied), -1, 1),
      out(kRows, kHeads * (kOutputs + kCopied));
  const HeadLinear op{matrix, kHeads, kOutputs, x, out};
  const Threads threads(2, op.scratch_bytes(), linked_matmul_table(isa));
  CALL(project_heads, op, threads.workspace);
  const Decoded weights(file);
  for (int row : {0, kRows - 1}) {
    for (int column = 0; column < out.width; ++column) {
      const int head = column / (kOutputs + kCopied), i = column % (kOutputs + kCopied);
      const float* input = x[row] + head * (kInputs + kCopied);
      check_near(
          out[row][column],
          i < kOutputs ? weights.dot(head * 2 * kPanel + i, input) : input[kInputs + i - kOutputs],
          1e-4);
    }
  }
}

TEST(kBase, activations_match_the_c_library_and_propagate_nan) {
  Threads threads(2);
  for (int index = 0; index <= int(Activation::kSigmoid); ++index) {
    note("activation %d", index);
    const Values x(3, 51, -8, 8), times(3, 51, -1, 1), plus(3, 51, -1, 1), out(3, 51);
    x[0][0] = 200, x[0][1] = -200, x[0][2] = 0, x[1][7] = x[2][50] = NAN;
    CALL(elementwise, {x, times, plus, out, 0.5f, Activation(index)}, threads.pool);
    for (int row = 0; row < x.count; ++row) {
      for (int i = 0; i < x.width; ++i) {
        const double y =
            activate(Activation(index), x[row][i] / 2.0) * times[row][i] + plus[row][i];
        if (std::isnan(y))
          check(std::isnan(out[row][i]), "a NaN was lost");
        else
          check_near(out[row][i], y, 2e-6 * (1 + std::abs(y)));
      }
    }
  }
}

TEST(kBase, norms_and_soft_caps_match_scalar_ones) {
  for (int group : {1, 7, 16, 35}) {
    note("groups of %d", group);
    const Values x(1, 2 * group, -3, 3), factors(2, x.width, -1, 1), out(1, x.width);
    for (bool subtract_mean : {false, true}) {
      const Norm norm{group, 1e-5f, subtract_mean, factors[0],
                      subtract_mean ? factors[1] : nullptr};
      CALL(norm_row, norm, x[0], x.width, out[0]);
      const auto expected = normed(norm, x[0], x.width);
      for (int i = 0; i < x.width; ++i) check_near(out[0][i], expected[i], 2e-6);
    }
    std::memcpy(out[0], x[0], x.width * sizeof(float));
    CALL(soft_cap, out[0], x.width, 2.0f);
    for (int i = 0; i < x.width; ++i) check_near(out[0][i], 2 * std::tanh(x[0][i] / 2.0), 1e-6);
  }
}

TEST(kBase, the_samplers_top_k_matches_a_sort) {
  for (int size : {1, 5, 16, 601}) {
    note("%d ids", size);
    const Logits logits(size);
    const int k = std::min(size, 9);
    std::vector<int32_t> ids(k);
    const Values scores(3, k);
    const TopK top{k, 0, ids.data(), scores[0], scores[1], scores[2]};
    const SampleParams result =
        logits.run_sampler(isa, {.wants_logprob = true, .top_logprobs = top});
    check(result.token == logits.order[0] && result.top_logprobs.size == k, "wrong token");
    for (int i = 0; i < k; ++i) {
      check(ids[i] == logits.order[i], "wrong order");
      check_near(scores[0][i], logits.at(ids[i]) - std::log(logits.mass(size, 1)), 1e-5);
    }

    const int32_t allowed[] = {logits.order.back()};
    check(logits.run_sampler(isa, {.allowed = allowed, .restricted = true}).token == allowed[0],
          "a banned id was chosen");
    check(logits.run_sampler(isa, {.restricted = true}).token == kAllBanned, "nothing was allowed");
    logits.values[0][size - 1] = NAN;
    check(logits.run_sampler(isa, {}).token == kNotFinite, "a NaN was ignored");
  }
}

TEST(kBase, sampling_follows_the_filtered_distribution) {
  const Logits logits(601);
  const float temperature = 1.5;
  int nucleus = 1, above_min_p = 1;
  while (logits.mass(nucleus, temperature) < 0.3 * logits.mass(601, temperature)) ++nucleus;
  while (logits.at(logits.order[above_min_p]) - logits.at(logits.order[0]) >=
         temperature * std::log(0.5))
    ++above_min_p;
  const std::pair<SampleParams, int> filters[] = {
      {{}, 601}, {{.top_k = 40}, 40}, {{.top_p = 0.3}, nucleus}, {{.min_p = 0.5}, above_min_p}};
  for (auto [params, kept] : filters) {
    note("%d ids kept", kept);
    params.temperature = temperature;
    const double total = logits.mass(kept, temperature),
                 threshold = logits.at(logits.order[kept - 1]);
    double before = 0;
    for (int id = 0, seen = 0; id < 601; ++id) {
      if (logits.at(id) < threshold) continue;
      const double probability = std::exp(logits.at(id) / temperature) / total;
      params.draw = before + probability / 2, before += probability;
      if (probability > 1e-4 && seen++ % (kept / 8) == 0)
        check(logits.run_sampler(isa, params).token == id, "the draw chose another id");
    }
  }
}

}  // namespace unpad::test
