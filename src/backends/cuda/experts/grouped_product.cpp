#include "backends/cuda/experts/grouped_product.h"

#include <optional>

#include "backends/cuda/experts/dense_pass.h"
#include "backends/cuda/quantized/pass.h"
#include "core/fail.h"

namespace treadle::backend::cuda {
namespace {

Matrix matrix_of(const RowsLayout& layout, std::int64_t rows, std::int64_t columns) {
  return {.dtype = layout.dtype,
          .rows = rows,
          .columns = columns,
          .row_stride = layout.row_stride,
          .column_stride = 1,
          .alignment = layout.alignment};
}

Matrix matrix_of(const ExpertMatrices& matrices) {
  const MatrixLayout& dense = matrices.dense;
  return {.dtype = dense.dtype,
          .rows = matrices.n,
          .columns = matrices.k,
          .row_stride = dense.row_stride,
          .column_stride = dense.column_stride,
          .batch_strides = {matrices.expert_bytes / size_of(dense.dtype)},
          .alignment = dense.alignment};
}

class GroupedKernel final : public Kernel {
 public:
  GroupedKernel(CudaDevice& device, const GroupedProduct& grouped) : groups_(grouped.groups) {
    Product product{.a = matrix_of(grouped.x, grouped.rows, grouped.weight.k),
                    .b = matrix_of(grouped.weight),
                    .out = matrix_of(grouped.out, grouped.rows, grouped.weight.n),
                    .activation = grouped.activation,
                    .batch_invariant = grouped.batch_invariant};
    Grouping grouping = grouped.grouping;
    add_matrices(grouped.weight, 0, grouping);
    if (grouped.up != nullptr) {
      product.up = matrix_of(*grouped.up);
      add_matrices(*grouped.up, 1, grouping);
    }
    if (grouped.weight.quantized) {
      quantized_.emplace(device, product, *grouped.weight.quantized, grouped.forced, false,
                         grouping);
    } else {
      dense_.emplace(device, product, grouped.forced, grouping);
    }
  }

  std::int64_t workspace_bytes() const override {
    return quantized_ ? quantized_->workspace_bytes() : 0;
  }

  std::vector<Launch> launches() const override {
    if (dense_) {
      return {dense_->describe()};
    }
    return quantized_ ? quantized_->launches() : std::vector<Launch>{};
  }

  void run(Stream& stream, const Arguments& arguments) const override {
    MatmulParams given{};
    given.a.data = arguments[GroupedProduct::kX].address();
    given.b.data = arguments[GroupedProduct::kWeight].address();
    given.up.data = arguments[GroupedProduct::kUp].address();
    given.out.data = arguments[GroupedProduct::kOut].address();
    GroupParams groups = groups_;
    groups.tiles = arguments[GroupedProduct::kTiles].address<RowTile>();
    groups.ids = arguments[GroupedProduct::kTiles].address<std::int32_t>();
    groups.biases[0].data = arguments[GroupedProduct::kBias].address();
    groups.biases[1].data = arguments[GroupedProduct::kUpBias].address();
    if (dense_) {
      dense_->launch(Launcher::of(stream), given, groups);
    } else if (quantized_) {
      quantized_->launch(Launcher::of(stream), given, arguments.workspace.address(), groups);
    }
  }

 private:
  void add_matrices(const ExpertMatrices& matrices, int index, Grouping& grouping) {
    if (matrices.listed) {
      fail_unsupported("experts: on CUDA, the matrices must be stacked in one tensor, not listed");
    }
    groups_.expert_bytes[index] = matrices.expert_bytes;
    if (matrices.bias) {
      grouping.biases.at(index) = matrices.bias->dtype;
      groups_.biases[index] = {.row_stride = matrices.bias->row_stride,
                               .column_stride = matrices.bias->column_stride};
    }
  }

  GroupParams groups_;
  std::optional<DensePass> dense_;
  std::optional<QuantizedPass> quantized_;
};

}  // namespace

int most_tile_rows(const CudaDevice& device, const ForcedConfig& forced, DType x,
                   const ExpertMatrices& matrices) {
  if (!takes_hopper(device.gpu(), forced)) {
    return 64;
  }
  if (matrices.quantized) {
    return 128;
  }
  return x == matrices.dense.dtype && x != DType::f32 ? 192 : 64;
}

bool can_be_gated(const ExpertMatrices& gate, const ExpertMatrices& up) {
  if (gate.quantized && up.quantized) {
    return share_a_pass(*gate.quantized, *up.quantized);
  }
  return !gate.quantized && !up.quantized && gate.dense.dtype == up.dense.dtype;
}

KernelPtr prepare_grouped_product(CudaDevice& device, const GroupedProduct& product) {
  return std::make_shared<GroupedKernel>(device, product);
}

}  // namespace treadle::backend::cuda
