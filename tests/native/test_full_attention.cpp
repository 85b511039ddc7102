#include <numeric>

#include "kernels/full_attention.h"
#include "weights.h"

namespace unpad::test {
namespace {

constexpr int kHeads = 2;

struct Sequences {
  Sequences(const std::vector<int>& lengths, int head_size, double size)
      : head_size(head_size),
        rows(std::accumulate(lengths.begin(), lengths.end(), 0)),
        q(rows, kHeads * head_size, -size, size),
        k(rows, q.width, -size, size),
        v(rows, q.width, -1, 1) {
    for (int length : lengths) offsets.push_back(offsets.back() + length);
  }

  // Sequences [first, end) as one step.
  void attend(Isa isa, int first, int end, const Rows& out, int thread_count) const {
    const int start = offsets[first], count = offsets[end] - start;
    std::vector<int32_t> own{0}, sequences;
    for (int index = first; index < end; ++index) {
      own.push_back(offsets[index + 1] - start);
      sequences.resize(own.back(), index - first);
    }
    const Buffer shared(full_attention_shared_bytes(kHeads, head_size, count, end - first));
    const FullAttention op{q.slice(start, count),
                           k.slice(start, count),
                           v.slice(start, count),
                           out.slice(start, count),
                           head_size,
                           0.2f,
                           end - first,
                           own.data(),
                           sequences.data(),
                           shared.data};
    Threads threads(thread_count);
    dispatch_among<INFERENCE_SETS>(
        isa, [&]<Isa I>() { attend_fully<isa_row(I).quantised>(op, threads.pool); });
  }

  void check_row(int sequence, int row, const Rows& out, double tolerance) const {
    for (int start = 0; start < q.width; start += head_size) {
      std::vector<double> scores, sums(head_size);
      for (int key = offsets[sequence]; key < offsets[sequence + 1]; ++key)
        scores.push_back(0.2 * std::inner_product(q[row] + start, q[row] + start + head_size,
                                                  k[key] + start, 0.0));
      const double best = *std::max_element(scores.begin(), scores.end());
      double total = 0;
      for (size_t key = 0; key < scores.size(); ++key) {
        const double weight = std::exp(scores[key] - best);
        total += weight;
        for (int i = 0; i < head_size; ++i)
          sums[i] += weight * v[offsets[sequence] + key][start + i];
      }
      for (int i = 0; i < head_size; ++i)
        check_near(out[row][start + i], sums[i] / total, tolerance);
    }
  }

  const int head_size, rows;
  const Values q, k, v;
  std::vector<int> offsets{0};
};

}  // namespace

TEST(kAnySet, full_attention_matches_a_scalar_softmax_and_keeps_its_bits_alone) {
  for (int head_size : {5, 32}) {
    const Sequences step({1, 2, 7, head_size == 5 ? 259 : 67, 19}, head_size, 2);
    const Values together(step.rows, step.q.width), alone(step.rows, step.q.width);
    step.attend(isa, 0, 5, together, 3);
    for (int sequence = 0; sequence < 5; ++sequence) {
      note("heads of %d, sequence %d", head_size, sequence);
      step.attend(isa, sequence, sequence + 1, alone, 1);
      for (int row : {step.offsets[sequence], step.offsets[sequence + 1] - 1})
        step.check_row(sequence, row, together, 1e-3);
    }
    check_same_bits(alone, together);
  }
}

TEST(kAnySet, full_attention_overflows_nothing_and_keeps_a_nan_to_its_sequence) {
  for (float size : {0.0f, 1.0f, 1e6f}) {
    note("elements of %g", size);
    const Sequences step({70, 3, 3, 3}, 16, 1);
    // Scores are the largest and the least there can be, and every value is the largest.
    for (int row = 0; row < 70; ++row) {
      std::fill_n(step.q[row], step.q.width, size), std::fill_n(step.v[row], step.q.width, -9);
      std::fill_n(step.k[row], step.q.width, row == 66 ? -size : size);
    }
    step.q[70][0] = step.k[74][0] = step.v[78][0] = NAN;
    const Values out(step.rows, step.q.width);
    step.attend(isa, 0, 4, out, 1);
    step.check_row(0, 69, out, 1e-3);
    for (int row : {70, 73, 76})
      check(std::isnan(out[row][0]) && !std::isnan(out[row][16]), "the NaN was lost, or spread");
  }
}

}  // namespace unpad::test
