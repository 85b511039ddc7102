#include "harness.h"
#include "kernels/attention.h"

namespace unpad::test {
namespace {

struct Shape {
  KVCacheType type;
  int head_size, group, window;
  bool positional;  // rotary angles and ALiBi's slopes
  int latent = 0;
  bool sinks = false;
};

constexpr int kHeads = 2, kPages = 10, kLength = 300;  // longer than one partition
constexpr Shape kShapes[] = {{KVCacheType::kFloat32, 20, 3, 0, true},
                             {KVCacheType::kFloat16, 64, 1, 0, false},
                             {KVCacheType::kFloat16, 7, 5, 70, true},
                             {KVCacheType::kQ8_0, 40, 2, 0, true},
                             {KVCacheType::kInt16, 70, 1, 0, false},
                             {KVCacheType::kInt16, 7, 5, 70, true, 0, true},
                             {KVCacheType::kInt16, 64, 3, 5, false},
                             {KVCacheType::kInt16, 128, 2, 70, false, 0, true},
                             {KVCacheType::kInt16, 76, 3, 0, false, 70},
                             {KVCacheType::kFloat16, 40, 2, 0, false, 32, true},
                             {KVCacheType::kQ8_0, 9, 2, 0, false, 5},
                             {KVCacheType::kBfloat16, 70, 2, 0, false},
                             {KVCacheType::kBfloat16, 7, 5, 70, true, 0, true}};

// An extension has at most an int16 or a bf16 kernel of its own.
bool has_kernel(Isa isa, const Shape& shape) {
  return isa == base_isa(isa) ||
         (shape.type == KVCacheType::kInt16 && isa == isa_row(isa).quantised) ||
         (shape.type == KVCacheType::kBfloat16 && isa == isa_row(isa).bf16);
}

// One sequence in a KV cache whose pages are shuffled, and hold NaN wherever nothing was written.
class Sequence {
 public:
  Sequence(Isa isa, const Shape& shape, bool full = false)
      : isa(isa),
        full_(full),
        shape_(shape),
        size_(shape.head_size),
        cache_{.heads = kHeads,
               .head_size = size_,
               .window = shape.window,
               .type = shape.type,
               .latent = shape.latent},
        memory_(kPages * round_up(kHeads * cache_.head_bytes(), 64)),
        queries_(kLength, kHeads * shape.group * size_, -2, 2),
        keys_(kLength, kHeads * size_, -1, 1),
        values_(kLength, kHeads * size_, -1, 1),
        angles_(kLength, size_ / 3 * 2, -1, 1),
        slopes_(1, kHeads * shape.group, 0, 0.05) {
    cache_.data = memory_.data, cache_.page_stride = round_up(kHeads * cache_.head_bytes(), 64);
    for (int i = 0; i < kLength; ++i) positions_[i] = i;
    for (int i = 0; i < 2 * kPages; ++i) pages_[i] = i * 7 % kPages;
    const Threads threads(2);
    for (auto [first, rows] : {std::pair{0, 45}, {45, 1}, {46, kLength - 46}}) {
      const KVCacheWrite op{.cache = cache_,
                            .row_pages = row_pages(first, kOneSequence),
                            .keys = keys_.slice(first, rows),
                            .values = values_.slice(first, rows),
                            .angles = angles(first, rows)};
      CALL(write_kv_cache, op, threads.workspace);
    }
  }

  int value_size() const { return cache_.value_size(); }
  int width() const { return kHeads * shape_.group * value_size(); }

  // With `forked`, the later rows belong to a second sequence that has the same pages.
  void attend_from(int first, const Rows& out, int thread_count, bool forked = false) const {
    const Threads threads(thread_count, attention_scratch_bytes(cache_, shape_.group));
    const Buffer shared(attention_shared_bytes(cache_, out.count));
    std::vector<int32_t> sequences(out.count);
    for (int row = 0; row < out.count; ++row) sequences[row] = forked && row >= out.count / 2;
    const std::vector<int32_t> last_positions(out.count, kLength - 1);
    Attention op{.cache = cache_,
                 .row_pages = row_pages(first, sequences.data()),
                 .queries = queries_.slice(first, out.count),
                 .out = out,
                 .angles = angles(first, out.count),
                 .scale = scale(),
                 .slopes = shape_.positional ? slopes_[0] : nullptr,
                 .share_pages = true,
                 .shared = shared.data,
                 .last_positions = full_ ? last_positions.data() : nullptr,
                 .sinks = shape_.sinks ? keys_[0] : nullptr};
    dispatch_among<INFERENCE_SETS>(isa, [&]<Isa I>() { choose_kernels<I>(op); });
    CALL_BASE(attend, op, threads.workspace);
  }

  std::vector<double> expected(int position, int head) const {
    const auto query = rotated(queries_, position, head);
    std::vector<double> output(size_);
    double total = shape_.sinks ? std::exp(keys_[0][head]) : 0;
    const Rows& values = shape_.latent ? keys_ : values_;
    const int oldest = shape_.window ? std::max(0, position - shape_.window + 1) : 0;
    for (int other = oldest; other <= (full_ ? kLength - 1 : position); ++other) {
      const auto key = rotated(keys_, other, head / shape_.group);
      double score = shape_.positional ? slopes_[0][head] * -std::abs(other - position) : 0;
      for (int i = 0; i < size_; ++i) score += query[i] * key[i] * scale();
      const double weight = std::exp(score);
      total += weight;
      for (int i = 0; i < size_; ++i)
        output[i] += weight * values[other][head / shape_.group * size_ + i];
    }
    for (double& value : output) value /= total;
    return output;
  }

 private:
  static constexpr int32_t kOneSequence[kLength] = {}, kPageOffsets[] = {0, kPages, 2 * kPages};

  float scale() const { return 2 / std::sqrt(size_); }
  Rows angles(int first, int rows) const {
    return shape_.positional ? angles_.slice(first, rows) : Rows{};
  }
  RowPages row_pages(int first, const int32_t* sequences) const {
    return {positions_ + first, sequences, kPageOffsets, pages_};
  }

  std::vector<double> rotated(const Rows& rows, int position, int head) const {
    const float *x = rows[position] + head * size_, *angle = angles_[position];
    std::vector<double> y(x, x + size_);
    for (int half = angles_.width / 2, i = 0; shape_.positional && i < half; ++i) {
      y[i] = x[i] * angle[i] - x[half + i] * angle[half + i];
      y[half + i] = x[half + i] * angle[i] + x[i] * angle[half + i];
    }
    return y;
  }

  const Isa isa;
  const bool full_;
  const Shape shape_;
  const int size_;
  KVCache cache_;
  const Buffer memory_;
  const Values queries_, keys_, values_, angles_, slopes_;
  int32_t positions_[kLength], pages_[2 * kPages];
};

}  // namespace

TEST(kAnySet, attention_matches_a_scalar_softmax) {
  for (const Shape& shape : kShapes) {
    if (!has_kernel(isa, shape)) continue;
    const Sequence sequence(isa, shape);
    // The tolerance is half a quantisation step of the KV cache type.
    const double tolerance = shape.type == KVCacheType::kFloat32    ? 2e-6
                             : shape.type == KVCacheType::kQ8_0     ? 1e-2
                             : shape.type == KVCacheType::kBfloat16 ? 8e-3
                                                                    : 1e-3;
    for (int position : {0, 31, 32, 256, kLength - 1}) {
      note("heads of %d, position %d", shape.head_size, position);
      const Values out(1, sequence.width());
      sequence.attend_from(position, out, 1);
      for (int head = 0; head < kHeads * shape.group; ++head) {
        const auto expected = sequence.expected(position, head);
        for (int i = 0; i < sequence.value_size(); ++i)
          check_near(out[0][head * sequence.value_size() + i], expected[i], tolerance);
      }
    }
  }
}

TEST(kBase, full_attention_sees_later_keys) {
  const Shape& shape = kShapes[0];
  const Sequence sequence(isa, shape, true);
  for (int position : {0, 256, kLength - 1}) {
    const Values out(1, sequence.width());
    sequence.attend_from(position, out, 2);
    const auto expected = sequence.expected(position, 0);
    for (int i = 0; i < shape.head_size; ++i) check_near(out[0][i], expected[i], 2e-6);
  }
}

TEST(kAnySet, attention_is_bitwise_equal_across_chunks_and_threads) {
  constexpr int kFirst = 246, kRows = 20;
  for (const Shape& shape : kShapes) {
    if (!has_kernel(isa, shape)) continue;
    const Sequence sequence(isa, shape);
    const Values together(kRows, sequence.width());
    sequence.attend_from(kFirst, together, 1);
    for (int rows : {1, 2, 3, 5, 11}) {
      note("heads of %d, %d rows", shape.head_size, rows);
      const Values out(rows, sequence.width());
      const int skipped = rows == 1 ? kRows - 1 : 8;
      sequence.attend_from(kFirst + skipped, out, rows == 2 ? 1 : 3, rows > 3);
      check_same_bits(out, together.slice(skipped, rows));
    }
  }
}

}  // namespace unpad::test
