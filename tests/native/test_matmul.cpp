#include <array>

#include "kernels/experts.h"
#include "kernels/projection.h"
#include "kernels/roofline.h"
#include "weights.h"

namespace unpad::test {
namespace {

constexpr int kChannels = 37;  // one whole panel and a partial one

int inputs_for(Format format) {
  if (format == Format::kBf12) return 352;  // a chunk and a part
  return !is_quantised(format) ? 77 : superblock_inputs(format) == kBlock ? 96 : 512;
}

bool rounds_to_bf16(Isa isa) { return isa_row(isa).bf16 != base_isa(isa); }

// The formats that the ISA has a kernel of its own for.
std::vector<Format> formats_of(Isa isa) {
  if (rounds_to_bf16(isa)) return {Format::kBf16, Format::kBf12};
  std::vector<Format> formats;
  for (int index = isa == base_isa(isa) ? 0 : kFirstQuantised; index < kFormats; ++index)
    formats.push_back(Format(index));
  return formats;
}

void matmul(Isa isa, Projection op, int thread_count = 1) {
  const int64_t scratch =
      op.lora.loras ? lora_scratch_bytes(op.matrix.inputs) : projection_scratch_bytes(op.matrix);
  const Threads threads(thread_count, scratch, linked_matmul_table(isa));
  const Buffer packed_x(op.x.count * packed_row_bytes(op.matrix));
  op.packed_x = packed_x.data;
  CALL(project, op, threads.workspace);
}

// With the default `error`, `x` must quantise exactly, and a single wrong weight quant is detected.
void check_matmul(Isa isa, const FileRows& file, const Rows& x, double error = 1e-6) {
  const Decoded weights(file);
  const Values out(x.count, weights.count);
  matmul(isa, {.matrix = Packed(isa, file), .x = x, .out = out});
  for (int channel = 0; channel < weights.count; ++channel) {
    // Rounding error grows with the terms, which include a zero point or min.
    double largest = 1e-2;
    for (int i = 0; i < x.width; ++i) largest = std::fmax(largest, std::abs(weights[channel][i]));
    for (int row = 0; row < x.count; ++row)
      check_near(out[row][channel], weights.dot(channel, x[row]), error * largest * 127 * x.width);
  }
}

}  // namespace

TEST(kBase, an_adapter_changes_only_its_rows) {
  constexpr int kRows = 20, kRank = kStrip, kInputs = 77, kStrips = 4;
  const FileRows file(Format::kF32, kChannels, kInputs);
  const Packed matrix(isa, file);
  const Values x(kRows, kInputs, -1, 1), plain(kRows, kChannels), out(kRows, kChannels);
  const Values hidden(kRows, kRank), scales(1, kRank, 1, 2);
  const Values values(1, (kInputs + kStrips * kRank) * kStrip, -1, 1);
  const float *a = values[0], *b = a + kInputs * kStrip;
  Lora::Strip strips[kStrips + 1];
  for (int i = 0; i <= kStrips; ++i) strips[i] = {0, kRank, (kInputs + i * kRank) * kStrip * 4};
  const Lora lora{kRank, false, (const uint8_t*)a, scales[0], strips};
  const AdapterRows group{0, {0, 2, 3, 5, 8, 13, 17, 19}};
  matmul(isa, {.matrix = matrix, .x = x, .out = plain});
  matmul(isa, {.matrix = matrix, .x = x, .out = out, .lora = {{&group, 1}, &lora, hidden}}, 2);
  for (int row = 0; row < kRows; ++row) {
    const bool adapted = std::count(group.rows.begin(), group.rows.end(), row);
    for (int channel = 0; channel < kChannels; ++channel) {
      double sum = plain[row][channel];
      for (int r = 0; adapted && r < kRank; ++r) {
        const double up =
            scales[0][r] * b[(channel / kStrip * kRank + r) * kStrip + channel % kStrip];
        for (int i = 0; i < kInputs; ++i) sum += up * a[i * kStrip + r] * x[row][i];
      }
      check_near(out[row][channel], sum, adapted ? 1e-3 : 0);
    }
  }
}

TEST(kBase, packed_weights_decode_as_in_the_portable_build) {
  const auto compare = [&](Format from, Format to) {
    note("format %d as %d", int(from), int(to));
    const FileRows file(from, kChannels, inputs_for(to));
    const Packed matrix(to, kChannels, file.inputs);
    const Values decoded(kChannels, file.inputs);
    if (from == to)
      CALL_PACKER(pack_rows, file.rows, matrix);
    else
      CALL_PACKER(quantise_matrix, Packed(isa, file), matrix);
    for (int channel = 0; channel < kChannels; ++channel)
      CALL_PACKER(unpack_channel, matrix, channel, decoded[channel]);
    check_same_bits(decoded, Decoded(file, to));
  };
  for (Format format : formats_of(isa)) {
    if (format != Format::kBf12) compare(format, format);
  }
  for (Format from : {Format::kF32, Format::kF16, Format::kBf16, Format::kQ8_0})
    for (Format to : {Format::kQ8_0, Format::kQ5_0, Format::kQ4_0}) compare(from, to);
}

TEST(kBase, bf12_keeps_every_bit_of_any_weights) {
  // The share of weights that are random bits: from none to all.
  for (int wild : {0, 1, 30, 1000}) {
    note("%d in 1000 are random", wild);
    const FileRows file(Format::kBf12, kChannels, 96);
    for (int64_t at = 0; at < file.bytes; at += 2) {
      if (int(random_bits() % 1000) < wild) file.memory.data[at + 1] = random_bits();
    }
    const Packed matrix(isa, file);
    const Values decoded(kChannels, file.inputs);
    for (int channel = 0; channel < kChannels; ++channel)
      CALL_PACKER(unpack_channel, matrix, channel, decoded[channel]);
    check_same_bits(decoded, Decoded(file));
  }
}

TEST(kAnySet, bf12_multiplies_to_the_same_bits_as_bf16) {
  if (formats_of(isa)[0] > Format::kBf12) return;
  const FileRows file(Format::kBf12, kChannels, inputs_for(Format::kBf12));
  const Packed bf12(isa, file), bf16(Format::kBf16, kChannels, file.inputs);
  CALL_PACKER(pack_rows, file.rows, bf16);
  check(*bf12.exceptions.used > 0, "the weights have no exception");
  for (int rows : {1, 3, 5, 6, 7, 10, 11, 13, 22, 50}) {
    const Values x(rows, file.inputs, -2, 2), out(rows, kChannels), expected(rows, kChannels);
    matmul(isa, {.matrix = bf12, .x = x, .out = out});
    matmul(isa, {.matrix = bf16, .x = x, .out = expected});
    check_same_bits(out, expected);
  }
}

TEST(kAnySet, matmul_of_integers_matches_a_scalar_sum) {
  for (Format format : formats_of(isa)) {
    const FileRows file(format, kChannels, inputs_for(format));
    for (int rows : {1, 26}) {
      note("format %d, %d rows", int(format), rows);
      // Every 8 inputs that can share a scale have a 127, and too little else to raise it above 1.
      const Values x(rows, file.inputs);
      for (int row = 0; row < rows; ++row) {
        for (int i = 0; i < x.width; ++i) x[row][i] = int(random_bits() % 41) - 20;
        for (int start = 0; start + 16 <= x.width; start += 16) {
          const int at = start + random_bits() % 16;
          for (int i : {at, at ^ 2}) x[row][i] = random_bits() % 2 ? 127 : -127, x[row][i ^ 1] = 0;
        }
      }
      check_matmul(isa, file, x);
    }
  }
}

TEST(kAnySet, extreme_quants_overflow_no_accumulator) {
  constexpr float kPairs[][2] = {{127, 127}, {-127, -127}, {127, -127}, {-127, 127},
                                 {127, 1},   {-1, -127},   {0, 0}};
  for (Format format : formats_of(isa)) {
    if (!is_quantised(format)) continue;
    const Values x(28, superblock_inputs(format));
    for (int row = 0; row < x.count; ++row) {
      for (int i = 0; i < x.width; ++i) x[row][i] = kPairs[row % 7][i % 2];
    }
    for (int byte : {0x00, 0x7f, 0x80, 0x81, 0xff}) {
      const FileRows file(format, 2, x.width, byte);
      for (int rows : {3, 28}) {
        note("format %d, bytes of %#x, %d rows", int(format), byte, rows);
        // Beside 8-bit weights, equal activations may round to 31 steps.
        check_matmul(isa, file, x.slice(0, rows), 0.013);
      }
    }
  }
}

TEST(kAnySet, quantising_activations_costs_under_one_percent) {
  for (Format format : formats_of(isa)) {
    note("format %d", int(format));
    const FileRows file(format, kChannels, inputs_for(format));
    const Decoded weights(file);
    const Values x(3, file.inputs, -2, 2), out(3, kChannels);
    matmul(isa, {.matrix = Packed(isa, file), .x = x, .out = out});
    double error = 0, size = 0;
    for (int channel = 0; channel < kChannels; ++channel) {
      for (int row = 0; row < x.count; ++row)
        error += std::pow(out[row][channel] - weights.dot(channel, x[row]), 2);
      // The expected square of the dot product, for x uniform in [-2, 2].
      size += x.count * weights.dot(channel, weights[channel]) * 4 / 3;
    }
    check_near(std::sqrt(error / size), 0, 0.01);
  }
}

TEST(kAnySet, a_massive_activation_leaves_the_other_blocks_accurate_at_any_scale) {
  if (rounds_to_bf16(isa)) return;
  for (Format format : {Format::kQ8_0, Format::kQ4_0, Format::kQ4K, Format::kQ6K}) {
    const FileRows file(format, kChannels, inputs_for(format));
    const Decoded weights(file);
    for (float scale : {1e-15f, 1.0f, 1e20f}) {
      note("format %d, scale %g", int(format), scale);
      // The second row is the first one's massive block alone, so their difference is the rest.
      const Values x(2, file.inputs, -scale, scale), out(2, kChannels);
      for (int i = 0; i < x.width; ++i) x[1][i] = i < kBlock ? x[0][i] *= 300 : 0;
      matmul(isa, {.matrix = Packed(isa, file), .x = x, .out = out});
      double error = 0, size = 0;
      for (int channel = 0; channel < kChannels; ++channel) {
        const double rest = weights.dot(channel, x[0]) - weights.dot(channel, x[1]);
        error += std::pow(double(out[0][channel]) - out[1][channel] - rest, 2), size += rest * rest;
      }
      check_near(std::sqrt(error / size), 0, 0.015);
    }
  }
}

TEST(kAnySet, a_second_pass_over_outliers_removes_their_rounding_at_every_row_count) {
  if (rounds_to_bf16(isa) || !linked_matmul_table(isa)(Format::kQ8_0).pack_outliers) return;
  for (Format format : formats_of(isa)) {
    if (!is_quantised(format)) continue;
    note("format %d", int(format));
    const FileRows file(format, kChannels, 256);
    const Packed matrix(isa, file);
    const Decoded weights(file);
    const Values x(27, file.inputs, -1, 1), once(x.count, kChannels), twice(x.count, kChannels);
    for (int row = 0; row < x.count; ++row) {
      for (int outlier = 0; outlier < 2; ++outlier) x[row][random_bits() % x.width] = 100 - row;
    }
    std::fill_n(x[1], x.width, 0.0f);
    const Buffer outliers(x.count * kOutlierRowBytes);
    matmul(isa, {.matrix = matrix, .x = x, .out = once});
    matmul(isa, {.matrix = matrix, .x = x, .out = twice, .outliers = outliers.data}, 2);
    double before = 0, after = 0;
    for (int row = 0; row < x.count; ++row) {
      for (int channel = 0; channel < kChannels; ++channel) {
        const double exact = weights.dot(channel, x[row]);
        before += std::pow(once[row][channel] - exact, 2);
        after += std::pow(twice[row][channel] - exact, 2);
      }
    }
    check_near(std::sqrt(after / before), 0, 0.1);
    for (int rows : {1, 4}) {
      const Values out(rows, kChannels);
      matmul(isa, {.matrix = matrix, .x = x.slice(7, rows), .out = out, .outliers = outliers.data});
      check_same_bits(out, twice.slice(7, rows));
    }
  }
}

TEST(kAnySet, matmul_is_bitwise_equal_across_tiles_threads_and_arm_extensions) {
  for (Format format : formats_of(isa)) {
    const FileRows file(format, kChannels, std::min(256, inputs_for(format)));
    const Packed matrix(isa, file);
    const Values x(50, file.inputs, -2, 2), together(x.count, kChannels);
    const bool as_base = is_quantised(format) && base_isa(isa) == Isa::kNeon;
    matmul(as_base ? host_isa(isa) : isa, {.matrix = matrix, .x = x, .out = together});
    for (int rows : {1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 29}) {
      note("format %d, %d rows", int(format), rows);
      const int first = random_bits() % (x.count - rows + 1);
      const Values out(rows, kChannels);
      matmul(isa, {.matrix = matrix, .x = x.slice(first, rows), .out = out}, rows % 6 == 5 ? 3 : 1);
      check_same_bits(out, together.slice(first, rows));
    }
  }
}

TEST(kAnySet, matmul_is_bitwise_equal_across_row_blocks) {
  const Packed matrix(isa, FileRows(Format::kQ4_0, 5, 4096));
  const Values x(101, matrix.inputs, -2, 2), together(x.count, 5), alone(1, 5);
  matmul(isa, {.matrix = matrix, .x = x, .out = together}, 2);
  for (int row : {0, 50, 100}) {
    matmul(isa, {.matrix = matrix, .x = x.slice(row, 1), .out = alone});
    check_same_bits(alone, together.slice(row, 1));
  }
}

TEST(kAnySet, a_nan_affects_only_its_own_row) {
  for (Format format : formats_of(isa)) {
    note("format %d", int(format));
    const Packed matrix(isa, FileRows(format, 3, inputs_for(format)));
    const Values x(3, matrix.inputs, -2, 2), out(3, 3);
    x[1][random_bits() % x.width] = NAN;
    matmul(isa, {.matrix = matrix, .x = x, .out = out});
    for (int row = 0; row < 3; ++row)
      check(std::isnan(out[row][2]) == (row == 1), "the NaN was lost, or reached another row");
  }
}

// INT8 weights made from these, and what they then are.
struct Int8Weights {
  Int8Weights(Isa isa, const Rows& floats)
      : matrix(Format::kInt8, floats.count, floats.width), decoded(floats.count, floats.width) {
    const Packed stored(Format::kF32, floats.count, floats.width);
    const SourceRows rows{
        Format::kF32, (uint8_t*)floats.data, floats.count, floats.stride * 4, 0, -1};
    CALL_PACKER(pack_rows, rows, stored);
    CALL_PACKER(quantise_matrix, stored, matrix);
    for (int channel = 0; channel < floats.count; ++channel)
      CALL_PACKER(unpack_channel, matrix, channel, decoded[channel]);
  }

  const Packed matrix;
  const Values decoded;
};

double dot(const float* a, const float* b, int size) {
  double sum = 0;
  for (int i = 0; i < size; ++i) sum += double(a[i]) * b[i];
  return sum;
}

TEST(kBase, int8_is_within_two_percent_and_bitwise_equal_across_tiles) {
  for (int inputs : {32, 160, 1024}) {
    const Values floats(kChannels, inputs, -1, 1), x(29, inputs, -2, 2), together(29, kChannels);
    const Int8Weights weights(isa, floats);
    x[28][inputs - 1] = NAN;
    matmul(isa, {.matrix = weights.matrix, .x = x, .out = together});
    check(std::isnan(together[28][0]), "the NaN was lost");
    double error = 0, size = 0;
    for (int i = 0; i < 28 * kChannels; ++i) {
      const double expected = dot(floats[i % kChannels], x[i / kChannels], inputs);
      error += std::pow(together[i / kChannels][i % kChannels] - expected, 2);
      size += expected * expected;
    }
    check_near(std::sqrt(error / size), 0, 0.02);
    for (int rows : {1, 2, 3, 4, 5, 6, 7, 13}) {
      const Values out(rows, kChannels);
      matmul(isa, {.matrix = weights.matrix, .x = x.slice(rows, rows), .out = out}, 1 + rows % 3);
      check_same_bits(out, together.slice(rows, rows));
    }
  }
}

TEST(kBase, int8_overflows_nothing_where_activations_equal_the_weights) {
  for (int inputs : {32, 8192}) {
    // From one input in 32 to all of them, of either sign.
    const Values x(16, inputs), out(16, 16);
    for (int row = 0; row < x.count; ++row) {
      const int period = std::array{1, 2, 3, 4, 7, 8, 16, 32}[row / 2];
      for (int i = 0; i < inputs; ++i) x[row][i] = i % period ? 0 : row % 2 ? -3 : 3;
    }
    const Int8Weights weights(isa, x);
    matmul(isa, {.matrix = weights.matrix, .x = x, .out = out});
    for (int i = 0; i < 16 * 16; ++i) {
      note("%d inputs, row %d, channel %d", inputs, i / 16, i % 16);
      const double expected = dot(weights.decoded[i % 16], x[i / 16], inputs);
      check_near(out[i / 16][i % 16], expected, 0.02 * std::abs(expected));
    }
  }
}

TEST(kBase, gelu_after_quantised_weights_is_within_its_stated_error) {
  const Packed matrix(isa, FileRows(Format::kQ8_0, kChannels, 32));
  const Values x(1, 32, 0, 0), bias(1, 2 * kPanel), out(1, kChannels);
  for (int round = 0; round < 40; ++round) {
    for (int i = 0; i < bias.width; ++i) bias[0][i] = uniform(-1, 1) * (round % 4 ? 5 : 100);
    matmul(
        isa,
        {.matrix = matrix, .bias = bias[0], .activation = Activation::kGelu, .x = x, .out = out});
    for (int i = 0; i < kChannels; ++i)
      check_near(out[0][i], activate(Activation::kGelu, bias[0][i]), 2.3e-4);
  }
}

TEST(kBase, a_projection_fuses_norm_bias_gate_and_residual) {
  for (bool gated : {false, true}) {
    const int width = 21, inputs = 45, channels = gated ? 64 : width;
    const FileRows file(Format::kF32, channels, inputs);
    const Decoded weights(file);
    const Values x(5, inputs, -2, 2), residual(5, width, -1, 1), out(5, width);
    const Values bias(1, round_up(channels, kPanel), -1, 1), factors(2, inputs, -1, 1);
    const Norm norm{inputs, 1e-5f, true, factors[0], factors[1]};
    matmul(isa, {.matrix = Packed(isa, file),
                 .norm = norm,
                 .bias = bias[0],
                 .activation = Activation::kSilu,
                 .gated = gated,
                 .x = x,
                 .residual = residual,
                 .out = out});
    for (int row = 0; row < x.count; ++row) {
      const auto y = normed(norm, x[row], inputs);
      const auto sum = [&](int at) { return weights.dot(at, y.data()) + bias[0][at]; };
      for (int i = 0; i < width; ++i) {
        const int at = gated ? i / 16 * kPanel + i % 16 : i;
        check_near(out[row][i], silu(sum(at)) * (gated ? sum(at + 16) : 1) + residual[row][i],
                   1e-4);
      }
    }
  }
}

TEST(kAnySet, experts_match_a_scalar_sum_and_are_batch_invariant) {
  constexpr int kExperts = 3, kTopK = 2, kWidth = 64, kHidden = 32, kRows = 70;
  for (Format format : {Format::kF32, Format::kBf12, Format::kQ4_0}) {
    const FileRows up_file(format, kExperts * 2 * kHidden, kWidth);
    const FileRows down_file(format, kExperts * kWidth, kHidden);
    const Packed gate_up(isa, up_file), down(isa, down_file);
    const Values x(kRows, kWidth, -1, 1), routes(kRows, 2 * kTopK, 0, 1), all(kRows, kWidth);
    for (int row = 0; row < kRows; ++row) routes[row][0] = 1, routes[row][1] = row % 3 ? 0 : 2;
    const auto run = [&](int first, const Rows& out, int thread_count) {
      Experts op{.gate_up = gate_up,
                 .down = down,
                 .count = kExperts,
                 .top_k = kTopK,
                 .activation = Activation::kSilu,
                 .x = x.slice(first, out.count),
                 .routes = routes.slice(first, out.count),
                 .out = out};
      const Threads threads(thread_count, ExpertsScratch(op).bytes, linked_matmul_table(isa));
      const Buffer shared(ExpertsLayout(op, out.count).bytes);
      op.shared = shared.data;
      CALL(run_experts, op, threads.workspace);
    };
    run(0, all, 2);
    for (int rows : {1, 9}) {
      note("format %d, %d rows", int(format), rows);
      const Values out(rows, kWidth);
      run(20, out, 3);
      check_same_bits(out, all.slice(20, rows));
    }

    const bool rounds = is_quantised(format) || (rounds_to_bf16(isa) && format != Format::kF32);
    const Decoded up_weights(up_file), down_weights(down_file);
    for (int row = 0; row < kRows; row += 23) {
      double expected[kWidth] = {}, hidden[kHidden], largest = 0;
      for (int slot = 0; slot < kTopK; ++slot) {
        const int expert = routes[row][slot];
        for (int i = 0; i < kHidden; ++i) {
          const int at = expert * 2 * kHidden + i / 16 * kPanel + i % 16;
          hidden[i] = silu(up_weights.dot(at, x[row])) * up_weights.dot(at + 16, x[row]);
        }
        for (int i = 0; i < kWidth; ++i)
          expected[i] += routes[row][kTopK + slot] * down_weights.dot(expert * kWidth + i, hidden);
      }
      for (double value : expected) largest = std::fmax(largest, std::abs(value));
      for (int i = 0; i < kWidth; ++i)
        check_near(all[row][i], expected[i], largest * (rounds ? 0.03 : 1e-5));
    }
  }
}

TEST(kAnySet, the_roofline_counts_four_or_eight_int8_operations_per_float_one) {
  Threads threads(2);
  dispatch_among<INFERENCE_SETS>(isa, [&]<Isa I>() {
    constexpr Isa kOwner = isa_row(I).quantised;
    const double floats = peak_multiply_adds<kOwner>(false, 3, threads.pool);
    check(floats > 0 && peak_multiply_adds<kOwner>(true, 3, threads.pool) ==
                            (kOwner == Isa::kNeonI8mm ? 8 : 4) * floats,
          "wrong count");
  });
}

}  // namespace unpad::test
