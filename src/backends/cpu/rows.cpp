// Reductions, scans, sorts and searches.
#include <algorithm>
#include <array>
#include <cmath>
#include <numeric>

#include "backends/cpu/kernels.h"
#include "backends/cpu/simd.h"
#include "base/threads.h"

namespace pumice::cpu {
namespace {

template <typename T>
T identity(ReduceOp op, DType dtype) {
  return std::visit([](auto value) { return static_cast<T>(value); }, identity_of(op, dtype));
}

template <typename T>
T fold(ReduceOp op, DType dtype, const T* values, int count) {
  if constexpr (std::is_same_v<T, float>) {
    if (op == ReduceOp::Sum) return simd().sum(values, count);
    if (op == ReduceOp::Max) return simd().largest(values, count);
  }
  std::array<T, kBlock> partial{};
  std::copy_n(values, count, partial.data());
  for (; count > 1; count -= count / 2) {
    apply_binary(step_of(op), dtype, partial.data(), &partial[count - count / 2], partial.data(),
                 count / 2);
  }
  return partial[0];
}

// Folds the results of runs of up to a block each. Sums of floats are kept in double, since a long
// one would round each run to the last place of its total.
template <typename T, int Size>
class Totals {
 public:
  Totals(ReduceOp op, DType dtype) : op_(op), dtype_(dtype) {
    totals_.fill(identity<T>(op, dtype));
  }

  void add(const T* runs, int count) {
    if (std::is_same_v<T, float> && op_ == ReduceOp::Sum) {
      for (int i = 0; i < count; ++i) {
        sums_[i] += static_cast<double>(runs[i]);
        totals_[i] = static_cast<T>(sums_[i]);
      }
    } else {
      apply_binary(step_of(op_), dtype_, totals_.data(), runs, totals_.data(), count);
    }
  }

  void write(int count, std::byte* out) const { write_block(totals_.data(), count, dtype_, out); }

 private:
  ReduceOp op_;
  DType dtype_;
  std::array<T, Size> totals_{};
  std::array<double, Size> sums_{};
};

// Each result folds a run of neighbouring elements.
template <typename T>
void reduce_rows(ReduceOp op, const BlockReader& reader, int64_t length, const Array& result) {
  parallel_for(result.size(), ceil_div(kWorthAThread, length), [&](int64_t begin, int64_t end) {
    std::array<T, kBlock> scratch{};
    for (int64_t row = begin; row < end; ++row) {
      Totals<T, 1> total(op, result.dtype);
      for (int64_t start = 0; start < length; start += kBlock) {
        const int count = static_cast<int>(std::min<int64_t>(kBlock, length - start));
        const T partial =
            fold(op, result.dtype, reader.read(row * length + start, count, scratch.data()), count);
        total.add(&partial, 1);
      }
      total.write(1, result.element(row));
    }
  });
}

// A block of results advances together.
template <typename T>
void reduce_columns(ReduceOp op, const BlockReader& reader, int64_t length, const Array& result) {
  const int64_t size = result.size();
  for_each_block(size, [&](int64_t start, int count) {
    Totals<T, kBlock> totals(op, result.dtype);
    std::array<T, kBlock> partial{};
    std::array<T, kBlock> scratch{};
    for (int64_t first = 0; first < length; first += kBlock) {
      partial.fill(identity<T>(op, result.dtype));
      for (int64_t i = first; i < std::min(length, first + kBlock); ++i) {
        const T* values = reader.read(i * size + start, count, scratch.data());
        apply_binary(step_of(op), result.dtype, partial.data(), values, partial.data(), count);
      }
      totals.add(partial.data(), count);
    }
    totals.write(count, result.element(start));
  });
}

void for_each_row(const Array& array, const std::function<void(int64_t, int64_t)>& work) {
  const int64_t length = array.shape.back();
  parallel_for(array.size() / length, ceil_div(kWorthAThread, length),
               [&](int64_t begin, int64_t end) {
                 for (int64_t row = begin; row < end; ++row) work(row * length, length);
               });
}

}  // namespace

Array run_reduce(const prim::Reduce& reduce, const Array& input, const Extents& shape) {
  constexpr int64_t kShortestRow = 32;
  if (input.size() == 0) return filled(input.dtype, shape, identity_of(reduce.op, input.dtype));
  std::vector<int> kept;
  for (int axis = 0; axis < input.rank(); ++axis) {
    if (std::ranges::count(reduce.axes, axis) == 0) kept.push_back(axis);
  }
  Array result = Array::allocate(input.dtype, shape);
  const int64_t length = input.size() / result.size();
  const bool by_rows = result.size() < kShortestRow ||
                       (length >= kShortestRow && input.strides[reduce.axes.back()] == 1);
  const BlockReader reader(
      permuted(input, by_rows ? joined(kept, reduce.axes) : joined(reduce.axes, kept)));
  with_compute_type(input.dtype, [&]<typename T>(T) {
    (by_rows ? reduce_rows<T> : reduce_columns<T>)(reduce.op, reader, length, result);
  });
  return result;
}

Array run_scan(const prim::Scan& scan, const Array& input) {
  // Floats run in double, as PyTorch's do on the CPU.
  return with_compute_type(
      is_floating(input.dtype) ? DType::Float64 : DType::Int64, [&]<typename T>(T) {
        Array result = Array::allocate(dtype_of<T>(), input.shape);
        convert_into(input, result.dtype, result.data);
        for_each_row(input, [&](int64_t start, int64_t length) {
          T* row = result.as<T>() + start;
          for (int64_t i = 1; i < length; ++i) {
            apply_binary(step_of(scan.op), result.dtype, row + i - 1, row + i, row + i, 1);
          }
        });
        return dense(result, input.dtype);
      });
}

Array run_sort(const prim::Sort& sort, const Array& input, const Extents& shape) {
  Array result = Array::allocate(DType::Int64, shape);
  with_compute_type(input.dtype, [&]<typename T>(T) {
    const Array keys = dense(input, dtype_of<T>());
    for_each_row(input, [&](int64_t start, int64_t length) {
      const T* row = keys.as<T>() + start;
      const auto is_less = [&](int64_t i, int64_t j) {
        const T a = row[sort.descending ? j : i];
        const T b = row[sort.descending ? i : j];
        return a < b || (std::isnan(b) && !std::isnan(a));
      };
      int64_t* out = result.as<int64_t>() + start / length * shape.back();
      for (int64_t first = 0; first < length;) {
        const int64_t end = first + std::min(sort.span, length - first);
        std::vector<int64_t> order(end - first);
        std::iota(order.begin(), order.end(), first);
        const auto kept = order.begin() + std::min(sort.kept, end - first);
        if (kept != order.end()) {
          std::nth_element(order.begin(), kept, order.end(), [&](int64_t i, int64_t j) {
            return i < j ? !is_less(j, i) : is_less(i, j);
          });
          std::sort(order.begin(), kept);
        }
        std::stable_sort(order.begin(), kept, is_less);
        out = std::copy(order.begin(), kept, out);
        first = end;
      }
    });
  });
  return result;
}

Array run_search(const prim::Search& search, const Array& sequences, const Array& values) {
  Array result = Array::allocate(DType::Int64, values.shape);
  with_compute_type(values.dtype, [&]<typename T>(T) {
    const Array entries = dense(sequences, dtype_of<T>());
    const Array wanted = dense(values, dtype_of<T>());
    const int64_t length = sequences.shape.back();
    for_each_row(values, [&](int64_t start, int64_t count) {
      const T* row = entries.as<T>() + start / count * length;
      for (int64_t i = start; i < start + count; ++i) {
        // With PyTorch's own steps, which decide the result for a sequence that holds NaN.
        const T value = wanted.as<T>()[i];
        int64_t low = 0;
        for (int64_t high = length; low < high;) {
          const int64_t middle = std::midpoint(low, high);
          if (search.right ? row[middle] > value : row[middle] >= value) {
            high = middle;
          } else {
            low = middle + 1;
          }
        }
        result.as<int64_t>()[i] = low;
      }
    });
  });
  return result;
}

}  // namespace pumice::cpu
