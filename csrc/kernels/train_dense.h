// Training kernels that need no sequence boundaries: the matmul, and ops on each row.
//
// As in train_ops.h, results are bitwise reproducible for any number of threads.
#pragma once

#include "kernels/rowwise.h"
#include "kernels/train_ops.h"

namespace unpad::train {

// An operand of the matmul. If `transposed`, `stored` holds its columns as rows.
struct Operand {
  Matrix stored;
  bool transposed;
};

// to = scale * lhs * rhs + addend. The addend is optional, and may be `to`.
struct Product {
  Matrix to, addend;
  Operand lhs, rhs;
  int64_t rows, columns, depth;
  float scale;
};

// A row-major view of float32 or bfloat16. `data` is null for an absent optional argument.
struct Activations {
  void* data = nullptr;
  int64_t stride = 0;
  bool bf16 = false;

  explicit operator bool() const { return data; }
};

struct RowShape {
  int64_t rows, columns;
};

// The next two run forward without `dy`, and write y. With it, they write the other gradients.
struct RmsNormTensors {
  Activations x, y, dy, dx;
  const float* weight;
  float* dweight;  // optional
};
struct GateTensors {
  Activations gate, x, y, dy, dgate, dx;
};

// Rotates columns start + i and start + pairs + i of each head, and copies the others.
struct RopeTensors {
  Activations x, y;
  Matrix angles;  // the cosines, then the sines
  int64_t head_size, start, pairs;
  bool inverse;
};

struct CrossEntropyTensors {
  Activations logits;
  const int64_t* targets;
  float* losses;
  const float* dlosses;  // if given, the logits are replaced by their gradients
  float cap;             // if not 0, a logit counts as cap * tanh(logit / cap)
};

template <Isa>
void multiply(const Product&, const OmpPool&);
template <Isa>
void rms_norm(RowShape, int64_t group, float eps, const RmsNormTensors&, const OmpPool&);
// The activation is kSilu or kGeluTanh.
template <Isa>
void gate(RowShape, Activation, const GateTensors&, const OmpPool&);
template <Isa>
void rope(RowShape, const RopeTensors&, const OmpPool&);
template <Isa>
void cross_entropy(RowShape, const CrossEntropyTensors&, const OmpPool&);
template <Isa>
double sum_of_squares(const float* x, int64_t count, const OmpPool&);

}  // namespace unpad::train
