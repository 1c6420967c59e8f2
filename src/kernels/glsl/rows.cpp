// Elementwise work and reductions. `tile.columns` threads share each row: each folds its own
// columns, then they combine, and the result is there for later reductions and for the stores.
#include "kernels/glsl/rows.h"

#include <algorithm>

namespace pumice::glsl {
namespace {

// The most terms that a thread adds one by one. Equal terms are the worst, and are off by 4e-6.
constexpr int kLongestPlainSum = 256;

class RowWriter {
 public:
  RowWriter(const Kernel& kernel, const Tile& tile, int subgroup_size, Memory& memory)
      : kernel_(kernel),
        tile_(tile),
        shuffled_(rows_use_subgroups(kernel, tile) ? std::min(tile.columns, subgroup_size) : 1),
        rows_(kernel.lanes_in_columns ? kernel.rows : kernel.rows / kernel.lanes),
        items_(kernel.lanes_in_columns ? kernel.columns / kernel.lanes : kernel.columns),
        out_(kernel, memory, kernel.lanes) {}

  std::string write(std::string_view signature, std::string_view row) {
    // Neighbouring threads take neighbouring memory, whether that is a row or a column.
    const bool along = kernel_.lanes_in_columns;
    out_.line("int local_row = {}(THREAD, {});", along ? "DIVIDE" : "DIVIDE_REST",
              along ? tile_.columns : tile_.rows);
    out_.line("int part = {}(THREAD, {});", along ? "DIVIDE_REST" : "DIVIDE",
              along ? tile_.columns : tile_.rows);
    out_.line("int row = {};", row);
    if (tile_.columns == 1) {
      out_.line("if (row >= {}) return;", out_.integer(rows_));
      out_.line("const bool in_range = true;");
    } else {
      // Returning before a barrier loses some devices.
      out_.line("bool in_range = row < {};", out_.integer(rows_));
      out_.line("row = min(row, {});", out_.integer(rows_ - 1));
    }
    if (has_one_item_each()) {
      out_.line("int column = min(part, {});", out_.integer(items_ - 1));
      // All loads at once, so that none has to wait for a reduction.
      for (ScalarId id = 0; id < std::ssize(kernel_.scalars); ++id) {
        const Scalar& scalar = kernel_.scalars[id];
        if (scalar.kind == Scalar::Kind::Load && scalar.inputs.empty() && tile_.columns > 1)
          out_.value(id, 0);
      }
    }

    for (ScalarId id = 0; id < std::ssize(kernel_.scalars); ++id) {
      if (kernel_.scalars[id].kind == Scalar::Kind::Reduce) reduce(id);
    }
    const bool stores_columns = kernel_.stores[0].offset.uses_index(index_id::kColumn) ||
                                (along && kernel_.stores[0].offset.uses_index(index_id::kLane));
    if (stores_columns) {
      for_own_columns([&] { store("in_range"); });
    } else {
      store("in_range && part == 0");
    }
    std::string text;
    for (const auto& [type, lanes] : partials_) {
      text += fmt::format("shared {0} partial_{0}[{1}];\n", type, lanes * tile_.threads);
    }
    return fmt::format("{}void {} {{\n{}}}\n", text, signature, out_.code());
  }

 private:
  // Then nothing loops, so values stay in registers from one reduction to the next.
  bool has_one_item_each() const { return items_.min() > 0 && items_.max() <= tile_.columns; }

  int terms_per_item() const { return kernel_.lanes_in_columns ? kernel_.lanes : 1; }

  bool may_be_long_sum(const Scalar& scalar) const {
    return scalar.reduction == ReduceOp::Sum && is_floating(scalar.dtype) &&
           items_.max() > int64_t{kLongestPlainSum} / terms_per_item() * tile_.columns;
  }

  void for_own_columns(const std::function<void()>& body) {
    const std::string items = out_.integer(items_);
    if (has_one_item_each()) {
      out_.open(fmt::format("if (part < {})", items));
    } else if (items_.is_constant() && items_.offset() <= int64_t{tile_.prefetch} * tile_.columns) {
      out_.open(fmt::format("[[unroll]] for (int first = 0; first < {}; first += {})", items,
                            tile_.columns));
      out_.line("int column = first{};", tile_.columns > 1 ? " + part" : "");
      if (items_.offset() % tile_.columns != 0) out_.line("if (column >= {}) continue;", items);
    } else {
      out_.open(
          fmt::format("for (int column = part; column < {}; column += {})", items, tile_.columns));
    }
    body();
    out_.close();
  }

  // Each term of a plain sum is rounded to the last place of the total. This one adds short runs
  // plainly, and only their totals with compensation.
  void sum_in_runs(const Texts& totals, const std::function<void(const Texts&)>& fold_column) {
    Texts runs;
    for (const std::string& total : totals) {
      runs.push_back(total + "_run");
      out_.line("float {}_lost = 0.0;", total);
    }
    const std::string items = out_.integer(items_);
    const int stride = kLongestPlainSum / terms_per_item() * tile_.columns;
    out_.open(fmt::format("for (int first = part; first < {}; first += {})", items, stride));
    for (const std::string& run : runs) out_.line("float {} = 0.0;", run);
    out_.line("int end = min(first + {}, {});", stride, items);
    out_.open(fmt::format("for (int column = first; column < end; column += {})", tile_.columns));
    fold_column(runs);
    out_.close();
    for (const std::string& total : totals)
      out_.line("add_compensated({0}, {0}_lost, {0}_run);", total);
    out_.close();
  }

  void store(const std::string& condition) {
    const Store& first = kernel_.stores[0];
    const bool is_one_lane = kernel_.lanes_in_columns && !first.offset.uses_index(index_id::kLane);
    out_.open(fmt::format("if ({})", condition));
    for (const Store& each : kernel_.stores) out_.store(each, is_one_lane ? 1 : kernel_.lanes);
    out_.close();
  }

  void reduce(ScalarId id) {
    const Scalar& scalar = kernel_.scalars[id];
    const auto fold = [&](const std::string& total, const std::string& value) {
      out_.line("{} = {};", total, apply(step_of(scalar.reduction), scalar.dtype, {total, value}));
    };
    Texts totals;
    for (int lane = 0; lane < (kernel_.lanes_in_columns ? 1 : kernel_.lanes); ++lane) {
      totals.push_back(fmt::format("total{}_{}", id, lane));
      out_.line("{} {} = {};", type_name(scalar.dtype), totals.back(),
                literal(identity_of(scalar.reduction, scalar.dtype), scalar.dtype));
    }
    if (has_one_item_each()) out_.all_lanes(scalar.inputs[0]);
    const auto fold_column = [&](const Texts& into) {
      const Texts values = out_.all_lanes(scalar.inputs[0]);
      for (size_t lane = 0; lane < values.size(); ++lane)
        fold(into[lane % into.size()], values[lane]);
    };
    if (may_be_long_sum(scalar)) {
      sum_in_runs(totals, fold_column);
    } else {
      for_own_columns([&] { fold_column(totals); });
    }
    for (int distance = 1; distance < shuffled_; distance *= 2) {
      fold(totals[0], fmt::format("subgroupShuffleXor({}, {})", totals[0], distance));
    }
    if (tile_.columns > shuffled_) combine_in_shared_memory(type_name(scalar.dtype), totals, fold);
    out_.define(id, totals);
  }

  void combine_in_shared_memory(
      std::string_view type, const Texts& totals,
      const std::function<void(const std::string&, const std::string&)>& fold) {
    constexpr int kLongestSerialFold = 8;
    const auto slot = [&](size_t lane, const std::string& position) {
      return fmt::format("partial_{}[{} + ({}) * {} + local_row]", type, lane * tile_.threads,
                         position, tile_.rows);
    };
    const auto each_lane = [&](const std::string& condition,
                               const std::function<void(size_t)>& statement) {
      out_.open(fmt::format("if ({})", condition));
      for (size_t lane = 0; lane < totals.size(); ++lane) statement(lane);
      out_.close();
      out_.line("barrier();");
    };
    if (!partials_.emplace(type, totals.size()).second) out_.line("barrier();");
    const std::string own = fmt::format("DIVIDE(part, {})", shuffled_);
    each_lane(fmt::format("DIVIDE_REST(part, {}) == 0", shuffled_),
              [&](size_t lane) { out_.line("{} = {};", slot(lane, own), totals[lane]); });
    int count = tile_.columns / shuffled_;
    for (; count > kLongestSerialFold; count /= 2) {
      each_lane(fmt::format("part < {}", count / 2), [&](size_t lane) {
        fold(slot(lane, "part"), slot(lane, fmt::format("part + {}", count / 2)));
      });
    }
    for (size_t lane = 0; lane < totals.size(); ++lane) {
      out_.line("{} = {};", totals[lane], slot(lane, "0"));
      for (int i = 1; i < count; ++i) fold(totals[lane], slot(lane, std::to_string(i)));
    }
  }

  const Kernel& kernel_;
  const Tile& tile_;
  int shuffled_;  // how many threads combine by shuffles
  Expr rows_;
  Expr items_;  // in a row
  Emitter out_;
  std::map<std::string_view, size_t> partials_;  // the lanes of shared memory, by type
};

}  // namespace

bool rows_use_subgroups(const Kernel& kernel, const Tile& tile) {
  return kernel.features.subgroups && kernel.lanes_in_columns && tile.columns > 1;
}

std::string generate_rows(const Kernel& kernel, const Tile& tile, int subgroup_size,
                          Memory& memory) {
  return RowWriter(kernel, tile, subgroup_size, memory)
      .write("main()", fmt::format("GROUP * {} + local_row", tile.rows));
}

std::string generate_rows_function(const Kernel& kernel, const Tile& tile,
                                   std::string_view signature, std::string_view row,
                                   Memory& memory) {
  return RowWriter(kernel, tile, 1, memory).write(signature, row);
}

}  // namespace pumice::glsl
