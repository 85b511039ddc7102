// Random weights and scalar references for the matmul tests.
#pragma once

#include "file_rows.h"
#include "kernels/matrix.h"
#include "kernels/rowwise.h"

namespace unpad::test {

// Weights must be packed in as many streams as the matmul kernels read.
constexpr Isa packer_isa(Isa isa) {
  return stream_count(host_isa(isa)) == stream_count(isa) ? host_isa(isa) : Isa::kPortable;
}

#define CALL_PACKER(kernel, ...) \
  dispatch_among<INFERENCE_SETS>(isa, [&]<Isa I>() { kernel<packer_isa(I)>(__VA_ARGS__); })

struct Packed : private Buffer, Matrix {
  Packed(Format format, int channels, int inputs)
      : Buffer(Matrix{format, channels, inputs}.bytes(), 0),
        Matrix{format, channels, inputs, Buffer::data},
        lines_(format == Format::kBf12 ? total_blocks() * kQuads * 64 : 0) {
    exceptions = {lines_.data, total_blocks() * kQuads, &used_};
  }

  Packed(Isa isa, const FileRows& file) : Packed(file.format, file.rows.count, file.inputs) {
    if (format == Format::kBf12) {
      const Packed bf16(Format::kBf16, channels, inputs);
      CALL_PACKER(pack_rows, file.rows, bf16);
      CALL_BASE(compress_matrix, bf16, *this);
    } else {
      CALL_PACKER(pack_rows, file.rows, *this);
    }
  }

 private:
  const Buffer lines_;
  int64_t used_ = 0;
};

// The weights as dequantised by the portable build, which the Python tests compare with the gguf
// package.
struct Decoded : Values {
  Decoded(const FileRows& file, Format format) : Values(file.rows.count, file.inputs) {
    const Packed stored(file.rows.format, count, width), quantised(format, count, width);
    pack_rows<Isa::kPortable>(file.rows, stored);
    if (format != stored.format) quantise_matrix<Isa::kPortable>(stored, quantised);
    const Matrix& matrix = format != stored.format ? quantised : stored;
    for (int channel = 0; channel < count; ++channel)
      unpack_channel<Isa::kPortable>(matrix, channel, (*this)[channel]);
  }
  explicit Decoded(const FileRows& file) : Decoded(file, file.rows.format) {}

  template <class Number>
  double dot(int channel, const Number* x) const {
    const float* weights = (*this)[channel];
    double sum = 0;
    for (int i = 0; i < width; ++i) sum += double(weights[i]) * x[i];
    return sum;
  }
};

inline MatmulTable linked_matmul_table(Isa isa) {
  MatmulTable table = nullptr;
  dispatch_among<INFERENCE_SETS>(isa, [&]<Isa I>() { table = matmul_table<I>; });
  return table;
}

inline double activate(Activation activation, double x) {
  switch (activation) {
    case Activation::kSilu:
      return silu(x);
    case Activation::kGelu:
      return x * std::erfc(-x / std::sqrt(2.0)) / 2;
    case Activation::kGeluTanh:
      return x * (1 + std::tanh(std::sqrt(2 / M_PI) * (x + 0.044715 * x * x * x))) / 2;
    case Activation::kRelu:
      return x < 0 ? 0 : x;
    case Activation::kRelu2:
      return x < 0 ? 0 : x * x;
    case Activation::kSigmoid:
      return sigmoid(x);
    default:
      return x;
  }
}

inline std::vector<double> normed(const Norm& norm, const float* x, int width) {
  std::vector<double> y(width);
  for (int start = 0; start < width; start += norm.group) {
    double mean = 0, variance = 0;
    const int end = start + norm.group;
    for (int i = start; i < end && norm.subtract_mean; ++i) mean += double(x[i]) / norm.group;
    for (int i = start; i < end; ++i) variance += (x[i] - mean) * (x[i] - mean) / norm.group;
    for (int i = start; i < end; ++i)
      y[i] = (x[i] - mean) / std::sqrt(variance + norm.eps) * norm.weight[i] +
             (norm.bias ? norm.bias[i] : 0);
  }
  return y;
}

}  // namespace unpad::test
