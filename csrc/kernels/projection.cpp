#include "kernels/projection.h"

#include "kernels/activations.h"

namespace unpad {
using namespace simd;

namespace {

constexpr int kMinBlockRows = 48;

// The commonest cases have no branch and no partial vector, so that the CPU overlaps their rows.
template <bool kResidual, class Activate>
void finish_whole_panel(const Projection& op, int panel, int first_row, int rows, const float* acc,
                        const Activate& activate) {
  const Rows out = op.out, residual = op.residual;
  const int start = panel * kPanel, ahead = std::min(rows, op.x.count - first_row - rows);
  const float* const bias = op.bias ? op.bias + start : nullptr;
  for (int row = first_row + rows; row < first_row + rows + ahead; ++row) {
    for (int i = start; i < start + kPanel; i += 16) {
      __builtin_prefetch(out[row] + i, 1);
      if (kResidual) __builtin_prefetch(residual[row] + i);
    }
  }
  for (int row = first_row; row < first_row + rows; ++row, acc += kPanel) {
    UNPAD_UNROLL
    for (int i = 0; i < kPanel; i += kLanes) {
      const F32 y = activate(bias ? load(acc + i) + load(bias + i) : load(acc + i));
      store(out[row] + start + i, kResidual ? y + load(residual[row] + start + i) : y);
    }
  }
}

void finish_swiglu(const Projection& op, int panel, int first_row, int rows, const float* acc) {
  constexpr int kHalf = kPanel / 2;
  const int64_t stride = op.out.stride;
  float* out = op.out[first_row] + panel * kHalf;
  for (int row = 0; row < rows; ++row, acc += kPanel, out += stride) {
    __builtin_prefetch(out + rows * stride, 1);
    UNPAD_UNROLL
    for (int i = 0; i < kHalf; i += kLanes)
      store(out + i, silu(load(acc + i)) * load(acc + i + kHalf));
  }
}

void finish_clamped(const Projection& op, int panel, int first_row, int rows, const float* acc) {
  constexpr int kHalf = kPanel / 2;
  const Rows out = op.out;
  const int start = panel * kHalf, count = std::min(kHalf, out.width - start);
  const float* const bias = op.bias ? op.bias + panel * kPanel : nullptr;
  const F32 alpha = splat(op.clamp.alpha), limit = splat(op.clamp.limit);
  for (int row = first_row; row < first_row + rows; ++row, acc += kPanel) {
    const auto sum = [&](int i) { return bias ? load(acc + i) + load(bias + i) : load(acc + i); };
    for (int i = 0; i < count; i += kLanes) {
      const F32 gate = min(limit, sum(i)), up = max(-limit, min(limit, sum(i + kHalf)));
      store_partial(out[row] + start + i, gate * sigmoid(alpha * gate) * (up + 1), count - i);
    }
  }
}

void epilogue(const Projection& op, int panel, int first_row, int rows, const float* acc) {
  if (op.clamp.limit) return finish_clamped(op, panel, first_row, rows, acc);
  if (!op.gated && (panel + 1) * kPanel <= op.out.width) {
    const auto identity = [](F32 x) { return x; };
    if (op.activation == Activation::kIdentity) {
      return op.residual.data
                 ? finish_whole_panel<true>(op, panel, first_row, rows, acc, identity)
                 : finish_whole_panel<false>(op, panel, first_row, rows, acc, identity);
    }
    if (op.activation == Activation::kGelu && is_quantised(op.matrix.format) && !op.residual.data)
      return finish_whole_panel<false>(op, panel, first_row, rows, acc,
                                       [](F32 x) { return gelu_rough(x); });
    if (op.activation == Activation::kGeluTanh && !op.residual.data)
      return finish_whole_panel<false>(op, panel, first_row, rows, acc,
                                       [](F32 x) { return gelu_tanh(x); });
  }
  if (op.gated && op.activation == Activation::kSilu && !op.bias && !op.residual.data &&
      (panel + 1) * kPanel <= 2 * op.out.width)
    return finish_swiglu(op, panel, first_row, rows, acc);
  // Copies, since every store would otherwise force them to be read again.
  const Rows out = op.out, residual = op.residual;
  const Activation activation = op.activation;
  const bool gated = op.gated;
  const int columns = gated ? kPanel / 2 : kPanel, start = panel * columns;
  const int count = std::min(columns, out.width - start);
  const float* bias = op.bias ? op.bias + panel * kPanel : nullptr;
  for (int row = first_row; row < first_row + rows; ++row, acc += kPanel) {
    // A panel touches a line or two of each row, which no hardware prefetcher foresees.
    if (const int next = row + rows; next < op.x.count) {
      for (int i = 0; i < count; i += 16) {
        __builtin_prefetch(out[next] + start + i, 1);
        if (residual.data) __builtin_prefetch(residual[next] + start + i);
      }
    }
    const auto sum = [&](int i) { return bias ? load(acc + i) + load(bias + i) : load(acc + i); };
    for (int i = 0; i < count; i += kLanes) {
      F32 y = activation == Activation::kIdentity ? sum(i) : activate(activation, sum(i));
      if (gated) y *= sum(i + kPanel / 2);
      if (residual.data) y += load_partial(residual[row] + start + i, count - i);
      store_partial(out[row] + start + i, y, count - i);
    }
  }
}

// What a task with adapters hands the matmul kernel, whose sums it keeps until all have come.
struct DeferredEpilogue : Projection {
  float* sums;
  int first_row;
  int parts;  // of the prefetching
  mutable int prefetched = 0;

  static void keep(const Projection& op, int panel, int first_row, int rows, const float* acc) {
    const auto& self = static_cast<const DeferredEpilogue&>(op);
    float* to = self.sums + (first_row - self.first_row) * kPanel;
    for (int i = 0; i < rows * kPanel; i += kLanes) store(to + i, load(acc + i));
    if (self.prefetched < self.parts) self.prefetch(panel);
  }

  // A part before each of the first tiles, so that the memory works while the kernel multiplies.
  void prefetch(int panel) const {
    prefetch_loras<kIsa>(lora, panel, matrix.panels(), prefetched++, parts);
  }
};

// How a projection's rows are split, and the two kinds of task that it has.
class ProjectionTasks {
 public:
  ProjectionTasks(const Projection& op, const Workspace& workspace)
      : op_(op),
        workspace_(workspace),
        kernel_(workspace.matmul(op.matrix.format)),
        outliers_(kernel_.pack_outliers ? op.outliers : nullptr),
        row_tiles(op.x.count, kernel_.tile_rows),
        row_blocks(split_into_blocks()) {}

  void pack(int tile, int thread) const {
    float* normed = workspace_.scratch<float>(thread);
    const int first = row_tiles.start(tile), rows = row_tiles.size(tile), width = op_.x.width;
    uint8_t* packed_x = op_.packed_x + first * packed_row_bytes(op_.matrix);
    for (int row = 0; row < rows; ++row) {
      const float* x = op_.x[first + row];
      if (op_.norm.group) norm_row<kIsa>(op_.norm, x, width, normed), x = normed;
      kernel_.pack_row(op_.matrix.format, x, width, packed_x, row, rows);
      if (outliers_)
        kernel_.pack_outliers(op_.matrix.format, x, width, packed_x, row, rows,
                              outliers_ + (first + row) * kOutlierRowBytes);
    }
  }

  void multiply(int row_block, int panel, int thread) const {
    kernel_.multiply({op_.matrix, panel, op_.packed_x, row_tiles, row_blocks.start(row_block),
                      row_blocks.start(row_block + 1), workspace_.scratch<uint8_t>(thread), op_,
                      epilogue, outliers_});
  }

  // An adapter's rows may lie in any tiles, and are multiplied together to read B once.
  void multiply_adapted(int row_block, int panel, int thread) const {
    uint8_t* const scratch = workspace_.scratch<uint8_t>(thread);
    const int first = row_blocks.start(row_block), end = row_blocks.start(row_block + 1);
    const DeferredEpilogue deferred{op_, (float*)(scratch + kLoraSumsOffset),
                                    row_tiles.start(first), std::min(end - first, 3)};
    deferred.prefetch(panel);
    kernel_.multiply({op_.matrix, panel, op_.packed_x, row_tiles, first, end, scratch, deferred,
                      DeferredEpilogue::keep, outliers_});
    expand_rows<kIsa>(op_.lora, panel, deferred.first_row, row_tiles.start(end), deferred.sums);
    for (int tile = first; tile < end; ++tile) {
      const int row = row_tiles.start(tile);
      epilogue(op_, panel, row, row_tiles.size(tile),
               deferred.sums + (row - deferred.first_row) * kPanel);
    }
  }

 private:
  // With a whole number of blocks for each thread, a row stays on one core from op to op.
  Tiling split_into_blocks() const {
    const int rows =
        only_unpacks(op_.matrix.format)
            ? kMaxCodedBlockRows
            : std::clamp<int64_t>(kernel_.row_block_bytes / packed_row_bytes(op_.matrix),
                                  kMinBlockRows, kMaxBlockRows);
    const Tiling fewest(row_tiles.tiles, rows / std::max(row_tiles.size(0), 1));
    const int threads = workspace_.pool.threads();
    if (fewest.tiles < threads) return fewest;
    return Tiling::into(row_tiles.tiles,
                        std::min<int>(round_up(fewest.tiles, threads), row_tiles.tiles));
  }

  const Projection& op_;
  const Workspace& workspace_;
  const MatmulKernel& kernel_;
  uint8_t* const outliers_;

 public:
  const Tiling row_tiles, row_blocks;  // of rows, and of those tiles
};

void project_adapted(const Projection& op, const ProjectionTasks& tasks,
                     const Workspace& workspace) {
  // The two kinds alternate, so that each thread starts with its share of both.
  const int64_t shrinks = op.lora.tasks(), total = shrinks + tasks.row_tiles.tiles;
  workspace.pool.run(total, [&](int task, int thread) {
    const int before = task * shrinks / total;
    if ((task + 1) * shrinks / total == before) return tasks.pack(task - before, thread);
    shrink_rows<kIsa>(op.lora, before, op.norm, op.x, workspace.scratch<float>(thread));
  });
  const int panels = op.matrix.panels(), row_blocks = tasks.row_blocks.tiles;
  workspace.pool.set_prefetch_hint(row_blocks == 1 ? op.next : PrefetchHint{});
  workspace.pool.run(row_blocks * panels, [&](int task, int thread) {
    tasks.multiply_adapted(task / panels, task % panels, thread);
  });
}

}  // namespace

template <>
void project<kIsa>(const Projection& op, const Workspace& workspace) {
  if (op.x.count == 0) return;
  const ProjectionTasks tasks(op, workspace);
  if (op.lora.tasks()) return project_adapted(op, tasks, workspace);
  workspace.pool.run(tasks.row_tiles.tiles,
                     [&](int tile, int thread) { tasks.pack(tile, thread); });
  const int panels = op.matrix.panels(), row_blocks = tasks.row_blocks.tiles;
  workspace.pool.set_prefetch_hint(row_blocks == 1 ? op.next : PrefetchHint{});
  workspace.pool.run(row_blocks * panels, [&](int task, int thread) {
    tasks.multiply(task / panels, task % panels, thread);
  });
}

template <>
void pack_activations<kIsa>(const Projection& op, const Workspace& workspace, int thread) {
  const ProjectionTasks tasks(op, workspace);
  for (int tile = 0; tile < tasks.row_tiles.tiles; ++tile) tasks.pack(tile, thread);
  for (int task = 0, count = op.lora.tasks(); task < count; ++task)
    shrink_rows<kIsa>(op.lora, task, op.norm, op.x, workspace.scratch<float>(thread));
}

template <>
void multiply_panel<kIsa>(const Projection& op, int panel, const Workspace& workspace, int thread) {
  const ProjectionTasks tasks(op, workspace);
  for (int row_block = 0; row_block < tasks.row_blocks.tiles; ++row_block) {
    op.lora.tasks() ? tasks.multiply_adapted(row_block, panel, thread)
                    : tasks.multiply(row_block, panel, thread);
  }
}

}  // namespace unpad
