#include "kernels/matrix.h"

#include "bindings/bindings.h"
#include "kernels/projection.h"
#include "runtime/cpu_context.h"
#include "runtime/memory.h"
#include "runtime/omp_pool.h"

namespace unpad {

using namespace nb::literals;

namespace {

Matrix checked_matrix(Format format, int channels, int inputs) {
  require(channels >= 1 && inputs >= 1 && channels <= 1 << 26 && inputs <= 1 << 24,
          "a matrix's shape is out of range");
  require(format < Format::kBf12 || inputs % superblock_inputs(format) == 0,
          "a quantised or bf12 row must hold whole blocks");
  require(format != Format::kInt8 || inputs <= kInt8MaxInputs, "an int8 row is too long");
  return {format, channels, inputs, nullptr};
}

void fill(const Matrix& matrix, const CpuContext& cpu, Array<const uint8_t, 2> raw, Format format,
          int first, int half) {
  require(format == matrix.format && format != Format::kBf12 && format != Format::kInt8,
          "rows are of another format");
  require(raw.shape(0) >= 1 && raw.shape(0) <= size_t(matrix.channels), "too many rows, or none");
  require(raw.shape(1) * superblock_inputs(format) ==
              size_t(matrix.inputs) * superblock_file_bytes(format),
          "rows have the wrong length");
  const SourceRows rows{format, raw.data(), int(raw.shape(0)), int64_t(raw.shape(1)), first, half};
  require(first >= 0 && half >= -1 && half <= 1 && rows.channel(rows.count - 1) < matrix.channels,
          "rows lie outside the matrix");
  nb::gil_scoped_release unlocked;
  UNPAD_DISPATCH(cpu.isa, pack_rows, rows, matrix);
}

// Makes `count` panels from `first` on, out of the first panels of `from`.
void convert(const Matrix& matrix, const CpuContext& cpu, const Matrix& from, int first,
             int count) {
  const bool compresses = matrix.format == Format::kBf12 && from.format == Format::kBf16;
  const bool quantises = (stored_as(matrix.format) == Format::kQ8_0 ||
                          matrix.format == Format::kQ4_0 || matrix.format == Format::kQ5_0) &&
                         from.format <= Format::kQ8_0 && from.format != Format::kBf12;
  require(compresses || quantises, "a matrix cannot be converted to that format");
  require(from.inputs == matrix.inputs, "the matrices differ in width");
  require(first >= 0 && count >= 0 && count <= from.panels() && first <= matrix.panels() - count,
          "panels lie outside the matrix");
  nb::gil_scoped_release unlocked;
  const Matrix to = matrix.slice(first, count);
  if (quantises) return UNPAD_DISPATCH(cpu.isa, quantise_matrix, from, to);
  require(UNPAD_DISPATCH(cpu.isa, compress_matrix, from, to), "the exceptions' memory is full");
}

// Frees the memory of `count` panels from `first` on, until they are filled again.
void release(const Matrix& matrix, const CpuContext& cpu, int first, int count) {
  require(matrix.format != Format::kBf12, "bf12's exceptions cannot be freed");
  require(first >= 0 && count >= 0 && first <= matrix.panels() - count,
          "panels lie outside the matrix");
  const int streams = stream_count(cpu.isa);
  const int64_t start = ceil_div(matrix.first_block(first), streams) * matrix.block_bytes();
  const int64_t end = matrix.first_block(first + count) / streams * matrix.block_bytes();
  for (int stream = 0; stream < streams; ++stream) {
    uint8_t* const data = matrix.data + stream * matrix.stream_stride;
    release_pages(data + start, data + end);
  }
  uint8_t* const headers = matrix.headers();
  const int64_t header_bytes = panel_header_bytes(matrix.format, matrix.blocks());
  release_pages(headers + first * header_bytes, headers + (first + count) * header_bytes);
}

// More than one thread is for training: they are PyTorch's.
void dequantise_blocks(Format format, Array<const uint8_t, 2> blocks, Array<float, 2> out,
                       int threads) {
  require(is_quantised(format) && format != Format::kInt8, "the format is not a quantised type");
  require(blocks.shape(1) == size_t(superblock_file_bytes(format)) &&
              out.shape(1) == size_t(superblock_inputs(format)) && out.shape(0) == blocks.shape(0),
          "blocks have the wrong shape");
  static const Isa isa = parse_isa(supported_isa_names().front());
  const OmpPool pool(threads);
  const int64_t count = blocks.shape(0), task_blocks = (1 << 16) / out.shape(1);
  const auto run = [&](int64_t first, int64_t most) {
    UNPAD_DISPATCH(isa, dequantise, format, blocks.data() + first * blocks.shape(1),
                   std::min(most, count - first), out.data() + first * out.shape(1));
  };
  nb::gil_scoped_release unlocked;
  if (threads == 1) return run(0, count);
  pool.run(ceil_div(count, task_blocks),
           [&](int64_t task, int) { run(task * task_blocks, task_blocks); });
}

// The first line counts those that are used.
Bf12Exceptions exceptions_in(Memory* memory) {
  require(memory && memory->size() >= 128, "bf12 needs memory for its exceptions");
  const int64_t capacity = std::min<int64_t>(memory->size() / 64 - 1, UINT32_MAX);
  return {memory->data() + 64, capacity, reinterpret_cast<int64_t*>(memory->data())};
}

}  // namespace

void bind_matrix(nb::module_& module) {
  nb::enum_<Format>(module, "Format")
      .value("f32", Format::kF32)
      .value("f16", Format::kF16)
      .value("bf16", Format::kBf16)
      .value("bf12", Format::kBf12)
      .value("q8_0", Format::kQ8_0)
      .value("q4_0", Format::kQ4_0)
      .value("q4_1", Format::kQ4_1)
      .value("q5_0", Format::kQ5_0)
      .value("q5_1", Format::kQ5_1)
      .value("iq4_nl", Format::kIq4Nl)
      .value("iq4_xs", Format::kIq4Xs)
      .value("q2_k", Format::kQ2K)
      .value("q3_k", Format::kQ3K)
      .value("q4_k", Format::kQ4K)
      .value("q5_k", Format::kQ5K)
      .value("q6_k", Format::kQ6K)
      .value("mxfp4", Format::kMxfp4)
      .value("nvfp4", Format::kNvfp4)
      .value("nvfp4_scaled", Format::kNvfp4Scaled)
      .value("q1_0", Format::kQ1_0)
      .value("q2_0", Format::kQ2_0)
      .value("tq1_0", Format::kTq1_0)
      .value("tq2_0", Format::kTq2_0)
      .value("iq1_s", Format::kIq1S)
      .value("iq1_m", Format::kIq1M)
      .value("iq2_xxs", Format::kIq2Xxs)
      .value("iq2_xs", Format::kIq2Xs)
      .value("iq2_s", Format::kIq2S)
      .value("iq3_xxs", Format::kIq3Xxs)
      .value("iq3_s", Format::kIq3S)
      .value("int8", Format::kInt8);
  module.attr("INT8_MAX_INPUTS") = kInt8MaxInputs;

  // Returns (bytes of the matrix, bytes of one packed activation row, bytes of scratch per thread).
  module.def("matrix_sizes", [](Format format, int channels, int inputs) {
    const Matrix matrix = checked_matrix(format, channels, inputs);
    return nb::make_tuple(matrix.bytes(), packed_row_bytes(matrix),
                          projection_scratch_bytes(matrix));
  });

  module.def("dequantise", &dequantise_blocks, "format"_a, "blocks"_a, "out"_a.noconvert(),
             "threads"_a = 1);

  nb::class_<Matrix>(module, "Matrix")
      .def(
          "__init__",
          [](Matrix* self, Memory& memory, int64_t offset, Format format, int channels, int inputs,
             Memory* exceptions) {
            Matrix matrix = checked_matrix(format, channels, inputs);
            matrix.data = memory.range(offset, matrix.bytes());
            if (format == Format::kBf12) matrix.exceptions = exceptions_in(exceptions);
            new (self) Matrix(matrix);
          },
          "memory"_a, "offset"_a, "format"_a, "channels"_a, "inputs"_a, "exceptions"_a = nb::none(),
          nb::keep_alive<1, 2>(), nb::keep_alive<1, 7>())
      .def("convert", &convert, "cpu"_a, "source"_a, "first_panel"_a, "panels"_a)
      .def("release", &release, "cpu"_a, "first_panel"_a, "panels"_a)
      .def("fill", &fill, "cpu"_a, "rows"_a, "format"_a, "first"_a, "half"_a);
}

}  // namespace unpad
