// Primitives that move elements without changing them.
#include <algorithm>
#include <array>
#include <cstring>

#include "backends/cpu/kernels.h"
#include "base/fail.h"
#include "base/threads.h"

namespace pumice::cpu {
namespace {

using Block = std::array<int64_t, kBlock>;

// Evaluates index expressions at a block of row-major positions.
class Positions {
 public:
  Positions(const Extents& shape, int64_t start, int count) : axes_(shape.size()), count_(count) {
    Extents position(shape.size());
    for (size_t axis = shape.size(); axis-- > 0; start /= shape[axis])
      position[axis] = start % shape[axis];
    for (int i = 0; i < count; ++i) {
      for (size_t axis = 0; axis < shape.size(); ++axis) axes_[axis][i] = position[axis];
      for (size_t axis = shape.size(); axis-- > 0;) {
        if (++position[axis] < shape[axis]) break;
        position[axis] = 0;
      }
    }
  }

  Block evaluate(const Expr& expr) const {
    Block total;
    std::fill_n(total.begin(), count_, expr.offset());
    for (const Term& term : expr.terms()) {
      Block product;
      std::fill_n(product.begin(), count_, term.coefficient);
      for (const AtomPtr& factor : term.factors) {
        const Block values = evaluate(*factor);
        for (int i = 0; i < count_; ++i) product[i] *= values[i];
      }
      for (int i = 0; i < count_; ++i) total[i] += product[i];
    }
    return total;
  }

 private:
  Block evaluate(const Atom& atom) const {
    if (atom.kind == Atom::Kind::Index) return axes_.at(atom.id);
    Block a = evaluate(atom.a);
    const Block b = evaluate(atom.b);
    for (int i = 0; i < count_; ++i) a[i] = evaluate_operation(atom.kind, a[i], b[i]);
    return a;
  }

  std::vector<Block> axes_;
  int count_;
};

Expr offset_in(const auto& array, const Coordinates& coordinates, const Sizes& sizes) {
  Expr offset = 0;
  for (int axis = 0; axis < array.rank(); ++axis) {
    offset = offset + coordinates[axis].with_sizes(sizes) * array.strides[axis];
  }
  return rejoin_digits(offset);
}

// Nothing, unless `offset` is a sum of strides.
std::optional<Extents> strides_of(const Expr& offset, size_t rank) {
  Extents strides(rank);
  for (const Term& term : offset.terms()) {
    if (term.factors.size() != 1 || term.factors[0]->kind != Atom::Kind::Index) return std::nullopt;
    strides.at(term.factors[0]->id) += term.coefficient;
  }
  return strides;
}

// `array` seen through `offset`.
std::optional<Array> strided(const Array& array, const Expr& offset, const Extents& shape) {
  const std::optional<Extents> strides = strides_of(offset, shape.size());
  if (!strides) return std::nullopt;
  return Array{array.dtype, shape, *strides, array.element(offset.offset()), array.owner};
}

// The same for a map that is a matter of strides, with no expression to simplify. That would take
// longer than most ops on one token.
Array through_strides(const Array& array, const Coordinates& coordinates, const Extents& shape,
                      const Sizes& sizes) {
  Array result{array.dtype, shape, Extents(shape.size()), array.data, array.owner};
  std::array<int64_t, kMaxRank> position{};
  int64_t first = 0;
  for (int axis = 0; axis < array.rank(); ++axis) {
    const Expr& at = coordinates[axis];
    const int64_t start = at.evaluate(sizes);
    first += start * array.strides[axis];
    for (int own = 0; own < result.rank(); ++own) {
      if (!at.uses_index(own)) continue;
      position[own] = 1;
      result.strides[own] += (at.evaluate(sizes, position) - start) * array.strides[axis];
      position[own] = 0;
    }
  }
  result.data = array.element(first);
  return result;
}

void copy_into(const Array& source, const Array& target) {
  const BlockReader from(source);
  const BlockReader to(target);
  for_each_block(source.size(), [&](int64_t start, int count) {
    std::array<uint64_t, kBlock> words;
    from.copy(start, count, reinterpret_cast<std::byte*>(words.data()));
    to.overwrite(start, count, reinterpret_cast<const std::byte*>(words.data()));
  });
}

int64_t checked(int64_t index, int64_t extent, const IndirectMap& map) {
  const int64_t wrapped = index < 0 && map.wraps_negative ? index + extent : index;
  if (wrapped < 0 || wrapped >= extent)
    fail("index {} is out of range for a size of {}", index, extent);
  return wrapped;
}

// The offsets in `data` that an indirect map gives for a block of positions.
class IndirectOffsets {
 public:
  IndirectOffsets(const IndirectMap& map, const Array& data, Arrays indices, const Sizes& sizes)
      : map_(map), data_(data), indices_(indices.begin(), indices.end()) {
    Coordinates direct;
    for (const std::optional<Expr>& at : map.coordinates) direct.push_back(at.value_or(0));
    direct_ = offset_in(data, direct, sizes);
  }

  const Expr& direct() const { return direct_; }

  Block at(const Extents& shape, int64_t start, int count) const {
    Block offsets = Positions(shape, start, count).evaluate(direct_);
    auto reader = indices_.begin();
    for (int axis = 0; axis < data_.rank(); ++axis) {
      if (map_.coordinates[axis]) continue;
      Block scratch;
      const int64_t* index = (reader++)->read(start, count, scratch.data());
      const int64_t extent = data_.shape[axis];
      for (int i = 0; i < count; ++i)
        offsets[i] += checked(index[i], extent, map_) * data_.strides[axis];
    }
    return offsets;
  }

 private:
  const IndirectMap& map_;
  const Array& data_;
  std::vector<BlockReader> indices_;
  Expr direct_;
};

}  // namespace

Array run_iota(const prim::Iota& iota, DType dtype, const Extents& shape, const Sizes& sizes) {
  const Expr value = iota.value.with_sizes(sizes);
  Extents varying = shape;
  for (int axis = 0; axis < std::ssize(shape); ++axis) {
    if (!value.uses_index(axis)) varying[axis] = 1;
  }
  Array result = Array::allocate(dtype, varying);
  for_each_block(result.size(), [&](int64_t start, int count) {
    const Block values = Positions(varying, start, count).evaluate(value);
    write_block(values.data(), count, dtype, result.element(start));
  });
  for (int axis = 0; axis < std::ssize(shape); ++axis) {
    if (varying[axis] == 1) result.strides[axis] = 0;
  }
  result.shape = shape;
  return result;
}

Array run_view(const prim::View& view, const Array& input, const Extents& shape,
               const Sizes& sizes) {
  if (view.source.is_strided())
    return through_strides(input, view.source.coordinates, shape, sizes);
  const Expr valid = view.source.valid.with_sizes(sizes);
  const Expr offset = offset_in(input, view.source.coordinates, sizes);
  if (valid == 1) {
    if (auto result = strided(input, offset, shape)) return *result;
  }
  Array result = Array::allocate(input.dtype, shape);
  const Array fill = filled(input.dtype, shape, view.fill);

  // Where all of the input shows, as in a pad or a reshape, it is copied to its place.
  if (view.inverse && view.inverse->valid.with_sizes(sizes) == 1) {
    const Expr place = offset_in(result, view.inverse->coordinates, sizes);
    if (const auto target = strided(result, place, input.shape)) {
      if (valid != 1) convert_into(fill, input.dtype, result.data);
      copy_into(input, *target);
      return result;
    }
  }
  const size_t width = size_of(input.dtype);
  for_each_block(result.size(), [&](int64_t start, int count) {
    const Positions positions(shape, start, count);
    const Block offsets = positions.evaluate(offset);
    const Block inside = positions.evaluate(valid);
    for (int i = 0; i < count; ++i) {
      copy_element(inside[i] ? input.element(offsets[i]) : fill.data, result.element(start + i),
                   width);
    }
  });
  return result;
}

std::optional<StoredArray> view_in_place(const prim::View& view, const StoredArray& input,
                                         const Extents& shape, const Sizes& sizes) {
  if (view.source.valid.with_sizes(sizes) != 1) return std::nullopt;
  const Expr offset = offset_in(input, view.source.coordinates, sizes);
  const std::optional<Extents> strides = strides_of(offset, shape.size());
  if (!strides || offset_range(shape, *strides).first < 0) return std::nullopt;
  return StoredArray(input.dtype, shape, *strides,
                     input.bytes.part(offset.offset() * size_of(input.dtype), 0));
}

Array run_concat(const prim::Concat& concat, Arrays inputs, const Extents& shape) {
  Array result = Array::allocate(inputs[0].dtype, shape);
  Array place = result;
  for (const Array& input : inputs) {
    place.shape = input.shape;
    copy_into(input, place);
    place.data = place.element(input.shape[concat.axis] * place.strides[concat.axis]);
  }
  return result;
}

int64_t picked_row(const prim::Gather& gather, const Array& data, const Array& index) {
  int64_t scratch = 0;
  return checked(*BlockReader(index).read(0, 1, &scratch), data.shape[0], gather.source);
}

Array run_gather(const prim::Gather& gather, Arrays inputs, const Extents& shape,
                 const Sizes& sizes) {
  const Array& data = inputs[0];
  const IndirectOffsets source(gather.source, data, inputs.subspan(1), sizes);
  Array result = Array::allocate(data.dtype, shape);
  const size_t width = size_of(data.dtype);
  for_each_block(result.size(), [&](int64_t start, int count) {
    const Block offsets = source.at(shape, start, count);
    for (int i = 0; i < count; ++i)
      copy_element(data.element(offsets[i]), result.element(start + i), width);
  });
  return result;
}

Array run_scatter(const prim::Scatter& scatter, Arrays inputs, const Sizes& sizes, bool in_place,
                  Journal* journal) {
  const DType dtype = inputs[0].dtype;
  Array result = in_place ? inputs[0] : Array::of(copy_of(inputs[0]));
  const IndirectOffsets target(scatter.target, result, inputs.subspan(2), sizes);
  if (journal) {
    Extents all;
    for (int64_t start = 0; start < inputs[1].size(); start += kBlock) {
      const int count = static_cast<int>(std::min<int64_t>(kBlock, inputs[1].size() - start));
      const Block offsets = target.at(inputs[1].shape, start, count);
      all.insert(all.end(), offsets.begin(), offsets.begin() + count);
    }
    journal->save(result, all);
    if (!scatter.combine) {
      const Array updates = dense(inputs[1], dtype);
      const size_t width = size_of(dtype);
      for (size_t i = 0; i < all.size(); ++i)
        copy_element(updates.data + i * width, result.data + all[i] * width, width);
      return result;
    }
  }
  if (inputs.size() == 2 && !scatter.combine) {
    if (const auto slice = strided(result, target.direct(), inputs[1].shape)) {
      copy_into(inputs[1], *slice);
      return result;
    }
  }
  const BlockReader updates(inputs[1]);
  const BlockReader current(result);
  // In order and on one thread, since several updates may land on one element.
  with_compute_type(dtype, [&]<typename T>(T) {
    for (int64_t start = 0; start < inputs[1].size(); start += kBlock) {
      const int count = static_cast<int>(std::min<int64_t>(kBlock, inputs[1].size() - start));
      const Block offsets = target.at(inputs[1].shape, start, count);
      std::array<T, kBlock> scratch{};
      const T* values = updates.read(start, count, scratch.data());
      for (int i = 0; i < count; ++i) {
        T value = values[i];
        if (T old{}; scatter.combine) {
          apply_binary(step_of(*scatter.combine), dtype, current.read(offsets[i], 1, &old), &value,
                       &value, 1);
        }
        write_block(&value, 1, dtype, result.element(offsets[i]));
      }
    }
  });
  return result;
}

}  // namespace pumice::cpu
