#include "kernels/experts.h"
#include "kernels/limits.h"
#include "kernels/projection.h"
#include "weights.h"

namespace unpad::test {
namespace {

constexpr int kChannels = 37;  // a strip and a part of one

int inputs_for(Format format) {
  return !is_quantised(format) ? 77 : unit_inputs(format) == kBlock ? 96 : 512;
}

// Sets that only add a dot product share their base's float products.
std::vector<Format> formats_of(Isa isa) {
  std::vector<Format> formats;
  for (int index = isa == base_of(isa) ? 0 : kFirstQuantised; index < kFormats; ++index)
    formats.push_back(Format(index));
  return formats;
}

void multiply(Isa isa, Projection op, int thread_count = 1) {
  const Threads threads(thread_count, projection_scratch_bytes(op.matrix), integers_of(isa));
  const Buffer staged(op.x.count * staged_row_bytes(op.matrix));
  op.staged = staged.data;
  CALL(project, op, threads.workspace);
}

// For rows that lose nothing to quantisation, so that one wrong level shows.
void check_exact_product(Isa isa, const FileRows& file, const Rows& x) {
  const Decoded weights(file);
  const Values out(x.count, weights.count);
  multiply(isa, {.matrix = Packed(isa, file), .x = x, .out = out});
  for (int channel = 0; channel < weights.count; ++channel) {
    // Floats round in proportion to the terms, which include a zero point or minimum.
    double largest = 1e-2;
    for (int i = 0; i < x.width; ++i) largest = std::fmax(largest, std::abs(weights[channel][i]));
    for (int row = 0; row < x.count; ++row)
      check_near(out[row][channel], weights.times(channel, x[row]), 1e-6 * largest * 127 * x.width);
  }
}

}  // namespace

TEST(kBase, packed_weights_decode_as_in_the_portable_build) {
  const auto compare = [&](Format from, Format to) {
    note("format %d as %d", int(from), int(to));
    const FileRows file(from, kChannels, inputs_for(to));
    const Packed matrix(to, kChannels, file.inputs);
    const Values decoded(kChannels, file.inputs);
    CALL(pack_rows, file.rows, matrix);
    for (int channel = 0; channel < kChannels; ++channel)
      CALL(unpack_channel, matrix, channel, decoded[channel]);
    check_same_bits(decoded, Decoded(file, to));
  };
  for (Format format : formats_of(isa)) compare(format, format);
  for (Format from : {Format::kF32, Format::kF16, Format::kBf16, Format::kQ8_0})
    compare(from, Format::kQ8_0), compare(from, Format::kQ4_0);
}

TEST(kAnySet, products_of_whole_numbers_match_a_scalar_sum) {
  for (Format format : formats_of(isa)) {
    const FileRows file(format, kChannels, inputs_for(format));
    for (int rows : {1, 26}) {
      note("format %d, %d rows", int(format), rows);
      // Each block reaches 127, and no pair adds up to more, so its scale is 1.
      const Values x(rows, file.inputs);
      for (int row = 0; row < rows; ++row) {
        for (int i = 0; i < x.width; ++i) x[row][i] = int(random_bits() % 127) - 63;
        for (int start = 0; start + kBlock <= x.width; start += kBlock) {
          const int at = start + random_bits() % kBlock;
          x[row][at] = random_bits() % 2 ? 127 : -127, x[row][at ^ 1] = 0;
        }
      }
      check_exact_product(isa, file, x);
    }
  }
}

TEST(kAnySet, extreme_levels_overflow_no_sum) {
  constexpr float kPairs[][2] = {{127, 127}, {-127, -127}, {127, -127}, {-127, 127},
                                 {127, 1},   {-1, -127},   {0, 0}};
  for (Format format : formats_of(isa)) {
    if (!is_quantised(format)) continue;
    const Values x(28, unit_inputs(format));
    for (int row = 0; row < x.count; ++row) {
      for (int i = 0; i < x.width; ++i) x[row][i] = kPairs[row % 7][i % 2];
    }
    for (int byte : {0x00, 0x7f, 0x80, 0x81, 0xff}) {
      const FileRows file(format, 2, x.width, byte);
      for (int rows : {3, 28}) {
        note("format %d, bytes of %#x, %d rows", int(format), byte, rows);
        check_exact_product(isa, file, x.slice(0, rows));
      }
    }
  }
}

TEST(kAnySet, rounding_the_rows_costs_under_one_percent) {
  for (Format format : formats_of(isa)) {
    note("format %d", int(format));
    const FileRows file(format, kChannels, inputs_for(format));
    const Decoded weights(file);
    const Values x(3, file.inputs, -2, 2), out(3, kChannels);
    multiply(isa, {.matrix = Packed(isa, file), .x = x, .out = out});
    double error = 0, size = 0;
    for (int channel = 0; channel < kChannels; ++channel) {
      for (int row = 0; row < x.count; ++row)
        error += std::pow(out[row][channel] - weights.times(channel, x[row]), 2);
      // The mean square of a sum of such products.
      size += x.count * weights.times(channel, weights[channel]) * 4 / 3;
    }
    check_near(std::sqrt(error / size), 0, 0.01);
  }
}

TEST(kAnySet, a_row_has_the_same_bits_in_any_tile_on_any_threads_and_in_the_base_set) {
  for (Format format : formats_of(isa)) {
    const FileRows file(format, kChannels, std::min(256, inputs_for(format)));
    const Packed matrix(isa, file);
    const Values x(29, file.inputs, -2, 2), together(x.count, kChannels);
    multiply(host_of(isa), {.matrix = matrix, .x = x, .out = together});
    for (int rows : {1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 29}) {
      note("format %d, %d rows", int(format), rows);
      const int first = random_bits() % (x.count - rows + 1);
      const Values out(rows, kChannels);
      multiply(isa, {.matrix = matrix, .x = x.slice(first, rows), .out = out},
               rows % 6 == 5 ? 3 : 1);
      check_same_bits(out, together.slice(first, rows));
    }
  }
}

TEST(kAnySet, rows_in_several_panels_have_the_bits_of_a_row_alone) {
  const Packed matrix(isa, FileRows(Format::kQ4_0, 5, 4096));
  const Values x(101, matrix.inputs, -2, 2), together(x.count, 5), alone(1, 5);
  multiply(isa, {.matrix = matrix, .x = x, .out = together}, 2);
  for (int row : {0, 50, 100}) {
    multiply(isa, {.matrix = matrix, .x = x.slice(row, 1), .out = alone});
    check_same_bits(alone, together.slice(row, 1));
  }
}

TEST(kAnySet, a_nan_spoils_its_own_row_only) {
  for (Format format : formats_of(isa)) {
    note("format %d", int(format));
    const Packed matrix(isa, FileRows(format, 3, inputs_for(format)));
    const Values x(3, matrix.inputs, -2, 2), out(3, 3);
    x[1][random_bits() % x.width] = NAN;
    multiply(isa, {.matrix = matrix, .x = x, .out = out});
    for (int row = 0; row < 3; ++row)
      check(std::isnan(out[row][2]) == (row == 1), "the NaN was lost, or spread");
  }
}

TEST(kBase, a_projection_norms_gates_and_adds) {
  for (bool gated : {false, true}) {
    const int width = 21, inputs = 45, channels = gated ? 64 : width;
    const FileRows file(Format::kF32, channels, inputs);
    const Decoded weights(file);
    const Values x(5, inputs, -2, 2), residual(5, width, -1, 1), out(5, width);
    const Values bias(1, round_up(channels, kStrip), -1, 1), factors(2, inputs, -1, 1);
    const Norm norm{inputs, 1e-5f, true, factors[0], factors[1]};
    multiply(isa, {.matrix = Packed(isa, file),
                   .norm = norm,
                   .bias = bias[0],
                   .function = Function::kSilu,
                   .gated = gated,
                   .x = x,
                   .residual = residual,
                   .out = out});
    for (int row = 0; row < x.count; ++row) {
      const auto y = normed(norm, x[row], inputs);
      const auto sum = [&](int at) { return weights.times(at, y.data()) + bias[0][at]; };
      for (int i = 0; i < width; ++i) {
        const int at = gated ? i / 16 * kStrip + i % 16 : i;
        check_near(out[row][i], silu(sum(at)) * (gated ? sum(at + 16) : 1) + residual[row][i],
                   1e-4);
      }
    }
  }
}

TEST(kAnySet, experts_match_a_scalar_sum_and_keep_their_bits_in_any_batch) {
  constexpr int kExperts = 3, kActive = 2, kWidth = 64, kHidden = 32, kRows = 70;
  for (Format format : {Format::kF32, Format::kQ4_0}) {
    const FileRows up_file(format, kExperts * 2 * kHidden, kWidth);
    const FileRows down_file(format, kExperts * kWidth, kHidden);
    const Packed gate_up(isa, up_file), down(isa, down_file);
    const Values x(kRows, kWidth, -1, 1), routes(kRows, 2 * kActive, 0, 1), all(kRows, kWidth);
    for (int row = 0; row < kRows; ++row) routes[row][0] = 1, routes[row][1] = row % 3 ? 0 : 2;
    const auto run = [&](int first, const Rows& out, int thread_count) {
      Experts op{.gate_up = gate_up,
                 .down = down,
                 .count = kExperts,
                 .active = kActive,
                 .function = Function::kSilu,
                 .x = x.slice(first, out.count),
                 .routes = routes.slice(first, out.count),
                 .out = out};
      const Threads threads(thread_count, ExpertsScratch(op).bytes, integers_of(isa));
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

    const Decoded up_weights(up_file), down_weights(down_file);
    for (int row = 0; row < kRows; row += 23) {
      double expected[kWidth] = {}, hidden[kHidden], largest = 0;
      for (int slot = 0; slot < kActive; ++slot) {
        const int expert = routes[row][slot];
        for (int i = 0; i < kHidden; ++i) {
          const int at = expert * 2 * kHidden + i / 16 * kStrip + i % 16;
          hidden[i] = silu(up_weights.times(at, x[row])) * up_weights.times(at + 16, x[row]);
        }
        for (int i = 0; i < kWidth; ++i)
          expected[i] +=
              routes[row][kActive + slot] * down_weights.times(expert * kWidth + i, hidden);
      }
      for (double value : expected) largest = std::fmax(largest, std::abs(value));
      for (int i = 0; i < kWidth; ++i)
        check_near(all[row][i], expected[i], largest * (is_quantised(format) ? 0.03 : 1e-5));
    }
  }
}

TEST(kAnySet, the_multiply_rate_counts_four_bytes_for_each_float) {
  Threads threads(2);
  dispatch_among<INFERENCE_SETS>(isa, [&]<Isa I>() {
    const double floats = multiply_registers<I>(false, 3, threads.pool);
    check(floats > 0 && multiply_registers<I>(true, 3, threads.pool) == 4 * floats, "wrong count");
  });
}

}  // namespace unpad::test
